# Synthetic prompts of exact token lengths, with forced output lengths.
defaults:
  - /workload_schema@_here_: poisson
  - _self_

num_prompts: null         # null: 24, or enough to fill duration_s
input_len: 64             # the input tokens: a count, or a uniform range such as [64,512]
output_len: 16            # the output tokens, also a count or a range
prefix_len: 0             # how many of the input tokens are a shared prefix
num_prefixes: 1           # how many different prefixes there are
text: null                # null: random tokens. spec_bench or a file: passages of real text
endpoint: null            # null: completions. Or chat, responses, messages, embeddings, rerank
query_len: null           # for rerank, the tokens of the query. null: 16
overflow: error           # or skip or truncate, for requests that exceed the context

rate: null                # requests a second. null: 1, or a closed loop if concurrency is set. inf: all at once
burstiness: null          # how arrivals are spaced. null or 1: Poisson; below 1: in bursts; inf: evenly
concurrency: null         # the cap on requests in flight; without a rate, a closed loop
duration_s: null          # start nothing new after this many seconds
stages: []                # load that changes: [{duration_s: 60, rate: 2}, {duration_s: 60, rate: 2, to_rate: 20}]

stream: null              # false: don't stream the replies
batch_size: null          # texts in each embeddings or rerank request. null: 1, or 8 documents to rank
images: 0                 # synthetic images in each conversation, all different
image_size: 512           # an image's side in pixels, or [width,height]
cancel_after_s: null      # users give up on a request after this many seconds
cancel_after_tokens: null # or after this many output tokens
cancel_share: null        # the share of requests whose users give up. null: all

adapter_mix: round_robin  # or uniform, zipf, base (no adapter), or weights such as {sql: 3, base: 1}
base_share: 0.0           # the share of conversations that use no adapter
zipf_exponent: 1.0        # for adapter_mix=zipf: a higher value favours the first adapters more
