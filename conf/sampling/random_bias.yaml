# A logit bias on many seeded random tokens, which slows some servers down. Special tokens get no bias.
random_bias_count: 40000
random_bias_value: -100.0
ignore_eos: true  # a bias changes where answers end, and only equal lengths can be compared
