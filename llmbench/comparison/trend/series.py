"""Sorts nightly results into series, each of which measured one workload on one set-up again and again."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from statistics import fmean

from llmbench.comparison.variants import UNSET, SavedRun, flatten, short_name
from llmbench.measure.metrics import Metric

WORKLOAD_PREFIXES = ("workload.", "sampling.", "measure.")
SETUP_PREFIXES = ("engine.", "server.model", "server.name", "hardware.")
# Other tools' files don't name the lengths that were asked for, so the mean lengths must tell workloads apart.
OTHER_LENGTH_FACTOR = 1.25
LENGTH_KEYS = ("mean_input_tokens", "mean_output_tokens")


@dataclass(frozen=True)
class Night:
    """One point of a series: a run, or the repeats of one variant of a sweep."""

    name: str
    runs: list[SavedRun]
    variant: str = ""
    """Set where the variants of one sweep share a workload."""

    @property
    def started_unix_s(self) -> float:
        return min(run.provenance.started_unix_s for run in self.runs)

    @property
    def is_whole(self) -> bool:
        """A run that failed or was stopped measured other requests, so its figures are left out."""
        return any(run.status == "ok" for run in self.runs)

    def value(self, metric: Metric) -> float | None:
        values = [run.value(metric) for run in self.runs if run.status == "ok"]
        known = [float(each) for each in values if each is not None]
        return fmean(known) if known else None

    def total(self, key: str) -> int:
        return sum(run.summary.get(key) or 0 for run in self.runs)

    @cached_property
    def workload(self) -> dict[str, str]:
        """Another seed draws from the same workload. A data file counts by its content, wherever it lay."""
        run = self.runs[0]
        found = {
            key: value
            for key, value in run.settings.items()
            if key.startswith(WORKLOAD_PREFIXES) and not key.endswith((".path", ".seed")) and value != "null"
        }
        return found | {
            "data": (run.summary["data_digest"] or "")[:8] or run.summary["data"],
            "measured_by": run.tool,
            "design": "paired" if run.is_paired else "whole runs",
            "variant": self.variant,
        }

    @cached_property
    def facts(self) -> dict[str, str]:
        """Whatever else is known of the run, and could explain a change."""
        run = self.runs[0]
        provenance = run.provenance
        described = {
            "tag": run.config["mlflow"]["tags"],
            "server": {
                key: provenance.engine.get(key) for key in ("version", "name", "model", "dtype", "gpus")
            }
            | provenance.engine.get("settings", {}),
            "hardware": provenance.hardware,
            "version": provenance.versions,
            "checks": ", ".join(sorted({each.name for each in run.checks})) or "none",
        }
        settings = {
            key: value for key, value in run.settings.items() if not key.startswith(WORKLOAD_PREFIXES)
        }
        return {key: str(value) for key, value in flatten(described) if value is not None} | settings


@dataclass(frozen=True)
class Series:
    name: str
    nights: list[Night]
    """The earliest first."""

    def values(self, metric: Metric) -> tuple[list[Night], list[float]]:
        """The nights that have a value for the metric, and those values."""
        known = [(night, value) for night in self.nights if (value := night.value(metric)) is not None]
        return [night for night, _ in known], [value for _, value in known]


def sort_into_series(nights: Iterable[Night]) -> list[Series]:
    """The series that was measured last comes first."""
    by_workload: dict[frozenset[tuple[str, str]], list[Night]] = {}
    for night in sorted(nights, key=lambda each: (each.started_unix_s, each.name)):
        by_workload.setdefault(frozenset(night.workload.items()), []).append(night)
    found = [
        (alike[0].workload | lengths | setup, own)
        for group in by_workload.values()
        for lengths, alike in _by_lengths(group)
        for setup, own in _by_setup(alike)
    ]
    found.sort(key=lambda each: -each[1][-1].started_unix_s)
    names = _names([traits for traits, _ in found]) if len(found) > 1 else [""]
    return [Series(name, own) for name, (_, own) in zip(names, found, strict=False)]


def _by_lengths(nights: list[Night]) -> list[tuple[dict[str, str], list[Night]]]:
    if not nights[0].runs[0].provenance.imported:
        return [({}, nights)]
    groups: dict[tuple[float, ...], list[Night]] = {}
    for night in nights:
        lengths = tuple(night.runs[0].summary.get(key) or 0 for key in LENGTH_KEYS)
        alike = (each for each in groups if not all(lengths) or all(map(_are_alike, each, lengths)))
        groups.setdefault(next(alike, lengths), []).append(night)
    return [
        ({key: f"{length:.0f}" for key, length in zip(LENGTH_KEYS, lengths, strict=True)}, own)
        for lengths, own in groups.items()
    ]


def _are_alike(one: float, other: float) -> bool:
    return max(one, other) <= OTHER_LENGTH_FACTOR * min(one, other)


def _by_setup(nights: list[Night]) -> Iterator[tuple[dict[str, str], list[Night]]]:
    """Set-ups that take turns, such as two GPUs, are two series. One that replaces another goes on with its series."""
    for key in dict.fromkeys(
        key for night in nights for key in night.facts if key.startswith(SETUP_PREFIXES)
    ):
        values = [night.facts.get(key, UNSET) for night in nights]
        # A change that is taken back switches twice.
        if sum(one != other for one, other in pairwise(values)) > 2 * (len(set(values)) - 1):
            for value in dict.fromkeys(values):
                own = [night for night, each in zip(nights, values, strict=True) if each == value]
                yield from (({key: value} | traits, part) for traits, part in _by_setup(own))
            return
    yield {}, nights


def _names(traits: Sequence[dict[str, str]]) -> list[str]:
    """Each series is named by as few of its traits as tell it from the others."""

    def count_apart(keys: list[str]) -> int:
        return len({tuple(each.get(key) for key in keys) for each in traits})

    keys: list[str] = []
    for key in dict.fromkeys(["measured_by", "variant", *(key for each in traits for key in each)]):
        if count_apart([*keys, key]) > count_apart(keys):
            keys.append(key)
    return [
        " ".join(
            each[key] if key == "variant" else f"{short_name(key, keys)}={each[key]}"
            for key in keys
            if each.get(key)
        )
        or "other runs"
        for each in traits
    ]
