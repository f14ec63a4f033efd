# vLLM: launches `vllm serve`, or attaches to engine.url.
name: vllm
model: null            # a Hugging Face name or a folder; discovered when attached
url: null
api_key_env: null      # the name of the variable that holds the key
command: null          # for another environment, such as /opt/vllm/bin/vllm
args: []               # any other flags, such as [--enforce-eager]
logits_processors: []  # module:Name of each; they read sampling.extra_args
