# Prompt lookup: drafts what followed the last few tokens earlier in the text. It needs no second model.
method: ngram
num_tokens: 4  # drafted per step
ngram_min: 2   # the shortest match that counts
ngram_max: 4   # the longest that is tried
