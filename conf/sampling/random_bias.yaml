# The known slow case: a large bias on seeded random tokens. Special tokens are spared.
random_bias_count: 40000
random_bias_value: -100.0
ignore_eos: true  # a bias changes where answers end, and only equal lengths can be compared
