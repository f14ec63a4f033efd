name: optuna
best_params:
  workload.concurrency: 3
best_value: 17.069579874965328
