# Synthetic prompts of exact token lengths, with forced output lengths.
# By default it sends 24 requests to the completions endpoint, one a second.
defaults:
  - /workload_schema@_here_: poisson
  - /workload_keys@_here_
  - _self_

input_len: 64             # the input tokens: a count, or a uniform range such as [64,512]
output_len: 16            # the output tokens, also a count or a range
prefix_len: 0             # how many of the input tokens are a shared prefix
num_prefixes: 1           # how many different prefixes there are
query_len: null           # for rerank, the tokens of the query. null: 16
text: null                # null: random tokens. spec_bench or a file: passages of real text
