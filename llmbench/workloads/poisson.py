"""Synthetic prompts of stated lengths."""

import dataclasses

import numpy as np

from llmbench.config.workload import PoissonConfig, length_bounds
from llmbench.core.plan import Source
from llmbench.workloads.arrivals import Integers, schedule_untimed
from llmbench.workloads.lengths import LengthPlan
from llmbench.workloads.prefixes import Blocks
from llmbench.workloads.seeds import random_stream

DEFAULT_PROMPTS = 24
DEFAULT_RATE = 1.0


def load_poisson(workload: PoissonConfig, seed: int) -> LengthPlan:
    if workload.rate is None and workload.concurrency is None and not workload.stages:
        workload = dataclasses.replace(workload, rate=DEFAULT_RATE)
    inputs, outputs = length_bounds(workload.input_len), length_bounds(workload.output_len)
    schedule = schedule_untimed(
        workload, seed, available=None, default_count=DEFAULT_PROMPTS, mean_output=sum(outputs) / 2
    )
    count = len(schedule.rows)
    if workload.num_prompts is None and workload.duration_s is None and not workload.stages:
        schedule.notes.append(f"{count} requests. For more, set workload.num_prompts or workload.duration_s.")

    def draw(name: str, low: int, high: int) -> Integers:
        return random_stream(seed, name).integers(low, high, count, endpoint=True)

    blocks = None
    if workload.prefix_len:
        blocks = Blocks(draw("prefixes", 0, workload.num_prefixes - 1), np.arange(count + 1))
    return LengthPlan(
        draw("input_len", *inputs),
        draw("output_len", *outputs),
        schedule,
        Source("poisson", "synthetic"),
        "completions",
        seed,
        blocks,
        workload.prefix_len,
    )
