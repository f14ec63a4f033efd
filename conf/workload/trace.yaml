# Recorded traffic: a recording, a saved plan, a public trace, a gateway's log, or a table of times and lengths.
defaults:
  - /workload_schema@_here_: trace
  - _self_

path: null                # a file or a run folder. null: a small generated example
source: null              # or a public trace, downloaded once, such as azure_2023_conv
columns: {}               # for unusual names and nested fields: {time: t0, input_len: usage.prompt_tokens}
time_unit: null           # s, ms, us or ns, where the file doesn't say
day_first: null           # true if 01/02/2024 is in February, where the file doesn't show it
block_size: null          # tokens for each of a row's hash_ids. null: the format's

start_s: 0.0              # the window, in the trace's own seconds
duration_s: null
category: null            # one label, or several
num_prompts: null         # the window's first rows. null or 0: all
max_turns: null           # for files that hold conversations
think_s: 0.0              # the pause before a later turn that has none
length_scale: 1.0         # multiplies input and output lengths
input_len: null           # replaces every row's
output_len: null          # replaces every row's
text: null                # null: random tokens. spec_bench or a file: passages of real text
endpoint: null            # null: each row's own, or completions
overflow: error           # or skip or truncate, for rows that exceed the context

speedup: 1.0              # 4 replays an hour in 15 minutes
laps: 1                   # replays the window this many times, with fresh prompts each time
rate: null                # a target mean rate, in place of speedup
burstiness: null          # draws new gaps, of this gamma shape, in place of the recorded ones
concurrency: null         # the cap on requests in flight
keep_times: true          # false: ignore the times, so that concurrency alone gives a closed loop
shuffle: false            # a seeded order, for rows without times
stages: []                # load that changes, in place of the rows' times: [{duration_s: 60, rate: 2}, ...]
unique_prompts: false     # true: a prompt that repeats starts differently, so that no cache serves it

stream: null              # false: ask for each reply whole. null: as the row says, or else streamed
batch_size: null          # texts in each embeddings or rerank request
images: 0                 # synthetic images in each conversation, all different
image_size: 512           # their side in pixels, or [width,height]
cancel_after_s: null      # users give up after this long
cancel_after_tokens: null # or after this many output tokens
cancel_share: null        # the share of requests that they give up on. null: all

adapter_mix: round_robin  # or uniform, zipf, base (no adapter), or weights such as {sql: 3, base: 1}
base_share: 0.0           # the share of conversations that use no adapter
zipf_exponent: 1.0
