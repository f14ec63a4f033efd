# Finds the highest workload.rate, in requests a second, that meets the slo limits.
name: rate
start: 1.0
min: 0.01
max: 10000.0
precision: 0.1  # stop when the bracket is this narrow
max_probes: 10
