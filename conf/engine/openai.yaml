# Any running OpenAI-compatible server. It gets standard fields only.
name: openai
url: null            # required, with or without /v1
model: null          # null: the one model that the server lists
tokenizer: null      # a Hugging Face name or a folder, where the model's name is neither
api_key_env: null    # the name of the variable that holds the key
max_model_len: null  # where the server does not list it
extensions: []       # what else the server takes, such as [ignore_eos,top_k,cache_salt,token_ids]
