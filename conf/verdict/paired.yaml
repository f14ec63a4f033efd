# The variants of a sweep take turns on short blocks of the workload, until the comparison is decided.
name: paired
margin_pct: 3.0  # a change that is shown to be smaller than this is called `equivalent`
budget_s: 600.0  # the most seconds of load, for all variants together
deadline_s: null # the most seconds for the whole command, by the clock
metrics: null    # the metrics to decide. null: output_throughput in a closed loop, median_e2el_ms in an open loop
