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

seed: 0              # seeds the prompts, the arrival times, the choice of adapters and a random bias
repeat: 0            # a label that changes nothing; sweep it to measure the same plan several times
warmup: 1            # how many requests are sent first, with other prompts, and left out of the results
preflight: true      # check that each setting in use takes effect
print_output: false  # print every prompt and answer

slo:                 # a request is good if it keeps these limits; TTFT and end-to-end count from its scheduled time
  ttft_ms: null
  tpot_ms: null
  e2el_ms: null
  attainment: 0.95   # the share of requests that must be good

measure:
  skip_s: null       # leave out this many seconds at the start, and the drain at the end

answers:             # docs/answers.md
  expect: auto       # same or different; auto expects different answers from other sampling, adapters or workloads
  margin_pct: 5.0    # the largest change that still counts as the same answers
  time_share: 0.2    # of a paired sweep, for comparing token probabilities between its timed blocks; 0 turns it off
  scorer: auto       # for a data set with references: exact, contains, number, choice or {_target_: module.function}

client:
  workers: auto            # processes that send the load; auto chooses from the token rate and the free cores
  ray_address: null        # run the workers on this Ray cluster
  headers: {}              # add one with +client.headers.NAME=VALUE; values are never saved or shown
  ca_file: null            # PEM certificates to trust for https
  connect_timeout_s: 10.0  # the time allowed for the connection and the TLS handshake
  idle_timeout_s: 120.0    # the longest silence in one request
  total_timeout_s: 3600.0  # the longest time for one request
  max_failure_rate: 0.05   # if a larger share of requests fails, the exit status is 1

mlflow:
  enabled: true
  tracking_uri: null   # null: MLFLOW_TRACKING_URI, or else outputs/mlflow.db
  experiment: llmbench
  tags: {}             # record anything with the run, as in mlflow.tags.commit=1a2b3c4

hydra:
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S.%f}
  sweep:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S.%f}
