# Recorded traffic: a recording, a saved plan, a public trace, a gateway's log, or a table of times and lengths.
defaults:
  - /workload_schema@_here_: trace
  - _self_

path: null                # a file or a run folder. null: a small generated example
source: null              # or a public trace, downloaded once, such as azure_2023_conv
columns: {}               # for unusual names and nested fields: {time: t0, input_len: usage.prompt_tokens}
time_unit: null           # s, ms, us or ns. Needed if the file doesn't show the unit
day_first: null           # true if 01/02/2024 is in February. Needed if the file doesn't show the order
block_size: null          # tokens for each of a row's hash_ids. null: the size that the format defines

start_s: 0.0              # where the window to replay starts, in seconds from the trace's first row
duration_s: null          # the length of the window, in the trace's own seconds
category: null            # send only the rows with this label, or with one of several as [a,b]
num_prompts: null         # send only this many of the window's rows. null or 0: all
max_turns: null           # for files that hold conversations
think_s: 0.0              # the pause before a later turn, if the file gives none
length_scale: 1.0         # multiplies input and output lengths
input_len: null           # replaces every row's input length
output_len: null          # replaces every row's output length
text: null                # null: random tokens. spec_bench or a file: passages of real text
endpoint: null            # null: each row's own, or completions
overflow: error           # or skip or truncate, for rows that exceed the context

speedup: 1.0              # 4 replays an hour in 15 minutes
laps: 1                   # replays the window this many times, with fresh prompts each time
rate: null                # a target mean rate, in place of speedup
burstiness: null          # replaces the recorded gaps. 1: Poisson; below 1: in bursts; inf: even
concurrency: null         # the cap on requests in flight
keep_times: true          # false: ignore the times, so that concurrency alone gives a closed loop
shuffle: false            # true: send rows without times in a seeded random order
stages: []                # load that changes, in place of the rows' times: [{duration_s: 60, rate: 2}, ...]
unique_prompts: false     # true: each repeat of a prompt starts differently, so that no cache serves it

stream: null              # false: don't stream the replies. null: as the row says, or else streamed
batch_size: null          # texts in each embeddings or rerank request
images: 0                 # synthetic images in each conversation, all different
image_size: 512           # an image's side in pixels, or [width,height]
cancel_after_s: null      # users give up on a request after this many seconds
cancel_after_tokens: null # or after this many output tokens
cancel_share: null        # the share of requests whose users give up. null: all

adapter_mix: round_robin  # or uniform, zipf, base (no adapter), or weights such as {sql: 3, base: 1}
base_share: 0.0           # the share of conversations that use no adapter
zipf_exponent: 1.0        # for adapter_mix=zipf: a higher value favours the first adapters more
