"""Refuses a key that only has an effect with an option that no job of the command uses.

`engine.lora.count=8` does nothing without `engine/lora=random`. In a sweep it is enough that one job uses the
key, so that `engine/lora=none,random engine.lora.count=8` compares the base model with eight adapters.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import MISSING, Field, fields
from functools import reduce
from typing import Any

from llmbench.config.job import Job
from llmbench.config.run import RunConfig
from llmbench.core.errors import UserError

# For each option: the section, its keys that depend on the option (`*` is all of them), and a test of the section.
DEPENDENT_KEYS: dict[str, tuple[str, str, Callable[[Any], bool]]] = {
    "engine/lora=random": ("engine.lora", "count rank seed target_modules", lambda it: it.name == "random"),
    "engine/lora=adapters": ("engine.lora", "adapters", lambda it: it.name == "adapters"),
    "engine/speculative=METHOD": ("engine.speculative", "num_tokens", lambda it: it.method != "none"),
    "engine/speculative=draft, eagle or eagle3": ("engine.speculative", "model", lambda it: it.needs_model),
    "engine/speculative=ngram": (
        "engine.speculative",
        "ngram_min ngram_max",
        lambda it: it.method == "ngram",
    ),
    "engine.url=[A,B,...]": ("engine", "routing", lambda it: len(it.urls) > 1),
    "search=rate or another search": ("search", "*", lambda it: it.name != "none"),
    "verdict=paired": ("verdict", "budget_s", lambda it: it.is_paired),
    "sampling.random_bias_count=N": ("sampling", "random_bias_value", lambda it: it.random_bias_count > 0),
    "workload.images=N": ("workload", "image_size", lambda it: it.images > 0 or it.name == "mix"),
    "workload.adapter_mix=zipf": (
        "workload",
        "zipf_exponent",
        lambda it: it.adapter_mix == "zipf" or it.name == "mix",
    ),
}


def refuse_unused_keys(jobs: list[Job], given: Collection[str], *, is_saved: bool) -> None:
    """`given` holds the keys and groups that the command line sets or sweeps."""
    for key, option, is_changed in _unused(jobs[0].config):
        section = key.rpartition(".")[0]
        # A probe's command ends in search.name=none and a variant's in verdict.name=none, and both must still run.
        if f"{section}.name" in given or not all(is_unused(key, job.config) for job in jobs):
            continue
        # A saved run or a study may hold values for an option that the command line has just replaced.
        is_left_over = is_saved or option.partition("=")[0] in given
        if any(_is_within(each, key) for each in given) or (is_changed and not is_left_over):
            raise UserError(f"{key} has no effect without {option}. Add that, or remove {key}")


def is_unused(key: str, config: RunConfig) -> bool:
    return any(_is_within(key, each) for each, _, _ in _unused(config))


def _unused(config: RunConfig) -> Iterator[tuple[str, str, bool]]:
    """Yields each key that has no effect, the option that it needs, and whether it differs from its default."""
    for option, (path, names, is_chosen) in DEPENDENT_KEYS.items():
        section: Any = reduce(getattr, path.split("."), config)
        for field in () if is_chosen(section) else fields(section):
            if field.name in names.split() or (names == "*" and field.name != "name"):
                yield f"{path}.{field.name}", option, getattr(section, field.name) != _default(field)


def _is_within(key: str, parent: str) -> bool:
    return f"{key}.".startswith(f"{parent}.")


def _default(field: Field[Any]) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()
