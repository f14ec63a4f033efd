"""An OpenAI-compatible inference server on torch. It has its own process and is reached only over HTTP."""
