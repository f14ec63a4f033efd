"""Gives each conversation an adapter, or the base model."""

from collections.abc import Sequence
from itertools import cycle

import numpy as np
from msgspec.structs import replace

from llmbench.config.rules import require_choice
from llmbench.config.workload import BASE_MODEL, WorkloadConfig
from llmbench.errors import UserError
from llmbench.plan import Plan
from llmbench.workloads.native import FORMAT
from llmbench.workloads.seeds import random_stream


def assign_adapters(plan: Plan, workload: WorkloadConfig, adapters: Sequence[str], seed: int) -> Plan:
    """A row's own adapter wins, except that `adapter_mix=base` sends everything to the base model."""
    # A logged model that is no adapter of this engine was the base model.
    own = [
        each.adapter or (each.model and (each.model if each.model in adapters else BASE_MODEL))
        for each in plan.conversations
    ]
    mix = workload.adapter_mix
    if mix == BASE_MODEL:
        names = [BASE_MODEL] * len(own)
    else:
        if unknown := sorted({name for name in own if name} - {*adapters, BASE_MODEL}):
            raise UserError(
                f"Rows of {plan.source.name} ask for adapters that the engine lacks: {', '.join(unknown[:10])}. "
                f"It has {', '.join(adapters) or 'none'}. Add them to engine.lora.adapters, "
                "or set workload.adapter_mix=base"
            )
        if not adapters and mix == "round_robin" and not any(each.adapter for each in plan.conversations):
            return plan
        # In a saved plan that has adapters, a conversation without one went to the base model.
        settled = plan.source.format == FORMAT and any(own)
        drawn = iter([BASE_MODEL] * len(own) if settled else _draw(own.count(None), workload, adapters, seed))
        names = [name or next(drawn) for name in own]
    conversations = (
        replace(each, adapter=None if name == BASE_MODEL else name)
        for each, name in zip(plan.conversations, names, strict=True)
    )
    return replace(plan, conversations=tuple(conversations))


def _draw(count: int, workload: WorkloadConfig, adapters: Sequence[str], seed: int) -> list[str]:
    mix, share = workload.adapter_mix, workload.base_share
    if isinstance(mix, dict):
        names, weights = [str(name) for name in mix], np.array(list(mix.values()), float)
        for name in names:
            require_choice("workload.adapter_mix", name, [*adapters, BASE_MODEL])
    elif not adapters:  # the baseline of a sweep over engine/lora
        return [BASE_MODEL] * count
    elif mix == "round_robin":
        turn = cycle(adapters)
        base_so_far = np.floor(np.arange(count + 1) * share + 0.5)
        return [BASE_MODEL if is_base else next(turn) for is_base in np.diff(base_so_far).tolist()]
    else:
        exponent = workload.zipf_exponent if mix == "zipf" else 0
        names, weights = list(adapters), np.arange(1.0, len(adapters) + 1) ** -exponent
    shares = [*(weights / weights.sum() * (1 - share)), share]
    names.append(BASE_MODEL)
    return [names[index] for index in random_stream(seed, "adapters").choice(len(names), count, p=shares)]
