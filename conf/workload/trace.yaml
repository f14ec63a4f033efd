# Recorded traffic: a recording, a saved plan, a public trace, a gateway's log, or a table of times and lengths.
defaults:
  - /workload_schema@_here_: trace
  - /workload_keys@_here_
  - _self_

path: null                # a file or a run folder. null: a small generated example
source: null              # or a public trace, downloaded once, such as azure_2023_conv
columns: {}               # for unusual names and nested fields: {time: t0, input_len: usage.prompt_tokens}
rows: null                # the path to the rows in a JSON file that has several lists, such as trace.observations
time_unit: null           # s, ms, us or ns. Needed if the file doesn't show the unit
day_first: null           # true if 01/02/2024 is in February. Needed if the file doesn't show the order
block_size: null          # tokens for each of a row's hash_ids. null: the size that the format defines

category: null            # send only the rows with this label, or with one of several as [a,b]
start_s: 0.0              # where the window of duration_s starts: seconds from the first row, or busiest
multiply: 1.0             # 3 sends three times the sessions over the same time, with the same bursts
speedup: 1.0              # 4 replays an hour in 15 minutes, which also shortens the bursts
laps: 1                   # replays the window this many times, with fresh prompts each time
keep_times: true          # false: ignore the times, so that concurrency alone gives a closed loop
shuffle: false            # true: send rows without times in a seeded random order
max_turns: null           # send only this many turns of each conversation
think_s: 0.0              # the pause before a later turn, if the file gives none

input_scale: 1.0          # multiplies input lengths
output_scale: 1.0         # multiplies output lengths
length_scale: 1.0         # multiplies both
input_len: null           # replaces every row's input length
output_len: null          # replaces every row's output length
text: null                # null: random tokens. spec_bench or a file: passages of real text
