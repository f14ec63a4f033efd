# @package _global_
# Is a narrower number format worth it? It ends in speed, cost and answers in one table.
# The embedded engine has no quantised weights. docs/guides/is-quantisation-worth-it.md compares real ones.
defaults:
  - override /workload: spec_bench
  - override /verdict: paired

engine:
  usd_per_hour: 0.10  # an example price for one replica: put in your own
workload:
  category: [qa, math_reasoning, translation]
  num_prompts: 48
  output_len: 48
  concurrency: 4
sampling:
  ignore_eos: true  # other numbers change where answers end, and only equal lengths can be compared
verdict:
  budget_s: 180

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      engine.dtype: float32,bfloat16
