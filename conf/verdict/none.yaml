# Each job of a sweep is one whole run, and intervals come from repeat=0,1,2,...
name: none
margin_pct: 3.0  # a change smaller than this is `equivalent`
metrics: null    # further metrics to compare, which the answer is then about, as in [p95_ttft_ms]
