# llama.cpp: launches `llama-server`, or attaches to engine.url.
name: llamacpp
model: null        # a .gguf file, or a Hugging Face GGUF repository as NAME[:QUANT]; discovered when attached
tokenizer: null    # the original model's name or folder, for synthetic prompts and a random bias
url: null
api_key_env: null  # the name of the variable that holds the key
command: null      # for a llama-server that is not on PATH
args: []           # any other flags, such as [--threads,8]
