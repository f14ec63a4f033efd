"""Builds a workload's plan from its config. This needs no engine or tokenizer, so a bad file is refused early."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, cycle, islice

from msgspec.structs import replace

from llmbench.config.workload import (
    MAX_REQUESTS,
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
from llmbench.workloads.arrivals import random_stream
from llmbench.workloads.batches import batch_size_of, load_batches
from llmbench.workloads.options import add_giving_up, add_images, add_real_text, chosen_endpoint, route
from llmbench.workloads.shaping import in_laps
from llmbench.workloads.spec_bench import load_spec_bench
from llmbench.workloads.synthetic import LengthPlan, load_agent, load_poisson
from llmbench.workloads.variation import fresh, salt_of

WARMUP_INPUT_TOKENS = 128
WARMUP_OUTPUT_TOKENS = 8
# A workload that sets none of these can be described without an object for each of its rows.
RESHAPING_KEYS = ("images", "cancel_after_s", "cancel_after_tokens", "text", "unique_prompts")
UNEQUAL_LENGTHS = (
    "Once a tenant has sent all its prompts, the other tenants are measured without its load. "
    "Set workload.duration_s to keep every tenant sending until the end."
)


def load_workload(workload: WorkloadConfig, seed: int) -> Plan | LengthPlan:
    if isinstance(workload, MixConfig):
        return _load_mix(workload, seed)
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
    with without_collection():
        return _as_plan(load_workload(workload, seed))


@contextmanager
def without_collection() -> Iterator[None]:
    """A plan is millions of new objects, none in a cycle, so collecting garbage would take most of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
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
        case PythonConfig():
            from llmbench.workloads.custom import load_custom

            return load_custom(workload, seed)
        case TraceConfig() | DatasetConfig():
            from llmbench.workloads.replay import load_file

            return load_file(workload, seed)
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


def _load_mix(workload: MixConfig, seed: int) -> Plan:
    """A tenant's seed is derived from its name, so its plan stays the same when another tenant is added or removed."""
    lanes: list[Lane] = []
    for name, own in workload.workloads.items():
        with blaming(name):
            plan = build_plan(own, salt_of(seed, name))
            if plan.mix:
                raise UserError(
                    f"{plan.source.location} is a saved mix, which can't be one tenant of another"
                )
        adapter = workload.tenant_configs[name].adapter
        conversations = tuple(
            replace(each, id=f"{name}:{each.id}", adapter=adapter or each.adapter, tenant=name)
            for each in plan.conversations
        )
        # A saved plan or a recording brings a seed of its own, and two tenants with one seed would send equal tokens.
        lanes.append(
            replace(plan.lanes[0], conversations=conversations, seed=salt_of(seed, name), tenant=name)
        )
        if sum(len(each.conversations) for each in lanes) > MAX_REQUESTS:
            raise UserError(f"The tenants together are past the limit of {MAX_REQUESTS:,} conversations")
    ends_by_count = (each.duration_s is None and not each.stages for each in workload.workloads.values())
    notes = (UNEQUAL_LENGTHS,) if len(lanes) > 1 and any(ends_by_count) else ()
    return Plan(tuple(lanes), Source(f"mix of {', '.join(workload.workloads)}", "mix", notes=notes), seed)


@contextmanager
def blaming(tenant: str | None) -> Iterator[None]:
    """Names the tenant in an error about its workload."""
    try:
        yield
    except UserError as error:
        if tenant is None:
            raise
        raise UserError(f"Tenant {tenant} (its keys are under workload.tenants.{tenant}): {error}") from None
