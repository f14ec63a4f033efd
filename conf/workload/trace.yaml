# Recorded traffic: Azure, BurstGPT, Mooncake, Bailian, a table of times and lengths, or a saved plan.
defaults:
  - /workload_schema@_here_: trace
  - _self_

path: null                # a file or a run folder. null: a small generated example
source: null              # or a public trace, downloaded once, such as azure_2023_conv
columns: {}               # for unusual names: {time: t0, input_len: n_in, output_len: n_out}
time_unit: null           # s, ms, us or ns, where the file doesn't say
day_first: null           # true if 01/02/2024 is in February, where the file doesn't show it
block_size: null          # tokens for each of a row's hash_ids. null: the format's

start_s: 0.0              # the window, in the trace's own seconds
duration_s: null
category: null            # one label, or several
num_prompts: null         # the window's first rows. null or 0: all
max_turns: null           # for a saved plan's conversations
think_s: 0.0              # likewise
length_scale: 1.0         # multiplies input and output lengths
input_len: null           # replaces every row's
output_len: null          # replaces every row's
endpoint: null            # null: completions, or a saved plan's
overflow: error           # or skip or truncate, for rows that exceed the context

speedup: 1.0              # 4 replays an hour in 15 minutes
rate: null                # a target mean rate, in place of speedup
burstiness: null          # draws new gaps, of this gamma shape, in place of the recorded ones
concurrency: null         # the cap on requests in flight
keep_times: true          # false: ignore the times, so that concurrency alone gives a closed loop

adapter_mix: round_robin  # or uniform, zipf, base (no adapter), or weights such as {sql: 3, base: 1}
base_share: 0.0           # the share of conversations that use no adapter
zipf_exponent: 1.0
