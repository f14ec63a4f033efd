engine:
  name: vllm
  model: null
  tokenizer: null
  url: http://127.0.0.1:41473
  routing: round_robin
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
    name: none
    adapters: {}
    count: 4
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
  usd_per_hour: 2.0
  gpus: null
  usd_per_million_input_tokens: null
  usd_per_million_output_tokens: null
workload:
  name: poisson
  num_prompts: null
  duration_s: 60.0
  output_len: 3
  rate: 2.0
  burstiness: null
  concurrency: null
  stages: []
  endpoint: null
  stream: null
  batch_size: null
  images: 0
  image_size: 512
  cancel_share: null
  cancel_after_s: null
  cancel_after_tokens: null
  unique_prompts: true
  overflow: error
  adapter_mix: round_robin
  base_share: 0.0
  zipf_exponent: 1.0
  input_len: 8
  prefix_len: 0
  num_prefixes: 1
  query_len: null
  text: null
sampling:
  temperature: 0.0
  top_p: 1.0
  top_k: 0
  min_p: 0.0
  seed: null
  frequency_penalty: 0.5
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
  json_schema: null
  tools: null
  tool_choice: null
  omit: []
slo:
  ttft_ms: null
  tpot_ms: null
  e2el_ms: 1500.0
  attainment: 0.95
measure:
  skip_s: null
search:
  name: none
  start: 1.0
  min: 0.01
  max: 10000.0
  precision: 0.1
  max_probes: 16
  budget_s: null
  target_rate: null
  tenant: null
verdict:
  name: none
  margin_pct: 3.0
  budget_s: 600.0
  metrics: null
client:
  workers: auto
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
warmup: 0
preflight: false
print_output: false
