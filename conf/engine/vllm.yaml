# vLLM: launches `vllm serve`, or attaches to engine.url.
name: vllm
model: null            # a Hugging Face name or a folder; with a url, the server is asked
url: null              # the address of a running server; null: launch one
api_key_env: null      # the name of the environment variable that holds the API key
command: null          # the program, if it is not on PATH, such as /opt/vllm/bin/vllm
args: []               # any other flags, such as [--enforce-eager]
logits_processors: []  # each as module:Name; they get their arguments from sampling.extra_args
