# The model is split over several GPUs. This works on vLLM, SGLang and llama.cpp.
name: tensor_parallel
tensor_parallel: 2     # how many GPUs share the model
devices: []            # GPU indices, as nvidia-smi shows them; empty: the first visible GPUs
memory_fraction: null  # the share of each GPU's memory to use; null: the engine's default
