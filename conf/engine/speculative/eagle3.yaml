# An EAGLE-3 head drafts. For vLLM and SGLang.
method: eagle3
num_tokens: 3  # drafted per step
model: null    # required: the head that was trained for engine.model
