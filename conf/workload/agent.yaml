# Synthetic agents: a shared system prompt, a context that grows with each call, and pauses for tools.
# By default it sends 8 tasks to the chat endpoint. num_prompts, rate and concurrency count tasks.
defaults:
  - /workload_schema@_here_: agent
  - /workload_keys@_here_
  - _self_

system_len: 512           # tokens of the system prompt that all tasks share
input_len: 64             # tokens of a task's request: a count, or a uniform range such as [64,512]
steps: 4                  # calls of the model in a task; a count or a range
branches: 1               # above 1, the calls between the first and the last run in this many parallel branches
tool_result_len: 96       # tokens that each later call adds; a count or a range
tool_delay_s: 0.2         # the pause before each later call; seconds or a range
output_len: 16            # tokens that each call generates; a count or a range
text: null                # null: random tokens. spec_bench or a file: passages of real text
concurrency: auto         # 4 in a closed loop, and no cap with a rate or times
