engine:
  name: vllm
  model: null
  tokenizer: null
  url: http://127.0.0.1:18741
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
workload:
  name: poisson
  num_prompts: 2
  duration_s: null
  output_len: 2
  rate: null
  burstiness: null
  concurrency: 2
  endpoint: null
  overflow: error
  adapter_mix: round_robin
  base_share: 0.0
  zipf_exponent: 1.0
  input_len: 8
  prefix_len: 0
  num_prefixes: 1
sampling:
  temperature: 0.0
  top_p: 1.0
  top_k: 1
  min_p: 0.0
  seed: null
  frequency_penalty: 0.0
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
  ttft_ms: null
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
warmup: 0
preflight: false
print_output: false
