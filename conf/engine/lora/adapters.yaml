# Your own adapters: +engine.lora.adapters.sql=PATH. workload.adapter_mix shares the requests among them.
name: adapters
adapters: {}  # name: a PEFT folder or Hugging Face name; for llama.cpp, a .gguf file
