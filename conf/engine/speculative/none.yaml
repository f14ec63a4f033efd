# No speculation. The other options' keys are accepted and unused, so that this can be a sweep's baseline.
method: none
