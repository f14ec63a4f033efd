# @package _global_
# What do adapters under a Zipf mix cost against the base model?
defaults:
  - override /engine/lora: random
  - override /workload: poisson

workload:
  num_prompts: 16
  input_len: 32
  output_len: 32
  concurrency: 8
  adapter_mix: zipf

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      repeat: range(3)
      engine.lora.count: 0,2,8
