# The base model alone. The other options' keys are accepted and unused, so that this can be a sweep's baseline.
name: none
