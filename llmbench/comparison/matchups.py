"""Which variant is compared with which, and what the way that they were measured lets us conclude."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from statistics import fmean

from llmbench.comparison.changes import Design, Evidence, Failures
from llmbench.comparison.intervals import prediction_interval, ratio_interval
from llmbench.comparison.pairing import Pairing, Side
from llmbench.comparison.predictions import is_predicted, predicted_evidence
from llmbench.comparison.variants import (
    Repeats,
    SavedRun,
    by_config,
    by_origin,
    differing_settings,
    find_axes,
    sort_into_variants,
    was_run_anew,
)
from llmbench.measure.metrics import Metric

DEFAULT_DRIFT_PCT = 15.0
MORE_GIVE_UPS_Z = 2.0

Read = Callable[[SavedRun], float | None]


@dataclass(frozen=True)
class Matchup:
    baseline: Repeats
    variant: Repeats
    drift_pct: float = DEFAULT_DRIFT_PCT
    """How far the machine is assumed to have drifted, if the two sides ran at different times."""
    has_nights: bool = False
    """The baseline's runs come from several earlier times."""

    @cached_property
    def pairing(self) -> Pairing | None:
        """None unless both sides are variants of one paired sweep, which shows in their equal start times."""
        (first, *more), (second, *others) = self.baseline.runs, self.variant.runs
        starts = {run.provenance.started_unix_s for run in (first, second)}
        if more or others or len(starts) > 1 or not (first.is_paired and second.is_paired):
            return None
        baseline, variant = (Side(run.analysis.measurement, run.provenance.blocks) for run in (first, second))
        # A gateway may route by a header, and twins may differ in one that holds a key.
        server_keys = ("engine.", "client.headers.", *["variant"] * bool(first.config["client"]["headers"]))
        is_one_server = not any(key.startswith(server_keys) for key in differing_settings([first, second]))
        budget_s = first.provenance.budget_s or first.verdict.budget_s
        return Pairing(baseline, variant, is_one_server, first.sweep_load_s, budget_s)

    @cached_property
    def design(self) -> Design:
        if self.pairing:
            return "paired"
        if self.has_nights:
            return "nights"
        if self._pairs:
            return "interleaved"
        before, after = ([_start_s(run) for run in side.counted] for side in (self.baseline, self.variant))
        return "apart" if max(before) < min(after) or max(after) < min(before) else "unpaired"

    @cached_property
    def failures(self) -> Failures:
        return self._counts("failed")

    @property
    def has_more_give_ups(self) -> bool:
        return self._counts("gave_up").z > MORE_GIVE_UPS_Z

    def _counts(self, key: str) -> Failures:
        def counts(side: Repeats) -> tuple[int, int]:
            counted, completed = (int(sum(side.values(each))) for each in (key, "completed"))
            return counted, counted + completed

        return Failures(counts(self.baseline), counts(self.variant)) if self.has_one_tool else Failures()

    @property
    def has_one_tool(self) -> bool:
        return self.baseline.runs[0].tool == self.variant.runs[0].tool

    @property
    def has_partial_side(self) -> bool:
        """Whether a side has only unfinished runs. A paired sweep never has, since each finished round is whole."""
        return not self.pairing and any(side.counted[0].is_partial for side in (self.baseline, self.variant))

    def evidence(self, metric: Metric, alpha: float) -> Evidence | None:
        """None if a side has no value for the metric."""
        if is_predicted(self.baseline) or is_predicted(self.variant):
            return predicted_evidence(self.baseline, self.variant, metric, self.design)
        checks = [
            each for side in (self.baseline, self.variant) for run in side.counted for each in run.checks
        ]
        if any(each.consequence.spoils(metric.own_key) for each in checks) and not all(
            run.value(metric) is not None for side in (self.baseline, self.variant) for run in side.counted
        ):
            return None
        evidence = self.pairing.evidence(metric, alpha) if self.pairing else None
        evidence = evidence or self.whole_run_evidence(lambda run: run.value(metric), alpha)
        if evidence and "ttft" in metric.key and any(check.name == "buffering" for check in checks):
            return replace(
                evidence, obstacle="Replies were buffered on the way, so their TTFT is not the model's."
            )
        return evidence

    def whole_run_evidence(self, read: Read, alpha: float) -> Evidence | None:
        sides = (
            zip(*self._pairs, strict=True) if self._pairs else (self.baseline.counted, self.variant.counted)
        )
        before, after = (_known(runs, read) for runs in sides)
        if not (before and after):
            return None
        interval, obstacle = None, None
        if not self.has_one_tool:
            obstacle = "Different tools measured the two sides."
        elif self.has_partial_side:
            obstacle = "One side has only runs that did not finish."
        elif (interval := self._interval(read, before, after, alpha)) is None:
            obstacle = "An interval needs two whole runs on each side, or verdict=paired."
        drift = 1 + self.drift_pct / 100 if self.design == "apart" and any(before) else 1.0
        return Evidence(self.design, fmean(before), fmean(after), interval, drift, obstacle)

    def _interval(
        self, read: Read, before: list[float], after: list[float], alpha: float
    ) -> tuple[float, float] | None:
        if not any(before + after):  # such as the failures of healthy runs
            return (1, 1) if min(len(before), len(after)) > 1 or self.design == "nights" else None
        if self.design == "nights":
            nights = [
                fmean(each)
                for runs in by_origin(self.baseline.counted).values()
                if (each := _known(runs, read))
            ]
            is_usable = len(nights) > 1 and min(nights) > 0
            if not is_usable:
                return None
            return prediction_interval(nights, fmean(after) * fmean(nights) / fmean(before), alpha)
        pairs = [values for pair in self._pairs if len(values := _known(pair, read)) == 2]
        if len(pairs) == len(before) == len(after) > 1:
            return ratio_interval(
                [each[0] for each in pairs], [each[1] for each in pairs], alpha, paired=True
            )
        return ratio_interval(before, after, alpha) if min(len(before), len(after)) > 1 else None

    @cached_property
    def _pairs(self) -> list[tuple[SavedRun, SavedRun]]:
        """Empty unless the sides took turns: both runs of each pair started before either of the next pair."""
        before, after = (sorted(side.counted, key=_start_s) for side in (self.baseline, self.variant))
        if len(before) != len(after):  # a run whose partner was lost or interrupted is left out
            shared = {run.config["repeat"] for run in before} & {run.config["repeat"] for run in after}
            before, after = (
                [run for run in side if run.config["repeat"] in shared] for side in (before, after)
            )
        if len(before) != len(after) or len(before) < 2:
            return []
        pairs = list(zip(before, after, strict=True))
        took_turns = all(
            max(map(_start_s, one)) < min(map(_start_s, later)) for one, later in pairwise(pairs)
        )
        return pairs if took_turns else []


