# @package _global_
# Which speculative method helps each Spec-Bench group? It sends one question of each group, one at a time.
# In a 16-bit type, rounding alone changes some answers. Add verdict=paired to tell that from a fault.
defaults:
  - override /workload: spec_bench

engine:
  model: HuggingFaceTB/SmolLM2-360M-Instruct
  speculative:
    model: HuggingFaceTB/SmolLM2-135M-Instruct  # only `draft` uses it
workload:
  num_prompts: 6
  output_len: 48
  concurrency: 1

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      engine/speculative: none,ngram,draft
