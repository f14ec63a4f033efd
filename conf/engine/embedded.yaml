# llmbench's own server, built on torch. It needs no GPU and nothing else installed.
name: embedded
model: null            # a Hugging Face name or a folder; null: HuggingFaceTB/SmolLM2-135M-Instruct
url: null              # the address of a running `llmbench serve`; null: launch one
dtype: null            # float32, bfloat16 or float16; null: the faster one on this hardware
max_model_len: null    # the context length; null: the model's own
max_batch: null        # the most requests that run at once
logits_processors: []  # each as module:Name; they get their arguments from sampling.extra_args
