# Several workloads at once. Name the tenants in an experiment file, as experiment/batch_tenant.yaml does:
#
#   tenants:
#     chat:
#       workload: {name: spec_bench, rate: 4}  # that workload's own keys
#       sampling: {temperature: 0.7}           # sampling, slo and headers fall back on the run's
#       slo: {ttft_ms: 500}
#       headers: {X-Tenant: chat}              # never saved or shown
#       model: null                            # or adapter: NAME
#       enabled: true                          # sweep it to see the run with and without this tenant
# A key of workload_keys.yaml that is set here applies to each tenant that does not set it.
defaults:
  - /workload_schema@_here_: mix
  - /workload_keys@_here_
  - _self_

tenants: {}
