# The model always picks its likeliest token, so answers can be compared. The other options start from these values.
temperature: 0.0
top_p: 1.0
top_k: 0                      # 0: off
min_p: 0.0
seed: null                    # the seed of the server's sampler
frequency_penalty: 0.0        # -2 to 2
presence_penalty: 0.0         # -2 to 2
repetition_penalty: 1.0       # above 0
logit_bias: {}                # +sampling.logit_bias.TOKEN_ID=BIAS, from -100 to 100
logit_bias_file: null         # a JSON file with the same mapping
random_bias_count: 0          # bias this many seeded random tokens
random_bias_value: -100.0     # the bias that each of them gets
stop: []
ignore_eos: false             # true: every answer is workload.output_len tokens long
min_tokens: 0
truncate_prompt_tokens: null  # the server keeps the prompt's last N tokens
extra_args: {}                # arguments for the engine's logits processors
extra_body: {}                # more top-level fields of the request
json_schema: null             # answers must fit this JSON schema: a file's path, or the schema itself
tools: null                   # functions that the model may call: a JSON file's path, or the list itself
tool_choice: null             # auto, none, required or a tool's name
omit: []                      # fields to leave out of requests, for a provider that refuses them
