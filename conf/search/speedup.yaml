# Finds the highest workload.speedup at which the server sustains a trace within the slo limits.
name: speedup
start: 1.0  # the first load to try: the recorded pace
min: 0.001  # the lowest load to try
max: 10000.0  # the highest load to try
precision: 0.1  # stop when the interval's upper end is within this share of its lower end
max_probes: 16  # stop after this many probes, each of which is one run at one load
budget_s: null  # stop after this many seconds. null: 260 s, or more for slow requests and long traces
target_rate: null  # also report the replicas, and their cost, that this many requests a second need
tenant: null  # in a mix, the one tenant whose load varies. null: all tenants scale by the same factor
