# Finds the fewest engine.replicas that keep the slo limits over the whole workload. It needs engine=predicted.
name: replicas
min: 1  # the fewest replicas to try
max: 1024  # the most replicas to try
