# Finds the most concurrent users, in a closed loop, that the server sustains within the slo limits.
name: concurrency
start: 1  # the first load to try
min: 1
max: 4096
precision: 0.1  # stop when the interval's upper end is within this share of its lower end
max_probes: 16
budget_s: null  # the most time to take. null: 260 s, or more for slow requests and long traces
target_rate: null  # requests a second to size a deployment for, in replicas and dollars
tenant: null  # in a mix, the one tenant whose load varies. null: all of them, in proportion
