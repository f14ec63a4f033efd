# The engine's own choice: a GPU where there is one.
name: auto
devices: []            # as nvidia-smi numbers them; empty: those that are visible
tensor_parallel: 1
memory_fraction: null  # of each GPU's memory; null: the engine's default
