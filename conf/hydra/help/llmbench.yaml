app_name: llmbench
header: ""
footer: ""
template: |
  llmbench sends a workload to an LLM server, measures it, and says what a change did.

  usage: llmbench [-m] [--config-dir DIR] [GROUP=OPTION ...] [KEY=VALUE ...]
         llmbench VERB ...

  Examples
    Measure one run on the embedded engine:
      llmbench workload=spec_bench sampling.frequency_penalty=0.5
    Replay a trace against a running server, four times as fast:
      llmbench engine=vllm engine.url=http://localhost:8000 workload=trace workload.speedup=4
    Decide whether a change matters, by letting the variants take turns:
      llmbench -m verdict=paired sampling.frequency_penalty=0,0.5
    Compare whole runs, three of each variant:
      llmbench -m repeat=0,1,2 engine/speculative=none,ngram
    Find the highest request rate that meets an SLO:
      llmbench search=rate slo.ttft_ms=500 workload=poisson

  Groups and their options
  $APP_CONFIG_GROUPS
  Flags
    -m, --multirun       run every combination of KEY=A,B,... and compare the results
    --config-dir DIR     also look for options and experiments in this folder
    --config-name NAME   start from DIR/NAME.yaml
    --cfg job|hydra|all  print every key with its value, and run nothing; -p KEY prints one part
    --info [TOPIC]       show how the config is composed: defaults, defaults-tree, searchpath, plugins or config
    -sc install=SHELL    print the script for tab completion in bash, zsh or fish
    --version

  Verbs (each takes --help)
    plan [KEY=VALUE ...]   describe or export a workload without sending it
    serve [KEY=VALUE ...]  run the configured engine in the foreground
    record                 run a proxy that writes live traffic to a trace
    profile                profile a server for engine=predicted
    report RUN             print a saved run or sweep, and rebuild its summary and report
    compare RUN ...        compare saved runs or sweeps, or gate a change on them
    gate KEY=A,B ...       measure two builds until the second is shown to be no worse, or worse
    trend RUN ...          find where a metric of nightly runs stepped or crept
    import FILE ...        turn the results of other benchmarks into run folders
    rerun RUN              measure a saved run, sweep or search afresh
    resume FOLDER          go on with a sweep or a search
    log RUN                log a saved run or sweep to MLflow
    ui                     open MLflow's UI on the runs
