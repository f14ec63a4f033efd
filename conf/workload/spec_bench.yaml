# Spec-Bench (Xia et al., 2024): 480 questions in six groups, downloaded once.
defaults:
  - /workload_schema@_here_: spec_bench
  - _self_

path: null                # another file in the same format
require_official: false   # true: stop if the official file can't be had, instead of using the shipped sample
category: null            # one label, several as [qa,rag], or mt_bench for its eight
num_prompts: null         # null: 12, or enough to fill duration_s. 0: all. A subset covers the groups evenly
max_turns: null           # 1: first turns only
think_s: 0.0              # the pause before a second turn
output_len: 64            # at most this many tokens an answer
endpoint: null            # null: chat. Or completions, responses, messages, embeddings, rerank
overflow: error           # or skip or truncate, for prompts that exceed the context

rate: null                # conversations a second, as an open loop. inf: all at once
burstiness: null          # how arrivals are spaced. null or 1: Poisson; below 1: in bursts; inf: evenly
concurrency: auto         # the cap on requests in flight. auto: 4, or no cap with a rate. null: no cap
duration_s: null          # start nothing new after this many seconds
stages: []                # load that changes: [{duration_s: 60, rate: 2}, {duration_s: 60, rate: 2, to_rate: 20}]
unique_prompts: false     # true: each repeat of a prompt starts differently, so that no cache serves it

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
