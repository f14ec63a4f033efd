"""Builds a workload's plan from its config. This needs no engine or tokenizer, so a bad file is refused early."""

import gc
from itertools import count, cycle, islice

from msgspec.structs import replace

from llmbench.config.workload import (
    AgentConfig,
    DatasetConfig,
    MixConfig,
    PoissonConfig,
    PythonConfig,
    SpecBenchConfig,
    TraceConfig,
    WorkloadConfig,
)
from llmbench.core.errors import UserError
from llmbench.core.plan import Conversation, Lane, Plan, Source, Synthetic, Turn
from llmbench.workloads.agent import load_agent
from llmbench.workloads.batches import batch_size_of, load_batches
from llmbench.workloads.corpus import add_real_text
from llmbench.workloads.lengths import LengthPlan
from llmbench.workloads.mix import load_mix
from llmbench.workloads.options import add_giving_up, add_images, chosen_endpoint, route
from llmbench.workloads.poisson import load_poisson
from llmbench.workloads.seeds import random_stream
from llmbench.workloads.shaping import in_laps
from llmbench.workloads.spec_bench import load_spec_bench
from llmbench.workloads.variation import fresh

WARMUP_INPUT_TOKENS = 128
WARMUP_OUTPUT_TOKENS = 8
# A workload that sets none of these can be described without an object for each of its rows.
RESHAPING_KEYS = ("images", "cancel_after_s", "cancel_after_tokens", "text", "unique_prompts")


def load_workload(workload: WorkloadConfig, seed: int) -> Plan | LengthPlan:
    if isinstance(workload, MixConfig):
        return load_mix(workload, seed, build_plan)
    chosen_endpoint(workload, "chat")  # a misspelt name is refused before a large file is read
    rows: Plan | Lane | LengthPlan
    if (size := batch_size_of(workload)) is not None:
        rows = load_batches(workload, size, lambda each: _only_lane(_as_plan(_read_rows(each, seed))))
    else:
        rows = _read_rows(workload, seed)
    laps = getattr(workload, "laps", 1)
    is_plain = (
        laps == 1 and workload.stream is None and not any(getattr(workload, key, 0) for key in RESHAPING_KEYS)
    )
    if isinstance(rows, LengthPlan) and is_plain:
        rows.endpoint = chosen_endpoint(workload, rows.endpoint)
        return rows
    plan = _as_plan(rows).map_lanes(lambda lane: add_images(route(lane, workload), workload))
    if laps > 1:
        plan = in_laps(plan, laps)
    if workload.unique_prompts:
        plan = fresh(plan, seed, keep_system=True)
    if text := getattr(workload, "text", None):
        plan = plan.map_lanes(lambda lane: add_real_text(lane, text))
    return plan.map_lanes(lambda lane: add_giving_up(lane, workload, seed))


def _only_lane(plan: Plan) -> Lane:
    if plan.mix:
        raise UserError(f"{plan.source.location} is a saved mix, whose requests can't be made into batches")
    return plan.lanes[0]


def build_plan(workload: WorkloadConfig, seed: int) -> Plan:
    collecting = gc.isenabled()
    gc.disable()  # millions of new objects, none in a cycle: collecting would take most of the time
    try:
        return _as_plan(load_workload(workload, seed))
    finally:
        if collecting:
            gc.enable()


def _as_plan(rows: Plan | Lane | LengthPlan) -> Plan:
    rows = rows.to_lane() if isinstance(rows, LengthPlan) else rows
    return Plan.of(rows) if isinstance(rows, Lane) else rows


def _read_rows(workload: WorkloadConfig, seed: int) -> Plan | Lane | LengthPlan:
    match workload:
        case SpecBenchConfig():
            return load_spec_bench(workload, seed)
        case PoissonConfig():
            return load_poisson(workload, seed)
        case AgentConfig():
            return load_agent(workload, seed)
        case TraceConfig():
            from llmbench.workloads.trace import load_trace

            return load_trace(workload, seed)
        case PythonConfig():
            from llmbench.workloads.custom import load_custom

            return load_custom(workload, seed)
        case DatasetConfig():
            from llmbench.workloads.dataset import load_dataset

            return load_dataset(workload, seed)
    raise UserError(f"workload.name cannot be {workload.name!r}: choose a workload with workload=NAME")


def warmup_plan(plan: Plan, requests: int) -> Plan:
    """A closed loop of short requests that resemble each tenant's, and share no prefix with the plan's prompts."""
    random = random_stream(plan.seed, "warmup")
    streams = count(-1, -1)  # measured streams are never negative

    def like(prompt: object) -> str | Synthetic:
        if isinstance(prompt, Synthetic):
            return Synthetic(min(prompt.length, WARMUP_INPUT_TOKENS), next(streams))
        return f"{random.integers(10**8)} is a ticket number. Describe a busy post office in a few lines."

    conversations: list[Conversation] = []
    for part in plan.lanes:
        adapters = cycle(dict.fromkeys(each.adapter for each in part.conversations))
        for model in islice(cycle(part.conversations), requests):
            first = model.turns[0]
            inputs = first.inputs and like(first.inputs)
            turn = Turn(
                first.prompt and like(first.prompt),
                min(first.max_tokens, WARMUP_OUTPUT_TOKENS),
                first.exact_output,
                endpoint=first.endpoint,
                stream=first.stream,
                inputs=(inputs,) if isinstance(inputs, str) else inputs,
                images=first.images and replace(first.images, stream=next(streams)),
            )
            name = f"warmup-{len(conversations)}"
            conversations.append(Conversation(name, (turn,), adapter=next(adapters), tenant=model.tenant))
    users = 1 if plan.mix else plan.lanes[0].concurrency or 1
    return Plan.of(Lane(tuple(conversations), Source("warm-up", "synthetic"), plan.seed, users))
