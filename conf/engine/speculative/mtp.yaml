# The model's own multi-token prediction layers draft the next tokens. This works on vLLM, SGLang and llama.cpp.
method: mtp
num_tokens: 1  # tokens drafted in each step
