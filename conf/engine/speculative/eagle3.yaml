# An EAGLE-3 head drafts the next tokens. This works on vLLM and SGLang.
method: eagle3
num_tokens: 3  # tokens drafted in each step
model: null    # required: the head that was trained for engine.model
