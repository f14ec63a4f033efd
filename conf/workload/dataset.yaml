# Your own text: prompts, chats, agents' transcripts, an OpenAI batch file or a gateway's log.
defaults:
  - /workload_schema@_here_: dataset
  - _self_

path: null                # a CSV, JSON, JSON Lines or Parquet file
columns: {}               # for unusual names and nested fields: {messages: request.messages, category: team}
category: null            # send only the rows with this label, or with one of several as [a,b]
num_prompts: null         # send only this many rows. null: all, or enough to fill duration_s. 0: all
shuffle: false            # true: send rows without times in a seeded random order
output_len: null          # the limit for rows that set none. null: 128. answers: the recorded answers' lengths
endpoint: null            # null: each row's own, or chat. On completions, a prompt gets no chat template
overflow: error           # or skip or truncate, for rows that exceed the context

split_turns: null         # true: send a row's messages turn by turn. false: as one request. null: by their roles
max_turns: null           # send only this many turns of each conversation
answers: live             # later turns carry the server's live answers, or the file's recorded ones
think_s: 0.0              # the pause before a later turn
tool_delay_s: null        # the pause before a tool's result is sent. null: as recorded

rate: null                # conversations a second; for rows with times, a target mean rate
burstiness: null          # 1: Poisson arrivals; below 1: in bursts; inf: even. null: the rows' times, or Poisson
concurrency: auto         # the cap on requests in flight. auto: 4, or no cap with a rate or times. null: no cap
duration_s: null          # start nothing new after this many seconds. For rows with times, the window's length
stages: []                # load that changes, in place of the rows' times: [{duration_s: 60, rate: 2}, ...]
unique_prompts: false     # true: each repeat of a prompt starts differently, so that no cache serves it

keep_times: true          # false: ignore the rows' times
start_s: 0.0              # where the window to replay starts, in seconds from the first row
speedup: 1.0              # 4 replays an hour in 15 minutes
laps: 1                   # replays the window this many times, with fresh prompts each time
time_unit: null           # s, ms, us or ns. Needed if the file doesn't show the unit
day_first: null           # true if 01/02/2024 is in February. Needed if the file doesn't show the order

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
