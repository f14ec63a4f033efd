# No speculative decoding. It can be a sweep's baseline: -m engine/speculative=none,ngram
method: none
