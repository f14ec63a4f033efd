# One model, split over several GPUs. For vLLM, SGLang and llama.cpp.
name: tensor_parallel
tensor_parallel: 2
devices: []            # as nvidia-smi numbers them; empty: the first that are visible
memory_fraction: null  # of each GPU's memory; null: the engine's default
