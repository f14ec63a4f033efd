# The engine runs on the CPU, even if the machine has a GPU.
name: cpu
