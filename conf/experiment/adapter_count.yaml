# @package _global_
# How much slower is the server with 2 or 8 LoRA adapters than with none? A few adapters get most requests.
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
