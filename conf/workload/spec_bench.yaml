# Spec-Bench (Xia et al., 2024): 480 questions in six groups, downloaded once.
# By default it sends 12 of them to the chat endpoint. num_prompts=0 sends all.
defaults:
  - /workload_schema@_here_: spec_bench
  - /workload_keys@_here_
  - _self_

path: null                # another file in the same format
require_official: false   # true: stop if the official file can't be had, instead of using the shipped sample
category: null            # one label, several as [qa,rag], or mt_bench for its eight
max_turns: null           # 1: first turns only
think_s: 0.0              # the pause before a second turn
output_len: 64            # at most this many tokens an answer
concurrency: auto         # 4 in a closed loop, and no cap with a rate or times
