"""A workload's config at another load or length, for a search's probes and a paired comparison's blocks."""

import dataclasses
import json
import math
from typing import Any

from llmbench.config.rules import require_choice
from llmbench.config.workload import MixConfig, RecordingConfig, WorkloadConfig
from llmbench.core.errors import UserError
from llmbench.core.plan import Plan
from llmbench.workloads.arrivals import AUTO_CONCURRENCY
from llmbench.workloads.build import blaming, build_plan
from llmbench.workloads.shaping import lap_length_s
from llmbench.workloads.synthetic import DEFAULT_RATE

FACTORS = ("speedup", "multiply")
"""The axes whose load is a multiple of a trace's own."""

Changes = dict[str, Any]
Lap = tuple[float, int]
"""How long one replay of a window lasts at its recorded pace, in seconds, and its number of conversations."""


def lap(workload: WorkloadConfig, seed: int) -> Lap | None:
    """The length of one replay of the workload's rows, or None if they have no times."""
    plan = _as_recorded(workload, seed)
    if plan is not None and plan.mix:
        raise UserError(
            f"{plan.source.location} is a saved mix, whose tenants can't be scaled. "
            "Search with the workload=mix config that it came from"
        )
    return (lap_length_s(plan), len(plan.conversations)) if plan and plan.is_open_loop else None


def _as_recorded(workload: WorkloadConfig, seed: int) -> Plan | None:
    """A file's plan without the load that the user set. It is a closed loop if the rows have no times."""
    if not isinstance(workload, RecordingConfig) or not workload.keep_times or workload.stages:
        return None
    unpaced = _changed(
        workload, rate=None, speedup=1.0, laps=1, burstiness=None, num_prompts=None, concurrency=1
    )
    return build_plan(unpaced, seed)


def tenant_loads(workload: MixConfig, axis: str, seed: int = 0) -> dict[str, float]:
    """The configured load of each tenant that has one on this axis. A search's load is their sum."""
    loads = {name: _own_load(each, lap(each, seed)) for name, each in workload.workloads.items()}
    return {name: own[axis] for name, own in loads.items() if axis in own}


def at_load(
    workload: WorkloadConfig,
    axis: str,
    load: float,
    *,
    duration_s: float,
    tenant: str | None = None,
    seed: int = 0,
) -> tuple[WorkloadConfig, list[str]]:
    """The workload at this `rate`, `concurrency`, `speedup` or `multiply`, and the overrides that give it.

    It lasts at least `duration_s`, and never sends a prompt twice. In a mix, `load` is the named tenant's. With
    no name it is the sum of `tenant_loads` (or the factor itself, for FACTORS), and all tenants scale alike.
    """
    if isinstance(workload, MixConfig):
        return _mix_at_load(workload, axis, load, duration_s, tenant, seed)
    if tenant is not None:
        raise UserError(f"The tenant {tenant} can only be searched in workload=mix, not in {workload.name}")
    changes = _changes(workload, lap(workload, seed), axis, load, duration_s)
    return _changed(workload, **changes), _overrides("workload", changes)


def _mix_at_load(
    mix: MixConfig, axis: str, load: float, duration_s: float, tenant: str | None, seed: int
) -> tuple[MixConfig, list[str]]:
    require_choice("The tenant to search", tenant, mix.workloads)
    laps = {name: lap(each, seed) for name, each in mix.workloads.items()}
    loads = {name: _own_load(each, laps[name]) for name, each in mix.workloads.items()}
    total = 1.0 if axis in FACTORS else sum(own.get(axis, 0) for own in loads.values())
    if tenant is None and not 0 < total < math.inf:
        raise UserError(
            f"No tenant has a finite {axis} to scale. Give one a {axis}, or name the tenant to search"
        )
    changes = {}
    for name, workload in mix.workloads.items():
        own_axis, own_load = next(iter(loads[name].items()))
        if name == tenant:
            own_axis, own_load = axis, load
        elif tenant is None and axis == "multiply" and laps[name] and isinstance(workload, RecordingConfig):
            own_axis, own_load = axis, workload.multiply * load
        elif tenant is None:
            own_load *= load / total
        with blaming(name):
            changes[name] = _changes(workload, laps[name], own_axis, own_load, duration_s)
    return _changed_tenants(mix, changes)


