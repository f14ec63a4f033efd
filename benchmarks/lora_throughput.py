"""The embedded engine's throughput with four rank-16 adapters in one batch, beside the base model's.

python benchmarks/lora_throughput.py
"""

import argparse
import sys
import tempfile
import time
from itertools import cycle
from statistics import median

import numpy as np
import peft
import torch
from transformers import AutoModelForCausalLM

from llmbench.embedded.engine import Engine
from llmbench.embedded.options import Options
from llmbench.embedded.sequence import SamplingParams, Sequence
from llmbench.embedded.startup import load_engine, warm_up

ADAPTERS, RANK, TARGET = ("first", "second", "third", "fourth"), 16, 0.75
PROMPT_TOKENS, OUTPUT_TOKENS = 16, 64  # mostly decoding, where adapters cost the most


def write_adapters(model: str, folder: str) -> dict[str, str]:
    torch.manual_seed(0)
    config = peft.LoraConfig(r=RANK, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model), config, ADAPTERS[0])
    for name in ADAPTERS[1:]:
        adapted.add_adapter(name, config)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return {name: f"{folder}/{name}" for name in ADAPTERS}


def throughput(engine: Engine, batch: int, adapters: tuple[str | None, ...]) -> float:
    prompts = np.random.default_rng(0).integers(engine.vocab_size, size=(batch, PROMPT_TOKENS)).tolist()
    params = SamplingParams(OUTPUT_TOKENS, ignore_eos=True)
    sequences = [Sequence(prompt, params, adapter) for prompt, adapter in zip(prompts, cycle(adapters))]
    started = time.perf_counter()
    engine.generate(sequences)
    return sum(len(seq.output) for seq in sequences) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    base = load_engine(Options(args.model))  # an engine of its own, so that it pays nothing for adapters
    with tempfile.TemporaryDirectory() as folder:
        adapted = load_engine(Options(args.model, adapters=write_adapters(args.model, folder)))
    warm_up(base)
    warm_up(adapted)
    ratios = []
    for _ in range(args.rounds):
        without, mixed = throughput(base, args.batch, (None,)), throughput(adapted, args.batch, ADAPTERS)
        print(f"Batch of {args.batch}: base {without:.1f} tok/s, {len(ADAPTERS)} adapters {mixed:.1f} tok/s")
        ratios.append(mixed / without)
    ratio = median(ratios)
    verdict = "met" if ratio >= TARGET else "MISSED"
    print(f"{verdict:6} Adapters keep {ratio:.0%} of the base throughput (target: at least {TARGET:.0%})")
    sys.exit(0 if ratio >= TARGET else 1)


if __name__ == "__main__":
    main()
