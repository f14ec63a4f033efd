# Synthetic agents: a shared system prompt, a context that grows with each call, and pauses for tools.
defaults:
  - /workload_schema@_here_: agent
  - _self_

num_prompts: null         # the number of tasks. null: 8, or enough to fill duration_s
system_len: 512           # tokens of the system prompt that all tasks share
input_len: 64             # tokens of a task's request: a count, or a uniform range such as [64,512]
steps: 4                  # calls of the model in a task; a count or a range
branches: 1               # above 1, the calls between the first and the last run in this many parallel branches
tool_result_len: 96       # tokens that each later call adds; a count or a range
tool_delay_s: 0.2         # the pause before each later call; seconds or a range
output_len: 16            # tokens that each call generates; a count or a range
text: null                # null: random tokens. spec_bench or a file: passages of real text
endpoint: null            # null: chat. Or completions, responses, messages
overflow: error           # or skip or truncate, for tasks that outgrow the context

rate: null                # tasks a second, as an open loop. inf: all at once
burstiness: null          # how arrivals are spaced. null or 1: Poisson; below 1: in bursts; inf: evenly
concurrency: auto         # tasks at once; with a rate, the cap on requests. auto: 4, or no cap with a rate
duration_s: null          # start nothing new after this many seconds
stages: []                # load that changes: [{duration_s: 60, rate: 2}, {duration_s: 60, rate: 2, to_rate: 20}]

stream: null              # false: don't stream the replies
images: 0                 # synthetic images in each conversation, all different
image_size: 512           # an image's side in pixels, or [width,height]
cancel_after_s: null      # users give up on a request after this many seconds
cancel_after_tokens: null # or after this many output tokens
cancel_share: null        # the share of requests whose users give up. null: all

adapter_mix: round_robin  # or uniform, zipf, base (no adapter), or weights such as {sql: 3, base: 1}
base_share: 0.0           # the share of conversations that use no adapter
zipf_exponent: 1.0        # for adapter_mix=zipf: a higher value favours the first adapters more
