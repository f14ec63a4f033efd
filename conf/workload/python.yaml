# Conversations from a function of yours. It returns texts, lists of messages, a data set's rows or
# llmbench.Conversation objects. The other keys of workload=dataset apply too.
defaults:
  - /workload_schema@_here_: python
  - /workload_keys@_here_
  - _self_

_target_: null            # the function, such as my_package.traffic.make
args: {}                  # its keyword arguments: +workload.args.NAME=VALUE
output_len: null          # at most this many tokens, for rows with no length of their own. null: 128
concurrency: auto         # 4 in a closed loop, and no cap with a rate or times
