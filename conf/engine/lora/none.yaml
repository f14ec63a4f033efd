# The base model, with no adapters. It can be a sweep's baseline: -m engine/lora=none,random engine.lora.count=8
name: none
