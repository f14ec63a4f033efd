# The keys that every workload has. Each file in workload/ adds its own keys, and may change these defaults.
num_prompts: null         # how many conversations to send. null: the workload's default, or what fills duration_s
endpoint: null            # chat, completions, responses, messages, embeddings or rerank. null: the workload's default
overflow: error           # or skip or truncate, for requests that exceed the context

rate: null                # conversations a second, as an open loop. inf: all at once. Rows with times are sped up to it
burstiness: null          # 1: Poisson arrivals; below 1: in bursts; inf: even. null: the rows' times, or Poisson
concurrency: null         # the cap on requests in flight; with no rate and no times, a closed loop's users
duration_s: null          # start nothing new after this many seconds. For rows with times, the window's length
stages: []                # load that changes: [{duration_s: 60, rate: 2}, {duration_s: 60, rate: 2, to_rate: 20}]
unique_prompts: false     # true: each repeat of a prompt starts differently, so that no cache serves it

stream: null              # false: don't stream the replies. null: as a row says, or else streamed
batch_size: null          # texts in each embeddings or rerank request. null: 1, or 8 documents to rank
images: 0                 # synthetic images in each conversation, all different
image_size: 512           # an image's side in pixels, or [width,height]
cancel_after_s: null      # users give up on a request after this many seconds
cancel_after_tokens: null # or after this many output tokens
cancel_share: null        # the share of requests whose users give up. null: all

adapter_mix: round_robin  # or uniform, zipf, base (no adapter), or weights such as {sql: 3, base: 1}
base_share: 0.0           # the share of conversations that use no adapter
zipf_exponent: 1.0        # for adapter_mix=zipf: a higher value favours the first adapters more
