# Each job of a sweep is one whole run. To get intervals, add repeats, as in repeat=0,1,2,3,4.
name: none
margin_pct: 3.0  # a change that is shown to be smaller than this is called `equivalent`
metrics: null    # the metrics that the answer is about, as in [p95_ttft_ms]. null: as in paired.yaml
