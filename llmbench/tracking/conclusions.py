"""The answer of a study, as the metrics and tags of its MLflow parent."""

import math
from collections.abc import Mapping
from typing import Any

from msgspec import structs

from llmbench.comparison.comparison import Comparison
from llmbench.comparison.curves import Curves
from llmbench.results import ChoiceResult, SearchResult, StudyResult, SweepResult, TrialsResult
from llmbench.tracking.entries import MAX_VALUE_CHARS, safe_name

MAX_CHANGES = 500
Entries = tuple[dict[str, Any], dict[str, str]]
"""Metrics and tags."""


def conclusion(study: StudyResult) -> Entries:
    metrics, tags = _answer(study) if study.has_answer else ({}, {})
    tags |= {f"check.{safe_name(each.name)}": each.message for each in study.checks}
    numbers = {
        key: float(value)
        for key, value in metrics.items()
        if isinstance(value, int | float) and math.isfinite(value) and key.rpartition("/")[2] != "format"
    }
    return numbers, {key: value[:MAX_VALUE_CHARS] for key, value in tags.items()}


def _answer(study: StudyResult) -> Entries:
    match study:
        case TrialsResult():
            best = study.trials.best()[0]
            return _as_best(best.values), {"best": best.overrides, "best_trial": str(best.number)}
        case SearchResult():
            return structs.asdict(study.capacity), {}
        case ChoiceResult() if study.choice.best is not None and (found := study.choice.candidates[0].result):
            tags = {"best": study.choice.best, "best_is_clear": str(study.choice.is_clear).lower()}
            return _as_best(structs.asdict(found)), tags
        case SweepResult():
            return _curve_entries(study.curves) if study.curves else _change_entries(study.comparison)
    return {}, {}


def _as_best(values: Mapping[str, Any]) -> dict[str, Any]:
    return {f"best/{safe_name(name)}": value for name, value in values.items()}


def _curve_entries(curves: Curves) -> Entries:
    metrics = {}
    for line in curves.lines:
        suffix = f"/{_variant_name(line.label)}" if line.label else ""
        metrics[f"knee{suffix}"] = line.knee.load if line.knee else None
        metrics[f"highest_met{suffix}"] = max((each.load for each in line.points if each.holds), default=None)
        metrics[f"lowest_missed{suffix}"] = min(
            (each.load for each in line.points if each.holds is False), default=None
        )
    return metrics, {}


def _change_entries(comparison: Comparison) -> Entries:
    metrics: dict[str, Any] = {}
    tags: dict[str, str] = {}
    for change in comparison.comparisons[:MAX_CHANGES]:
        name = f"{_variant_name(change.variant)}/{safe_name(change.metric)}"[:235]
        metrics |= {f"{each}/{name}": getattr(change, each) for each in ("change_pct", "low_pct", "high_pct")}
        tags[f"decision/{name}"] = change.decision
    for verdict in comparison.answers[:MAX_CHANGES]:
        name = _variant_name(verdict.variant)[:200]
        metrics |= {
            f"{each}/{name}": getattr(verdict, each) for each in ("token_shift_pct", "identical_share")
        }
        tags[f"answers/{name}"] = verdict.decision
    return metrics, tags


def _variant_name(label: str) -> str:
    """MLflow allows no = in a name, and a label such as "seed=1" reads as well with a space."""
    return safe_name(label.replace("=", " "))
