# Any running OpenAI-compatible server. Requests have only OpenAI's fields, unless extensions lists more.
name: openai
url: null            # required: the server's root, or the base URL that the OpenAI SDK takes
model: null          # may stay null if the server lists only one model
tokenizer: null      # a Hugging Face name or a folder; needed if the model's name is neither
api_key_env: null    # the name of the environment variable that holds the API key
max_model_len: null  # the context length, if the server does not report it
extensions: []       # other fields that the server takes, such as [ignore_eos,top_k,cache_salt,token_ids]
