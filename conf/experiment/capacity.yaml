# @package _global_
# What is the highest rate that the server sustains within the SLO?
defaults:
  - override /workload: poisson
  - override /search: rate

workload:
  input_len: 32
  output_len: 16
slo:
  ttft_ms: 1000
  tpot_ms: 200
search:
  start: 2.0
  min: 0.25
