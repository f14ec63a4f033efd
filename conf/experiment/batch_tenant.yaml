# @package _global_
# Does a batch job hurt chat? The same chat traffic is measured alone and beside long batch prompts.
defaults:
  - override /workload: mix
  - override /verdict: paired

workload:
  duration_s: 60
  tenants:
    chat:
      workload: {name: spec_bench, category: qa, rate: 1, output_len: 8}
      sampling: {ignore_eos: true}  # equal answer lengths in both variants
      headers: {X-Tenant: chat}
    batch:
      enabled: true
      workload: {name: poisson, concurrency: 1, input_len: 256, output_len: 16}
      headers: {X-Tenant: batch}

verdict:
  metrics: [groups.tenant.chat.median_ttft_ms, groups.tenant.chat.median_e2el_ms]
  margin_pct: 10
  budget_s: 300

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      workload.tenants.batch.enabled: false,true
