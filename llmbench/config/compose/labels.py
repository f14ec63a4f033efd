"""The user's own words in a config, which are the labels of variants and MLflow's tags. They stay text."""

import re
from collections import Counter
from dataclasses import replace

from hydra.core.override_parser.types import Quote, QuotedString

from llmbench.config.job import Job
from llmbench.core.errors import UserError

TAG = re.compile(r"\+*(mlflow\.tags(\.[^=]+)?)=(.*)", re.DOTALL)


def quoted(text: str) -> str:
    """The value of an override that gives exactly this text."""
    literal = re.sub(r"(\\*)\$\{", lambda found: found[1] * 2 + "\\${", text)
    return QuotedString(literal, Quote.single).with_quotes()


def with_tag_as_text(override: str) -> str:
    """A tag is always a new entry. Hydra would read the version 1.10, or the commit 12e3456, as a number."""
    if not (found := TAG.fullmatch(override)):
        return override
    key, name, value = found.groups()
    is_plain = name and not value.startswith(("'", '"', "${"))
    return f"++{key}={quoted(value) if is_plain else value}"


def labelled(jobs: list[Job], has_repeats: bool) -> list[Job]:
    """With `verdict.labels`, each job is named by its variant's label. Every repeat has the variants in one order."""
    if not (labels := jobs[0].config.verdict.labels):
        return jobs
    variants = len(jobs) // len({job.config.repeat for job in jobs})
    if len(labels) != variants:
        raise UserError(
            f"Give one label for each variant. This command has {variants}, and {len(labels)} labels"
        )
    seen, named = Counter[int](), []
    for job in jobs:
        repeat = job.config.repeat
        named.append(replace(job, name=labels[seen[repeat] % variants] + f" repeat={repeat}" * has_repeats))
        seen[repeat] += 1
    return named