def lasting(workload: WorkloadConfig, duration_s: float) -> WorkloadConfig:
    """Lengthens drawn arrivals to at least `duration_s`. Closed loops, stages and recorded times stay as they are."""
    if isinstance(workload, MixConfig):
        return _changed_tenants(
            workload, {name: _longer(each, duration_s) for name, each in workload.workloads.items()}
        )[0]
    return _changed(workload, **_longer(workload, duration_s))


def _longer(workload: WorkloadConfig, duration_s: float) -> Changes:
    rate = _own_load(workload, None).get("rate", math.inf)
    if workload.stages or rate == math.inf:
        return {}
    if (recorded := _as_recorded(workload, 0)) and recorded.is_open_loop:
        return {}
    asked_s = min((workload.num_prompts or math.inf) / rate, workload.duration_s or math.inf)
    lengthened = {"num_prompts": None, "duration_s": duration_s, "unique_prompts": True}
    return {} if duration_s <= asked_s < math.inf else lengthened


def _changed_tenants(mix: MixConfig, changes: dict[str, Changes]) -> tuple[MixConfig, list[str]]:
    """Applies each tenant's changes. The mix's load keys move into the tenants, or they would be refused as unused."""
    shared: Changes = dict.fromkeys(("rate", "concurrency", "num_prompts", "duration_s"))
    shared |= {"stages": [], "unique_prompts": False}
    tenants, overrides = dict(mix.tenants), _overrides("workload", shared)
    for name, workload in mix.workloads.items():
        own = {key: getattr(workload, key) for key in shared} | changes[name]
        tenants[name] = tenants[name] | {"workload": tenants[name]["workload"] | own}
        overrides += _overrides(f"++workload.tenants.{name}.workload", own)
    return dataclasses.replace(mix, tenants=tenants, **shared), overrides


def _own_load(workload: WorkloadConfig, recorded: Lap | None) -> dict[str, float]:
    """The workload's configured load on each axis that it has. The first entry is the key that the user set."""
    if workload.rate is not None:
        return {"rate": workload.rate}
    if recorded is not None and isinstance(workload, RecordingConfig):
        return {"speedup": workload.speedup, "rate": workload.speedup * recorded[1] / recorded[0]}
    if workload.concurrency is None:
        return {"rate": DEFAULT_RATE if workload.name == "poisson" else math.inf}
    return {"concurrency": AUTO_CONCURRENCY if workload.concurrency == "auto" else workload.concurrency}


def _changes(
    workload: WorkloadConfig, recorded: Lap | None, axis: str, load: float, duration_s: float
) -> Changes:
    if workload.stages:
        raise UserError("A search sets the load itself, so it can't go with workload.stages")
    if load == math.inf:
        raise UserError(
            "A search needs a steady load, and this sends everything at once: set a rate or a concurrency"
        )
    changes: Changes = {"rate": load}
    if axis == "concurrency":
        changes = {"concurrency": max(round(load), 1), "rate": None}
    elif axis in FACTORS:
        if recorded is None:
            raise UserError(f"A search by {axis} needs rows that have times. Search by rate instead")
        speedup = (
            load if axis == "speedup" else _own_load(workload, recorded)["rate"] * recorded[0] / recorded[1]
        )
        changes = {"speedup": round(speedup, 12), axis: load, "rate": None}
    changes |= {"num_prompts": None, "unique_prompts": True}
    if recorded is not None and axis != "concurrency":
        length_s = recorded[0] / changes["speedup"] if axis in FACTORS else recorded[1] / load
        return changes | {"laps": max(math.ceil(duration_s / length_s), 1)}
    if isinstance(workload, RecordingConfig):
        if workload.start_s == "busiest":
            raise UserError(
                "A search by concurrency ignores the rows' times, so it can't go with workload.start_s=busiest. "
                "Give the window's start in seconds, which llmbench plan shows"
            )
        changes |= {"keep_times": False, "speedup": 1.0, "multiply": 1.0, "laps": 1}
        # A probe may end early, so any first part must be a fair sample. Rows with times keep their order,
        # which decides what the prefix cache still holds.
        changes |= {"shuffle": True} if recorded is None and workload.keep_times else {}
    return changes | {"duration_s": duration_s}


def _changed(workload: WorkloadConfig, **changes: Any) -> WorkloadConfig:
    return dataclasses.replace(workload, **changes)


def _overrides(prefix: str, changes: Changes) -> list[str]:
    return [
        f"{prefix}.{key}={value if isinstance(value, str) else json.dumps(value)}"
        for key, value in changes.items()
    ]
