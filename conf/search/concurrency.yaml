# Finds the highest workload.concurrency, in a closed loop, that meets the slo limits.
name: concurrency
start: 1
min: 1
max: 4096
precision: 0.1  # stop when the bracket is this narrow
max_probes: 10
