# @package _global_
# What does a JSON schema cost for each token? The embedded engine has no constrained decoding, so give
# engine.model=FILE.gguf, or another server: engine=vllm engine.url=URL.
defaults:
  - override /engine: llamacpp
  - override /workload: spec_bench
  - override /verdict: paired

workload:
  category: [qa]
  output_len: 96
  concurrency: 1  # a schema changes the answers' lengths, which would change the batch size and so the TPOT
verdict:
  metrics: [median_tpot_ms]  # throughput and end-to-end latency depend on the answers' lengths
  budget_s: 300

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      sampling: greedy,json_schema
