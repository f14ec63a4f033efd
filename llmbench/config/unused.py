"""Refuses a key that only has an effect with an option that no job of the command uses.

`engine.lora.count=8` does nothing without `engine/lora=random`. In a sweep it is enough that one job uses the
key, so that `engine/lora=none,random engine.lora.count=8` compares the base model with eight adapters.
"""

from collections.abc import Callable, Collection
from dataclasses import MISSING, dataclass, fields
from functools import reduce
from typing import Any

from llmbench.config.job import Job
from llmbench.config.run import RunConfig
from llmbench.errors import UserError


@dataclass(frozen=True)
class Dependency:
    section: str
    names: str
    """The keys of the section that depend on the option, separated by spaces. A `*` stands for all but `name`."""
    option: str
    """The override that gives them an effect."""
    is_met: Callable[[Any], bool]
    """Takes the section's config."""

    def section_of(self, config: RunConfig) -> Any:
        return reduce(getattr, self.section.split("."), config)

    def keys(self, config: RunConfig) -> list[str]:
        every = [each.name for each in fields(self.section_of(config)) if each.name != "name"]
        return [f"{self.section}.{name}" for name in (every if self.names == "*" else self.names.split())]


DEPENDENCIES = [
    Dependency(
        "engine.lora", "count rank seed target_modules", "engine/lora=random", lambda it: it.name == "random"
    ),
    Dependency("engine.lora", "adapters", "engine/lora=adapters", lambda it: it.name == "adapters"),
    Dependency(
        "engine.speculative", "num_tokens", "engine/speculative=METHOD", lambda it: it.method != "none"
    ),
    Dependency(
        "engine.speculative", "model", "engine/speculative=draft, eagle or eagle3", lambda it: it.needs_model
    ),
    Dependency(
        "engine.speculative",
        "ngram_min ngram_max",
        "engine/speculative=ngram",
        lambda it: it.method == "ngram",
    ),
    Dependency("engine", "routing", "engine.url=[A,B,...]", lambda it: len(it.urls) > 1),
    Dependency("search", "*", "search=rate or search=concurrency", lambda it: it.name != "none"),
    Dependency("verdict", "budget_s", "verdict=paired", lambda it: it.is_paired),
    Dependency(
        "sampling", "random_bias_value", "sampling.random_bias_count=N", lambda it: it.random_bias_count > 0
    ),
    Dependency("workload", "image_size", "workload.images=N", lambda it: it.images > 0 or it.name == "mix"),
    Dependency(
        "workload",
        "zipf_exponent",
        "workload.adapter_mix=zipf",
        lambda it: it.adapter_mix == "zipf" or it.name == "mix",
    ),
]


def refuse_unused_keys(jobs: list[Job], given: Collection[str], *, is_saved: bool) -> None:
    """`given` holds the keys and groups that the command line sets or sweeps."""
    config = jobs[0].config
    for dependency in DEPENDENCIES:
        # A probe's command and a variant's end in search.name=none or verdict.name=none, and must still run.
        was_switched_off = (
            dependency.section in ("search", "verdict") and f"{dependency.section}.name" in given
        )
        if was_switched_off or any(dependency.is_met(dependency.section_of(job.config)) for job in jobs):
            continue
        # A saved run or a study may hold values for an option that the command line has just replaced.
        selector = dependency.option.partition("=")[0]
        checks_files = (
            not is_saved and selector not in given and dependency.section.replace(".", "/") not in given
        )
        for key in dependency.keys(config):
            is_given = any(_is_within(each, key) for each in given)
            if is_given or (checks_files and _differs_from_default(dependency.section_of(config), key)):
                raise UserError(f"{key} has no effect without {dependency.option}. Add that, or remove {key}")


def without_unused_overrides(job: Job) -> list[str]:
    """The command of a sweep's baseline leaves out the keys that only the other jobs use, so that it runs alone."""
    unused = [
        key
        for dependency in DEPENDENCIES
        if not dependency.is_met(dependency.section_of(job.config))
        for key in dependency.keys(job.config)
    ]
    keys = (each.lstrip("+").partition("=")[0] for each in job.command)
    return [
        text
        for text, key in zip(job.command, keys, strict=True)
        if not any(_is_within(key, each) for each in unused)
    ]


def _is_within(key: str, parent: str) -> bool:
    return f"{key}.".startswith(f"{parent}.")


def _differs_from_default(section: Any, key: str) -> bool:
    field = next(each for each in fields(section) if each.name == key.rpartition(".")[2])
    default = field.default if field.default_factory is MISSING else field.default_factory()
    return bool(getattr(section, field.name) != default)
