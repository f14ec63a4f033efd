# @package _global_
# How do latency and goodput follow the request rate?
defaults:
  - override /workload: poisson

workload:
  duration_s: 15
  input_len: 32
  output_len: 16
slo:
  ttft_ms: 1000
  tpot_ms: 200

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      workload.rate: 1,2,4,8
