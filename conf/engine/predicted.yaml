# A simulation of a profiled server. It sends nothing, and its figures are predictions. See docs/prediction.md.
name: predicted
profile: null         # required: a file from `llmbench profile`
replicas: 1           # how many such servers share the load
routing: round_robin  # or least_loaded, or sticky, which keeps a conversation on one replica
tokenizer: null       # needed only for real text whose lengths the workload does not give
