# Finds the highest workload.multiply, in times a trace's traffic, that the server sustains within the slo limits.
name: multiply
start: 1.0  # the first load to try: the recorded traffic
min: 0.01  # the lowest load to try
max: 1000.0  # the highest load to try
precision: 0.1  # stop when the interval's upper end is within this share of its lower end
max_probes: 16  # stop after this many probes, each of which is one run at one load
budget_s: null  # stop after this many seconds. null: 260 s, or more for slow requests and long traces
target_rate: null  # also report the replicas, and their cost, that this many requests a second need
tenant: null  # in a mix, the one tenant whose load varies. null: all tenants scale by the same factor
