# One run at the workload's own load.
name: none
