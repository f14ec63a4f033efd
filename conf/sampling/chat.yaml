# Sampling as a chat product would set it.
temperature: 0.7
top_p: 0.9
