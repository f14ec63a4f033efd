# @package _global_
# What does a large logit bias cost?
defaults:
  - override /workload: poisson
  - override /sampling: random_bias

workload:
  num_prompts: 8
  input_len: 32
  output_len: 32
  concurrency: 8

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      repeat: range(3)
      sampling.random_bias_count: 0,100,4000,40000
