engine:
  name: embedded
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  tokenizer: null
  url: null
  api_key_env: null
  dtype: null
  max_model_len: null
  max_batch: null
  logits_processors: []
  command: []
  args: []
  env: {}
  port: null
  startup_timeout_s: 1800.0
  extensions: []
  limits:
    logit_bias_entries: null
    stop_strings: null
    temperature: null
    repetition_penalty: null
  gpu:
    name: auto
    devices: []
    tensor_parallel: 1
    memory_fraction: null
  lora:
    name: random
    adapters: {}
    count: 1
    rank: 16
    seed: 0
    target_modules:
    - q_proj
    - v_proj
  speculative:
    method: none
    num_tokens: 4
    model: null
    ngram_min: 2
    ngram_max: 4
workload:
  name: spec_bench
  num_prompts: 3
  duration_s: null
  output_len: 16
  rate: null
  burstiness: null
  concurrency: auto
  endpoint: null
  overflow: error
  adapter_mix: round_robin
  base_share: 0.5
  zipf_exponent: 1.0
  path: traces/spec_bench_sample.jsonl
  category:
  - qa
  - writing
  - coding
  max_turns: null
  think_s: 0.0
  require_official: false
sampling:
  temperature: 0.0
  top_p: 1.0
  top_k: 0
  min_p: 0.0
  seed: null
  frequency_penalty: 0.1
  presence_penalty: 0.0
  repetition_penalty: 1.0
  logit_bias: {}
  logit_bias_file: null
  random_bias_count: 0
  random_bias_value: -100.0
  stop: []
  ignore_eos: false
  min_tokens: 0
  truncate_prompt_tokens: null
  extra_args: {}
  extra_body: {}
slo:
  ttft_ms: 2000.0
  tpot_ms: null
  e2el_ms: null
  attainment: 0.95
search:
  name: none
  start: 1.0
  min: 0.01
  max: 10000.0
  precision: 0.1
  max_probes: 10
client:
  workers: 1
  ray_address: null
  headers: {}
  ca_file: null
  connect_timeout_s: 10.0
  idle_timeout_s: 120.0
  total_timeout_s: 3600.0
  max_failure_rate: 0.05
mlflow:
  enabled: false
  tracking_uri: null
  experiment: llmbench
seed: 0
repeat: 0
warmup: 1
preflight: true
print_output: false
