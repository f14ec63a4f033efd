# An EAGLE-1 head drafts from the model's hidden states. Not for llama.cpp.
method: eagle
num_tokens: 3  # drafted per step
model: null    # required: the head that was trained for engine.model
