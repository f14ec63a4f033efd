# One GPU.
name: single
devices: []            # as nvidia-smi numbers it; empty: the first that is visible
memory_fraction: null  # null: the engine's default
