# A smaller model with the same vocabulary drafts the next tokens.
method: draft
num_tokens: 4  # tokens drafted in each step
model: null    # required: a Hugging Face name or a folder; for llama.cpp, a .gguf file
