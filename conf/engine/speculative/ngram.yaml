# Prompt lookup: drafts what followed the last few tokens earlier in the text. It needs no second model.
method: ngram
num_tokens: 4  # tokens drafted in each step
ngram_min: 2   # the shortest match, in tokens
ngram_max: 4   # the longest match, in tokens
