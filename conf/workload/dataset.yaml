# Your own prompts: JSON Lines, CSV or Parquet with prompt or messages, ShareGPT, or an OpenAI batch file.
defaults:
  - /workload_schema@_here_: dataset
  - _self_

path: null
columns: {}               # for unusual names: {prompt: question_text, category: team}
category: null            # one label, or several
num_prompts: null         # the first rows. null: all, or what fills duration_s. 0: all
shuffle: false            # a seeded order, for rows without times
output_len: null          # at most this many tokens, for rows with no length of their own. null: 128
endpoint: null            # null: chat, or a batch file's. On completions, a prompt is sent as it is
overflow: error           # or skip or truncate, for rows that exceed the context

split_turns: null         # send messages turn by turn. null: unless the row is one request with its history
max_turns: null
answers: live             # or recorded: which answers the later turns carry
think_s: 0.0              # the pause before a later turn

rate: null                # conversations a second; for rows with times, a target mean rate
burstiness: null          # the gamma shape of the gaps. null: Poisson, or the rows' own times
concurrency: auto         # the cap on requests in flight. auto: 4, or no cap with a rate or times. null: no cap
duration_s: null

keep_times: true          # these five are for rows with times, as in workload=trace
start_s: 0.0
speedup: 1.0
time_unit: null
day_first: null

adapter_mix: round_robin  # or uniform, zipf, base (no adapter), or weights such as {sql: 3, base: 1}
base_share: 0.0           # the share of conversations that use no adapter
zipf_exponent: 1.0
