"""From a workload's config to its plan. No engine or tokenizer is involved, so a bad file is refused early."""

import gc
from itertools import cycle, islice

from llmbench.config.rules import require_choice
from llmbench.config.workload import (
    DatasetConfig,
    PoissonConfig,
    SpecBenchConfig,
    TraceConfig,
    WorkloadConfig,
)
from llmbench.plan import Conversation, Plan, Source, Synthetic, Turn
from llmbench.workloads.lengths import LengthPlan
from llmbench.workloads.poisson import load_poisson
from llmbench.workloads.seeds import random_stream
from llmbench.workloads.spec_bench import load_spec_bench

WARMUP_INPUT_TOKENS = 128
WARMUP_OUTPUT_TOKENS = 8


def load_workload(workload: WorkloadConfig, seed: int) -> Plan | LengthPlan:
    require_choice("workload.endpoint", workload.endpoint, ["chat", "completions"])
    match workload:
        case SpecBenchConfig():
            return load_spec_bench(workload, seed)
        case PoissonConfig():
            return load_poisson(workload, seed)
        case TraceConfig():
            from llmbench.workloads.trace import load_trace

            return load_trace(workload, seed)
        case DatasetConfig():
            from llmbench.workloads.dataset import load_dataset

            return load_dataset(workload, seed)
    raise TypeError(f"No reader for {type(workload).__name__}")


def build_plan(workload: WorkloadConfig, seed: int) -> Plan:
    collecting = gc.isenabled()
    gc.disable()  # millions of new objects, none in a cycle: collecting would take most of the time
    try:
        loaded = load_workload(workload, seed)
        return loaded.to_plan() if isinstance(loaded, LengthPlan) else loaded
    finally:
        if collecting:
            gc.enable()


def warmup_plan(plan: Plan, count: int) -> Plan:
    """A closed loop of short requests like the plan's, whose prompts start as none of the plan's do."""
    adapters = cycle(dict.fromkeys(each.adapter for each in plan.conversations))
    random = random_stream(plan.seed, "warmup")
    conversations = []
    for index, model in enumerate(islice(cycle(plan.conversations), count)):
        turn = model.turns[0]
        text = f"{random.integers(10**8)} is a ticket number. Describe a busy post office in a few lines."
        prompt: str | Synthetic = text
        if isinstance(turn.prompt, Synthetic):  # measured streams count up from 0
            prompt = Synthetic(min(turn.prompt.length, WARMUP_INPUT_TOKENS), stream=-1 - index)
        turns = (Turn(prompt, min(turn.max_tokens, WARMUP_OUTPUT_TOKENS), turn.exact_output),)
        conversations.append(Conversation(f"warmup-{index}", turns, adapter=next(adapters)))
    return Plan(
        tuple(conversations), Source("warm-up", "synthetic"), plan.endpoint, plan.seed, plan.concurrency or 1
    )
