"""Expands the overrides of a sweep into those of its jobs."""

import itertools
import math

from hydra.core.override_parser.types import Override

from llmbench.core.errors import UserError

MAX_JOBS = 10_000


def latest_by_key(overrides: list[Override]) -> list[Override]:
    """As in Hydra, a key on the command line replaces an experiment's axis and takes its place in the order."""
    return list({each.get_key_element(): each for each in overrides}.values())


def grid(overrides: list[Override]) -> list[list[str]]:
    """Every combination of values. The first key varies slowest."""
    values = [choices_of(each) for each in overrides]
    if not 0 < math.prod(map(len, values)) <= MAX_JOBS:
        raise UserError(f"A sweep must have 1 to {MAX_JOBS:,} jobs")
    return [list(each) for each in itertools.product(*values)]


def choices_of(override: Override) -> list[str]:
    if not override.is_sweep_override():
        return [text_of(override)]
    if not override.is_discrete_sweep():
        raise UserError(
            f"{override.key_or_group} is given an interval, which only a sweeper plugin can search. List the "
            "values, or add hydra/sweeper=optuna"
        )
    values = itertools.islice(override.sweep_string_iterator(), MAX_JOBS + 1)
    return [unescaped(f"{override.get_key_element()}={each}") for each in values]


def text_of(override: Override) -> str:
    return override.input_line or ""


def unescaped(text: str) -> str:
    """Hydra writes a URL back as `http\\\\://`, though outside a mapping it reads a bare colon as well."""
    return text if "{" in text or "'" in text or '"' in text else text.replace("\\:", ":")
