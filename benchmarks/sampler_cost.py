"""What a logit bias and the penalties cost in the embedded engine's sampler.

python benchmarks/sampler_cost.py
"""

import argparse
import sys
import time
import timeit
from collections.abc import Callable
from statistics import median
from unittest.mock import patch

import numpy as np
import torch

from llmbench.embedded import sampler
from llmbench.embedded.options import Options
from llmbench.embedded.sequence import SamplingParams, Sequence
from llmbench.embedded.startup import load_engine

LOGITS, LARGE_BIAS, SMALL_BIAS = 150_000, 40_000, 4
BATCH, PROMPT_TOKENS, STEPS = 8, 128, 128


def random_bias(size: int, vocab_size: int) -> tuple[np.ndarray, np.ndarray]:
    return np.random.default_rng(0).choice(vocab_size, size, replace=False), np.full(size, -100, np.float32)


def seconds_per_call(function: Callable[[], object]) -> float:
    timer = timeit.Timer(function)
    calls, _ = timer.autorange()
    return median(timer.repeat(5, calls)) / calls


def bias_speedup(size: int) -> float:
    ids, values = random_bias(size, LOGITS)
    entries = dict(zip(ids.tolist(), values.tolist(), strict=True))
    add_bias = sampler.prepare_bias(ids, values, LOGITS, torch.device("cpu"))
    looped, vectorised = torch.zeros(LOGITS), torch.zeros(LOGITS)

    def loop() -> None:
        for token, value in entries.items():
            looped[token] += value

    loop()
    if not torch.equal(looped, add_bias(vectorised)):
        sys.exit("The loop and the engine disagree.")
    loop_s, engine_s = seconds_per_call(loop), seconds_per_call(lambda: add_bias(vectorised))
    print(
        f"Bias on {size:,} of {LOGITS:,} logits: loop {loop_s * 1e3:.3f} ms, engine {engine_s * 1e3:.4f} ms"
    )
    return loop_s / engine_s


def share_of_step(model: str) -> float:
    """Timed inside real decode steps, where the model has just pushed the sampler's data out of the CPU's cache."""
    engine = load_engine(Options(model, device="cpu"))
    params = SamplingParams(
        max_tokens=STEPS + BATCH + 1,
        ignore_eos=True,
        frequency_penalty=0.5,
        presence_penalty=0.5,
        repetition_penalty=1.1,
        logit_bias=random_bias(LARGE_BIAS, engine.vocab_size),
    )
    prompts = np.random.default_rng(0).integers(engine.vocab_size, size=(BATCH, PROMPT_TOKENS)).tolist()
    sequences = [Sequence(prompt, params) for prompt in prompts]
    for seq in sequences:
        engine.add(seq)
    while not sequences[-1].decoding:
        engine.step()

    def timed(function: Callable[..., object], durations: list[float]) -> Callable[..., None]:
        def call(*args: object) -> None:
            started = time.perf_counter()
            function(*args)
            durations.append(time.perf_counter() - started)

        return call

    adjusting_s: list[float] = []
    step_s: list[float] = []
    with patch.object(sampler, "adjust_logits", timed(sampler.adjust_logits, adjusting_s)):
        for _ in range(STEPS):
            timed(engine.step, step_s)()
    print(
        f"Decode step at batch {len(engine.scheduler.running)}: {median(step_s) * 1e3:.1f} ms, "
        f"of which three penalties and a {LARGE_BIAS:,}-token bias {median(adjusting_s) * 1e3:.2f} ms"
    )
    return median(adjusting_s) / median(step_s)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    large, small, share = bias_speedup(LARGE_BIAS), bias_speedup(SMALL_BIAS), share_of_step(model)
    results = (
        (f"{LARGE_BIAS:,} entries: {large:,.0f}× the loop's speed (target: at least 1,000×)", large >= 1000),
        (f"{SMALL_BIAS} entries: {small:.1f}× the loop's speed (target: at least 1×)", small >= 1),
        (f"Penalties and bias: {share:.1%} of a decode step (target: at most 5%)", share <= 0.05),
    )
    for line, met in results:
        print(f"{'met' if met else 'MISSED':6} {line}")
    sys.exit(0 if all(met for _, met in results) else 1)


if __name__ == "__main__":
    main()