@dataclass(frozen=True)
class Lineup:
    variants: list[Repeats]
    matchups: list[Matchup]
    unmatched: list[str]
    """Variants that only one side of the comparison ran."""


def line_up(
    runs: Sequence[SavedRun], nights: Sequence[SavedRun], swept: Collection[str], drift_pct: float
) -> Lineup:
    """Chooses each variant's baseline, which is normally the first variant.

    If the runs are whole sweeps that were run again, as before and after an upgrade, each variant is compared with
    the same variant of the first sweep. With `nights`, it is compared with the same variant of those.
    """
    origins = by_origin(runs)
    if nights:
        earlier = by_origin(nights)
        name = next(iter(earlier)) if len(earlier) == 1 else f"{len(earlier)} earlier results"
        name = f"earlier {name}" if name in origins else name
        return _across(
            {name: list(nights)} | origins, [*earlier.values(), *origins.values()], swept, drift_pct
        )
    if _are_sides(origins, runs):
        lineup = _across(origins, list(origins.values()), swept, drift_pct)
        if lineup.matchups:
            return lineup
    baseline, *others = variants = sort_into_variants(runs, swept)
    return Lineup(variants, [Matchup(baseline, each, drift_pct) for each in others], [])


def _are_sides(origins: dict[str, list[SavedRun]], runs: Sequence[SavedRun]) -> bool:
    """Whether the sweeps are to be compared with each other. Sweeps that only add values of `repeat` are pooled."""
    counts = [len(by_config(each)) for each in origins.values()]
    if len(origins) < 2 or max(counts) < 2 or not all(run.is_job for run in runs):
        return False
    shares_no_config = sum(counts) == len(by_config(runs))
    return any(map(was_run_anew, by_config(runs))) or (min(counts) > 1 and shares_no_config)


def _across(
    sides: dict[str, list[SavedRun]], sweeps: list[list[SavedRun]], swept: Collection[str], drift_pct: float
) -> Lineup:
    within = (find_axes([group[0] for group in by_config(runs)], swept) for runs in sweeps)
    axes = list(dict.fromkeys(axis for each in within for axis in each))
    grouped: list[dict[tuple[str, ...], Repeats]] = []
    for name, runs in sides.items():
        groups: dict[tuple[str, ...], list[SavedRun]] = {}
        for run in runs:
            groups.setdefault(tuple(map(run.value_of, axes)), []).append(run)
        grouped.append({values: Repeats.along(axes, group, side=name) for values, group in groups.items()})
    first, *later = grouped
    matchups = [
        Matchup(first[values], variant, drift_pct, has_nights=len(by_origin(first[values].runs)) > 1)
        for side in later
        for values, variant in side.items()
        if values in first
    ]
    unmatched = [
        (first | side)[values].label
        for side in later
        for values in first | side
        if (values in first) != (values in side)
    ]
    return Lineup([each for side in grouped for each in side.values()], matchups, unmatched)


def _known(runs: Sequence[SavedRun], read: Read) -> list[float]:
    return [value for run in runs if (value := read(run)) is not None]


def _start_s(run: SavedRun) -> float:
    return run.provenance.started_unix_s
