"""Refuses a key that only has an effect with an option that no job of the command uses.

`engine.lora.count=8` does nothing without `engine/lora=random`. In a sweep it is enough that one job uses the
key, so that `engine/lora=none,random engine.lora.count=8` compares the base model with eight adapters.
"""

from collections.abc import Collection, Iterator
from dataclasses import MISSING, Field, fields
from typing import Any

from llmbench.config.job import Job
from llmbench.config.rules import Needs, Section, constraints_of
from llmbench.config.run import RunConfig
from llmbench.core.errors import UserError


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


def _unused(section: Section) -> Iterator[tuple[str, str, bool]]:
    """Yields each key that has no effect, the option that it needs, and whether it differs from its default."""
    constraints = constraints_of(type(section))  # type: ignore[arg-type]
    for field in fields(section):  # type: ignore[arg-type]
        if isinstance(value := getattr(section, field.name), Section):
            yield from _unused(value)
        for mark in constraints.get(field.name, ()):
            if isinstance(mark, Needs) and not mark.is_chosen(section):
                yield f"{section.section}.{field.name}", mark.option, value != _default(field)


def _is_within(key: str, parent: str) -> bool:
    return f"{key}.".startswith(f"{parent}.")


def _default(field: Field[Any]) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()
