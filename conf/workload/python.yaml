# Conversations from a function of yours. It returns texts, lists of messages, a data set's rows or
# llmbench.Conversation objects. The other keys of workload=dataset apply too.
defaults:
  - /workload_schema@_here_: python
  - _self_

_target_: null            # the function, such as my_package.traffic.make
args: {}                  # its keyword arguments: +workload.args.NAME=VALUE
num_prompts: null         # send only this many conversations. null: all, or enough to fill duration_s
output_len: null          # at most this many tokens, for rows with no length of their own. null: 128

rate: null                # conversations a second, as an open loop
concurrency: auto         # the cap on requests in flight. auto: 4, or no cap with a rate or times
duration_s: null          # start nothing new after this many seconds
