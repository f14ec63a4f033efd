# An EAGLE-1 head drafts from the model's hidden states. llama.cpp does not support this.
method: eagle
num_tokens: 3  # tokens drafted in each step
model: null    # required: the head that was trained for engine.model
