# A smaller model with the same vocabulary drafts.
method: draft
num_tokens: 4  # drafted per step
model: null    # required: a Hugging Face name or a folder; for llama.cpp, a .gguf file
