# Your own text: prompts, chats, agents' transcripts, an OpenAI batch file or a gateway's log.
defaults:
  - /workload_schema@_here_: dataset
  - _self_

path: null
columns: {}               # for unusual names and nested fields: {messages: request.messages, category: team}
category: null            # one label, or several
num_prompts: null         # the first rows. null: all, or what fills duration_s. 0: all
shuffle: false            # a seeded order, for rows without times
output_len: null          # the limit for rows that have none. null: 128. answers: as long as the recorded answers
endpoint: null            # null: each row's own, or chat. On completions, a prompt is sent as it is
overflow: error           # or skip or truncate, for rows that exceed the context

split_turns: null         # send messages turn by turn. null: unless the row is one request with its history
max_turns: null
answers: live             # or recorded: which answers the later turns carry
think_s: 0.0              # the pause before a later turn
tool_delay_s: null        # the pause before a tool's result is sent. null: as recorded

rate: null                # conversations a second; for rows with times, a target mean rate
burstiness: null          # the gamma shape of the gaps. null: Poisson, or the rows' own times
concurrency: auto         # the cap on requests in flight. auto: 4, or no cap with a rate or times. null: no cap
duration_s: null
stages: []                # load that changes, in place of the rows' times: [{duration_s: 60, rate: 2}, ...]
unique_prompts: false     # true: a prompt that repeats starts differently, so that no cache serves it

keep_times: true          # these six are for rows with times, as in workload=trace
start_s: 0.0
speedup: 1.0
laps: 1                   # replays the window this many times, with fresh prompts each time
time_unit: null
day_first: null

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
