"""Works out, from a search's config, how the number that it varies relates to the requests that are sent."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from llmbench.capacity.searched_load import SearchedLoad, Trace
from llmbench.config.run import RunConfig
from llmbench.config.workload import MixConfig, RecordingConfig, WorkloadConfig
from llmbench.core.plan import Plan, Synthetic, Turn
from llmbench.measure.table import Floats
from llmbench.workloads import scaling
from llmbench.workloads.arrivals import draw_times
from llmbench.workloads.variation import salt_of

PlanOf = Callable[[RunConfig], Plan]


def searched_load(config: RunConfig, plan_of: PlanOf) -> SearchedLoad:
    axis, named, workload, seed = config.search.name, config.search.tenant, config.workload, config.seed
    tenants, traces, mix_rate = [], [], None
    if isinstance(mix := workload, MixConfig):
        loads = scaling.tenant_loads(mix, "rate" if axis in scaling.FACTORS else axis, seed)
        tenants, mix_rate = ([named], None) if named else (list(loads), sum(loads.values()))
        workload = mix.workloads.get(tenants[0], mix) if len(tenants) == 1 else mix
        traces = [
            name for name, each in mix.workloads.items() if [name] != tenants and scaling.lap(each, seed)
        ]
    if axis == "concurrency":
        return SearchedLoad(None, tenants, skip_s=config.measure.skip_s or 0, other_traces=traces)

    def draw_arrivals(count: int, rate: float, seed: int) -> Floats:
        return draw_times(count, rate, workload.burstiness, salt_of(seed, tenants[0]) if tenants else seed)

    trace = _trace(config, workload, plan_of)
    is_random = trace is None and len(tenants) < 2 and workload.burstiness != math.inf
    return SearchedLoad(
        rate_per_load=1.0 if axis == "rate" else mix_rate or (trace.rate if trace else 1.0),
        tenants=tenants,
        trace=trace,
        skip_s=config.measure.skip_s or 0,
        draw_arrivals=draw_arrivals if is_random else None,
        other_traces=traces,
        keeps_pace=axis == "multiply",
    )


def _trace(config: RunConfig, workload: WorkloadConfig, plan_of: PlanOf) -> Trace | None:
    if (lap := scaling.lap(workload, config.seed)) is None:
        return None
    axis = "multiply" if config.search.name == "multiply" else "speedup"
    once, _ = scaling.at_load(workload, axis, 1, duration_s=1e-9, seed=config.seed)
    assert isinstance(once, RecordingConfig)
    conversations = [each.turns for each in plan_of(replace(config, workload=once)).conversations]
    inputs = np.array([1 + sum(map(_input_size, turns)) for turns in conversations], float)
    outputs = np.array([1 + sum(turn.max_tokens for turn in turns) for turns in conversations], float)
    at_s = np.array([turns[0].at_s for turns in conversations], float)
    return Trace(lap[0] / once.speedup, at_s, (np.ones(len(at_s)), inputs, outputs))


def _input_size(turn: Turn) -> int:
    return turn.prompt.length if isinstance(turn.prompt, Synthetic) else len(str(turn.prompt))
