# The model's own multi-token prediction layers draft. For vLLM, SGLang and llama.cpp.
method: mtp
num_tokens: 1  # drafted per step
