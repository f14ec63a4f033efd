# The engine chooses the device. It uses a GPU if the machine has one.
name: auto
devices: []            # GPU indices, as nvidia-smi shows them; empty: the visible GPUs
tensor_parallel: 1     # how many GPUs share the model
memory_fraction: null  # the share of each GPU's memory to use; null: the engine's default
