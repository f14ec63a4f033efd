# llmbench's own server, on torch. It needs no GPU and no other install.
name: embedded
model: null            # a Hugging Face name or a folder; null: HuggingFaceTB/SmolLM2-135M-Instruct
url: null              # attach to a running `llmbench serve` instead of launching
dtype: null            # float32, bfloat16 or float16; null: the faster one on this hardware
max_model_len: null    # null: the model's own
max_batch: null        # the most requests that run at once
logits_processors: []  # module:Name of each; they read sampling.extra_args
