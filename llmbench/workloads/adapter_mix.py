"""Gives each conversation an adapter, or the base model."""

from collections.abc import Sequence
from itertools import cycle

import numpy as np
from msgspec.structs import replace

from llmbench.config.rules import require_choice
from llmbench.config.workload import BASE_MODEL, WorkloadConfig
from llmbench.core.errors import UserError
from llmbench.core.plan import Lane
from llmbench.workloads.native import FORMAT
from llmbench.workloads.seeds import random_stream


def assign_adapters(lane: Lane, workload: WorkloadConfig, adapters: Sequence[str], seed: int) -> Lane:
    """A row's own adapter wins, except that `adapter_mix=base` sends everything to the base model."""
    mix, models = workload.adapter_mix, {each.model for each in lane.conversations}
    # A logged model that is not one of the engine's adapters was the base model. If the log names no adapter at
    # all, a mix that the user chose applies, which answers "what if this traffic went to adapters?".
    is_chosen = mix != WorkloadConfig.adapter_mix and models.isdisjoint(adapters)
    logged = {name: name if name in adapters else BASE_MODEL for name in models if name and not is_chosen}
    own = [each.adapter or logged.get(each.model or "") for each in lane.conversations]
    if adapters and set(own) == {BASE_MODEL} and logged:
        lane = lane.noting(
            "The rows name none of the engine's adapters, so all go to the base model. "
            "To spread them over the adapters, set workload.adapter_mix=uniform."
        )
    if mix == BASE_MODEL:
        names = [BASE_MODEL] * len(own)
    else:
        if unknown := sorted({name for name in own if name} - {*adapters, BASE_MODEL}):
            raise UserError(
                f"Rows of {lane.source.name} ask for adapters that the engine lacks: {', '.join(unknown[:10])}. "
                f"It has {', '.join(adapters) or 'none'}. Add them to engine.lora.adapters, "
                "or set workload.adapter_mix=base"
            )
        if not adapters and mix == "round_robin" and not any(each.adapter for each in lane.conversations):
            return lane
        # In a saved plan that has adapters, a conversation without one went to the base model.
        settled = lane.source.format == FORMAT and any(own)
        drawn = iter([BASE_MODEL] * len(own) if settled else _draw(own.count(None), workload, adapters, seed))
        names = [name or next(drawn) for name in own]
    conversations = (
        replace(each, adapter=None if name == BASE_MODEL else name)
        for each, name in zip(lane.conversations, names, strict=True)
    )
    return replace(lane, conversations=tuple(conversations))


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
