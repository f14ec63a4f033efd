app_name: llmbench
header: ""
footer: ""
template: |
  llmbench replays a workload against an LLM server, and says what a change did.

  usage: llmbench [-m] [--config-dir DIR] [GROUP=OPTION ...] [KEY=VALUE ...]
         llmbench VERB ...

  Examples
    llmbench workload=spec_bench sampling.frequency_penalty=0.5
    llmbench workload.category=summarization engine/speculative=ngram
    llmbench engine/lora=random workload=poisson workload.rate=2 workload.adapter_mix=zipf
    llmbench engine=vllm engine.url=http://localhost:8000 workload=trace workload.speedup=4
    llmbench -m repeat=0,1,2 sampling.frequency_penalty=0,0.5
    llmbench search=rate slo.ttft_ms=500 workload=poisson

  Groups
  $APP_CONFIG_GROUPS
  Flags
    -m, --multirun     sweep over every KEY=A,B,... and compare the results
    --config-dir DIR   also take options and experiments from this folder
    --config-name NAME start from DIR/NAME.yaml
    --cfg job          print every key with its value, and run nothing
    --version

  Verbs (each takes --help)
    plan [KEY=VALUE ...]   describe or export a workload, and send nothing
    serve [KEY=VALUE ...]  run the configured engine in the foreground
    report RUN             print a saved run, and rebuild its summary and report
    compare RUN ...        compare runs, sweeps or MLflow run ids
    rerun RUN              run a saved run's config again
    log RUN                log a saved run or sweep to MLflow
    ui                     open MLflow's UI on the runs
