# Your own text: prompts, chats, agents' transcripts, an OpenAI batch file or a gateway's log.
defaults:
  - /workload_schema@_here_: dataset
  - /workload_keys@_here_
  - _self_

path: null                # a CSV, JSON, JSON Lines or Parquet file
columns: {}               # for unusual names and nested fields: {messages: request.messages, category: team}
rows: null                # the path to the rows in a JSON file that has several lists, such as trace.observations
time_unit: null           # s, ms, us or ns. Needed if the file doesn't show the unit
day_first: null           # true if 01/02/2024 is in February. Needed if the file doesn't show the order

category: null            # send only the rows with this label, or with one of several as [a,b]
start_s: 0.0              # where the window of duration_s starts: seconds from the first row, or busiest
multiply: 1.0             # 3 sends three times the sessions over the same time, with the same bursts
speedup: 1.0              # 4 replays an hour in 15 minutes, which also shortens the bursts
laps: 1                   # replays the window this many times, with fresh prompts each time
keep_times: true          # false: ignore the times, so that concurrency alone gives a closed loop
shuffle: false            # true: send rows without times in a seeded random order
max_turns: null           # send only this many turns of each conversation
think_s: 0.0              # the pause before a later turn, if the file gives none

output_len: null          # the limit for rows that set none. null: 128. answers: the recorded answers' lengths
split_turns: null         # true: send a row's messages turn by turn. false: as one request. null: by their roles
answers: live             # later turns carry the server's live answers, or the file's recorded ones
tool_delay_s: null        # the pause before a tool's result is sent. null: as recorded
concurrency: auto         # 4 in a closed loop, and no cap with a rate or times
