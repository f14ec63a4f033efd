# @package _global_
# Does a frequency penalty cost throughput?
defaults:
  - override /workload: spec_bench
  - override /verdict: paired

workload:
  category: qa
  num_prompts: 8
  output_len: 12  # short requests make short blocks, and more rounds in the same time
  concurrency: 4
sampling:
  ignore_eos: true  # a penalty changes where answers end, and only equal lengths can be compared
verdict:
  budget_s: 300

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      repeat: range(5)  # used only with verdict=none, since a paired sweep chooses its own number of rounds
      sampling.frequency_penalty: 0,0.5
