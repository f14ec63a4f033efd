# The engine runs on one GPU.
name: single
devices: []            # the GPU's index, as nvidia-smi shows it; empty: the first visible GPU
memory_fraction: null  # the share of the GPU's memory to use; null: the engine's default
