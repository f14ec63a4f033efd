# @package _global_
# Which batch size is the cheapest way to serve 20 requests a second within the SLO?
defaults:
  - override /workload: poisson
  - override /search: rate

engine:
  usd_per_hour: 0.10  # an example price for one replica: put in your own
workload:
  input_len: 16
  output_len: 16
slo:
  e2el_ms: 2000
search:
  start: 2.0
  min: 0.25
  budget_s: 60
  target_rate: 20

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      engine.max_batch: 1,8
