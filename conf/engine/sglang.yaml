# SGLang: launches `sglang serve`, or attaches to engine.url.
name: sglang
model: null        # a Hugging Face name or a folder; discovered when attached
url: null
api_key_env: null  # the name of the variable that holds the key
command: null      # for another environment, such as /opt/sglang/bin/sglang
args: []           # any other flags, such as [--chunked-prefill-size,4096]
