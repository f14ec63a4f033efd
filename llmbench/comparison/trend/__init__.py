"""Follows metrics over nightly results: where each stepped or crept, by how much, and what else changed there."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Literal

import numpy as np
from msgspec import Struct

from llmbench.comparison.comparison import MAIN_METRICS
from llmbench.comparison.deciding import throughput_keys
from llmbench.comparison.intervals import ALPHA
from llmbench.comparison.trend.fit import MIN_RUNS, Shift, fit_series
from llmbench.comparison.trend.series import LENGTH_KEYS, Night, Series, sort_into_series
from llmbench.comparison.trend.standing import Standing, standings
from llmbench.comparison.variants import UNSET
from llmbench.core.run_folder import FORMAT
from llmbench.measure.metrics import Metric, find_metric

FOLLOWED_METRICS = (*MAIN_METRICS[1:], "p95_ttft_ms", "p95_e2el_ms", "score")
FALSE_ALARM_CHANCE = 0.025  # for one series, over all its metrics
RARE_SHARE = 0.25  # of the nights; a fact that changes more often is named only at the change itself
MOVED_LENGTH_SHARE = 0.05


class Coincidence(Struct):
    """Something else that changed at, or next to, the run at which a metric did."""

    what: str
    before: str
    after: str
    run: str


class TrendChange(Struct, kw_only=True):
    series: str
    metric: str
    kind: Literal["step", "creep"]
    first_run: str
    last_run: str
    """The run by which the change was complete. For a step, it is `first_run`."""
    change_pct: float
    low_pct: float
    high_pct: float
    is_worse: bool | None
    """None for a metric of which neither more nor less is better."""
    also_changed: list[Coincidence]


class Course(Struct):
    """One metric over the runs of a series that have a value for it."""

    runs: list[str]
    values: list[float]
    levels: list[float | None]
    """The fitted level at each run. None for an outlier, and in a series that is too short to fit."""
    noise_pct: float | None = None
    """How much a run differs from its level, as a standard deviation."""


class Point(Struct):
    name: str
    started_unix_s: float
    folder: str


class FollowedSeries(Struct):
    name: str
    """Empty if there is only one series."""
    runs: list[Point]
    metrics: dict[str, Course]


class Trend(Struct, kw_only=True):
    format: int = FORMAT
    changes: list[TrendChange]
    series: list[FollowedSeries]
    left_out: list[str]
    """For each result whose figures are in no series, a sentence that says why."""
    gate: list[Standing] | None = None


def find_trend(
    nights: Sequence[Night],
    keys: Sequence[str] = (),
    margins_pct: Mapping[str, float | None] | None = None,
    accepted: Collection[str] = (),
    left_out: Sequence[str] = (),
) -> Trend:
    """Follows `keys`, or else the main metrics, and every gated one. `accepted` has the names of nights."""
    all_series, followed, changes = sort_into_series(nights), [], []
    for series in all_series:
        own_keys = keys or [throughput_keys(series.nights[-1].runs[0])[0], *FOLLOWED_METRICS]
        metrics = [find_metric(key) for key in dict.fromkeys([*(margins_pct or ()), *own_keys])]
        metrics = [each for each in metrics if series.values(each)[0]]
        courses = {}
        for metric in metrics:
            courses[metric.key], found = _follow(series, metric, FALSE_ALARM_CHANCE / len(metrics))
            changes += found
        points = [Point(each.name, each.started_unix_s, str(each.runs[0].path)) for each in series.nights]
        followed.append(FollowedSeries(series.name, points, courses))
    unwhole = (f"{each.name}: {' '.join(each.runs[0].failures)}" for each in nights if not each.is_whole)
    return Trend(
        changes=changes,
        series=followed,
        left_out=list(dict.fromkeys([*left_out, *unwhole])),
        gate=None if margins_pct is None else standings(all_series, margins_pct, accepted),
    )


def _follow(series: Series, metric: Metric, alpha: float) -> tuple[Course, list[TrendChange]]:
    nights, values = series.values(metric)
    course = Course([each.name for each in nights], values, [None] * len(values))
    if len(values) < MIN_RUNS:
        return course, []
    kept, fit = fit_series(values, alpha)
    for place, level in zip(kept, np.exp(fit.levels).tolist(), strict=True):
        course.levels[place] = level if any(values) else 0.0
    course.noise_pct = 100 * fit.noise
    nights, changes = [nights[place] for place in kept], []
    for shift in fit.shifts:
        change_pct, low_pct, high_pct = fit.size(shift, ALPHA).percents
        changes.append(
            TrendChange(
                series=series.name,
                metric=metric.key,
                kind="creep" if shift.is_creep else "step",
                first_run=nights[shift.first].name,
                last_run=nights[shift.last].name,
                change_pct=change_pct,
                low_pct=low_pct,
                high_pct=high_pct,
                is_worse=metric.better and (change_pct < 0) == (metric.better == "higher"),
                also_changed=[*_changed_facts(nights, shift), *_moved_lengths(nights, shift)],
            )
        )
    return course, changes


def _changed_facts(nights: Sequence[Night], shift: Shift) -> list[Coincidence]:
    """What changes seldom comes first. Noise can misplace a step by a run, so that is also sought on either side."""
    found = []
    for key in dict.fromkeys(key for night in nights for key in night.facts):
        values = [night.facts.get(key, UNSET) for night in nights]
        switches = [place for place, (one, other) in enumerate(pairwise(values), 1) if one != other]
        reach = 1 if len(switches) <= RARE_SHARE * len(nights) else 0
        near = [each for each in switches if shift.first <= each <= shift.last]
        near = near or [each for each in switches if shift.first - reach <= each <= shift.last + reach]
        if near and (before := values[near[0] - 1]) != (after := values[near[-1]]):
            found.append((len(switches), Coincidence(key, before, after, nights[near[0]].name)))
    return [each for _, each in sorted(found, key=lambda each: each[0])]


def _moved_lengths(nights: Sequence[Night], shift: Shift) -> Iterator[Coincidence]:
    for key in LENGTH_KEYS:
        before, after = (nights[place].value(find_metric(key)) for place in (shift.first - 1, shift.last))
        if before and after and abs(after / before - 1) > MOVED_LENGTH_SHARE:
            yield Coincidence(key, f"{before:.1f}", f"{after:.1f}", nights[shift.first].name)
