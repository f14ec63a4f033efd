# SGLang: launches `sglang serve`, or attaches to engine.url.
name: sglang
model: null        # a Hugging Face name or a folder; with a url, the server is asked
url: null          # the address of a running server; null: launch one
api_key_env: null  # the name of the environment variable that holds the API key
command: null      # the program, if it is not on PATH, such as /opt/sglang/bin/sglang
args: []           # any other flags, such as [--chunked-prefill-size,4096]
