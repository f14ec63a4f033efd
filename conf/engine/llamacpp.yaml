# llama.cpp: launches `llama-server`, or attaches to engine.url.
name: llamacpp
model: null        # a .gguf file, or a Hugging Face GGUF repository as NAME[:QUANT]; with a url, the server is asked
tokenizer: null    # the original model's name or folder, for synthetic prompts and a random bias
url: null          # the address of a running server; null: launch one
api_key_env: null  # the name of the environment variable that holds the API key
command: null      # the path of llama-server, if it is not on PATH
args: []           # any other flags, such as [--threads,8]
