# Finds the highest workload.rate, in requests a second, that the server sustains within the slo limits.
name: rate
start: 1.0  # the first load to try
min: 0.01
max: 10000.0
precision: 0.1  # stop when the interval's upper end is within this share of its lower end
max_probes: 16
budget_s: null  # the most time to take. null: 260 s, or more for slow requests and long traces
target_rate: null  # requests a second to size a deployment for, in replicas and dollars
tenant: null  # in a mix, the one tenant whose load varies. null: all of them, in proportion
