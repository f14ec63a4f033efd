defaults:
  - run_schema
  - _self_
  - engine: embedded
  - engine/gpu: auto
  - engine/lora: none
  - engine/speculative: none
  - workload: spec_bench
  - sampling: greedy
  - search: none
  - verdict: none
  - experiment: null
  - override hydra/help: llmbench

seed: 0              # of the plan: prompts, arrivals, adapters and a random bias
repeat: 0            # changes nothing; sweep it to measure the same plan again
warmup: 1            # requests sent first, with other prompts, and left out of the results
preflight: true      # check that each setting in use takes effect
print_output: false  # print every prompt and answer

slo:                 # limits for a good request; TTFT and end-to-end count from its scheduled time
  ttft_ms: null
  tpot_ms: null
  e2el_ms: null
  attainment: 0.95   # the share of requests that must be good

measure:
  skip_s: null       # leave out this many seconds at the start, and the drain at the end

client:
  workers: auto            # processes that send the load; auto chooses from the token rate and the free cores
  ray_address: null        # run them on this Ray cluster
  headers: {}              # +client.headers.NAME=VALUE; never saved or shown
  ca_file: null            # PEM certificates to trust for https
  connect_timeout_s: 10.0
  idle_timeout_s: 120.0    # the longest silence in one request
  total_timeout_s: 3600.0  # the longest request
  max_failure_rate: 0.05   # past it, the exit status is 1

mlflow:
  enabled: true
  tracking_uri: null   # null: MLFLOW_TRACKING_URI, or else outputs/mlflow.db
  experiment: llmbench

hydra:
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S.%f}
  sweep:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S.%f}
