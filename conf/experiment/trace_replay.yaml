# @package _global_
# What happens when the same traffic comes faster? Set workload.path to replay your own trace.
defaults:
  - override /workload: trace

slo:
  ttft_ms: 2000

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      workload.speedup: 1,2,4
