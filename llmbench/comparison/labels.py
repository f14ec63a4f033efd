"""Gives the variants of a comparison the names that the user chose."""

import re
from collections.abc import Sequence
from dataclasses import replace

from llmbench.comparison.matchups import Lineup
from llmbench.comparison.variants import Repeats
from llmbench.core.errors import UserError


def relabelled(lineup: Lineup, labels: Sequence[str]) -> Lineup:
    """`labels` name the variants or, where whole results are compared, those. Without any, the runs' own apply."""
    names = _given(lineup.variants, labels) if labels else list(map(saved_label, lineup.variants))
    if len(set(names)) < len(names):
        return lineup
    renamed = {id(each): replace(each, label=name) for each, name in zip(lineup.variants, names, strict=True)}
    matchups = [
        replace(each, baseline=renamed[id(each.baseline)], variant=renamed[id(each.variant)])
        for each in lineup.matchups
    ]
    return replace(lineup, variants=list(renamed.values()), matchups=matchups)


def _given(variants: Sequence[Repeats], labels: Sequence[str]) -> list[str]:
    sides = [each.axes.get("side", each.label) for each in variants]
    if len(distinct := dict.fromkeys(sides)) != len(labels):
        raise UserError(f"Give one label for each of these, in this order: {'; '.join(distinct)}")
    label_of = dict(zip(distinct, labels, strict=True))
    return [
        label_of[side] + each.label.removeprefix(side) for each, side in zip(variants, sides, strict=True)
    ]


def saved_label(variant: Repeats) -> str:
    """In a sweep with `verdict.labels`, a job is named by its label and its repeat."""
    run = variant.runs[0]
    label = re.sub(r" repeat=\S+$", "", run.job_name or "") if run.verdict.labels else ""
    if label not in (run.verdict.labels or ()):
        return variant.label
    return f"{variant.axes['side']}: {label}" if "side" in variant.axes else label
