# The variants of a sweep take turns on short blocks of the workload, until the comparison is decided.
name: paired
margin_pct: 3.0  # a change smaller than this is `equivalent`
budget_s: 600.0  # the most seconds of load, for all variants together
metrics: null    # what must be decided. null: output_throughput in a closed loop, median_e2el_ms in an open one
