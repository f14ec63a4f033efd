# No GPU, even where there is one.
name: cpu
