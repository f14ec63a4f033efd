# @package _global_
# Spec-Bench's own protocol, for a GPU: all 480 questions and both turns, greedy, one at a time, three runs.
defaults:
  - override /engine: vllm
  - override /workload: spec_bench

engine:
  model: meta-llama/Llama-3.1-8B-Instruct
  max_model_len: 8192
  speculative:
    model: yuhuili/EAGLE-LLaMA3.1-Instruct-8B  # only `eagle` uses it
workload:
  num_prompts: 0
  output_len: 1024
  concurrency: 1
  require_official: true
warmup: 3

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      repeat: range(3)
      engine/speculative: none,ngram,eagle
