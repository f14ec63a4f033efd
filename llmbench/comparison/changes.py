"""Turns the evidence on one metric of one variant into a verdict and a decision."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from llmbench.core.checks import Check
from llmbench.measure.metrics import Metric

ROUNDING = 1e-9  # a ratio this near 1 is 1
CLEARLY_MORE_FAILURES_Z = 3.3  # about one false alarm in 2,000
MAX_FORECAST_FACTOR = 100

Verdict = Literal["better", "worse", "no_clear_difference", "needs_repeats"]
Decision = Literal["equivalent", "regression", "improvement", "undecided"]
Design = Literal["paired", "interleaved", "unpaired", "apart", "nights"]
"""How the two sides were measured: in paired rounds, as whole runs that took turns, as whole runs mixed in
another order, at different times, or against several earlier times."""


class Change(Struct, kw_only=True):
    variant: str
    metric: str
    baseline: float
    value: float
    change_pct: float | None
    """None if the baseline's value is zero."""
    low_pct: float | None = None
    high_pct: float | None = None
    """None without repeats, or where the baseline is too uncertain to bound the change."""
    verdict: Verdict = "needs_repeats"
    """Whether the change differs from zero."""
    caveat: str | None = None
    """Why the verdict is not what the figures alone would give."""
    decision: Decision = "undecided"
    """Whether the change matters, by `margin_pct`."""
    margin_pct: float | None = None
    no_worse: bool = False
    """The variant is shown to be worse by no more than the margin, which is what a gate asks."""
    reason: str | None = None
    """Why the decision is not what the interval alone would give, or why there is no interval."""
    more_s: float | None = None
    """Roughly how much more load would decide an undecided paired comparison."""
    fails_more: bool = False
    """Clearly more of the variant's requests failed, which is a regression whatever the metric shows."""
    baseline_variant: str = ""
    design: Design = "unpaired"
    stopped_by: str | None = None
    """The name of a check that keeps the variant from passing, whatever the metric shows."""
    in_points: bool = False
    """The change, its interval and the margin are percentage points, as they are for a score."""
    pass_chance: float | None = None
    """Of an undecided paired comparison that spends its whole budget. So are the next two."""
    fail_chance: float | None = None
    resolvable_pct: float | None = None
    """The margin that an unchanged variant would pass in about four of five tries."""


@dataclass(frozen=True)
class Bar:
    """A check whose consequence is that the variant is never called better, and can't pass."""

    check: Check
    """Its message is a sentence that names the side."""
    is_baselines: bool = False
    """The fault is the baseline's, so a regression from it means nothing either."""


@dataclass(frozen=True)
class Evidence:
    """What the measurements of two sides show about one metric."""

    design: Design
    baseline: float
    value: float
    interval: tuple[float, float] | None = None
    """The confidence interval of `value` / `baseline`."""
    unseen_drift: float = 1.0
    """A decision must hold even if the ratio is off by this further factor."""
    obstacle: str | None = None
    """A sentence that says why no decision can be made, whatever the interval is."""
    pass_obstacle: str | None = None
    """Like `obstacle`, but a regression can still be decided."""
    load_s: float | None = None
    in_points: bool = False
    """The interval is instead that of 1 + `value` - `baseline`."""


@dataclass(frozen=True)
class Failures:
    """How many requests failed and how many were sent, on the baseline and on the variant."""

    baseline: tuple[int, int] = (0, 0)
    variant: tuple[int, int] = (0, 0)

    @property
    def rates(self) -> tuple[float, float]:
        before, after = (failed / sent if sent else 0.0 for failed, sent in (self.baseline, self.variant))
        return before, after

    @property
    def z(self) -> float:
        """By how many standard errors the variant's failure rate is the higher one."""
        (failed, sent), (other_failed, other_sent) = self.baseline, self.variant
        if not (sent and other_sent and 0 < failed + other_failed < sent + other_sent):
            return 0.0
        pooled = (failed + other_failed) / (sent + other_sent)
        return (self.rates[1] - self.rates[0]) / math.sqrt(
            pooled * (1 - pooled) * (1 / sent + 1 / other_sent)
        )

    @property
    def are_more(self) -> bool:
        return self.z > 1 or (self.variant[0] > 0 and not self.baseline[0])

    @property
    def are_clearly_more(self) -> bool:
        has_only_failures = 0 < self.variant[0] == self.variant[1] and self.rates[0] < 0.5
        return self.z > CLEARLY_MORE_FAILURES_Z or has_only_failures

    def __str__(self) -> str:
        (failed, sent), (other_failed, other_sent) = self.baseline, self.variant
        return f"{other_failed:,} of its {other_sent:,} requests failed, against {failed:,} of the baseline's {sent:,}"


def judge(
    evidence: Evidence,
    metric: Metric,
    margin_pct: float,
    failures: Failures,
    *,
    names: tuple[str, str] = ("", ""),
    bars: Sequence[Bar] = (),
    lost_slo: str | None = None,
) -> Change:
    """`names` are the baseline's and the variant's."""
    change = Change(
        variant=names[1],
        metric=metric.key,
        baseline=evidence.baseline,
        value=evidence.value,
        change_pct=_pct(evidence.value / evidence.baseline) if evidence.baseline else None,
        margin_pct=margin_pct,
        reason=evidence.obstacle,
        baseline_variant=names[0],
        design=evidence.design,
        in_points=evidence.in_points,
    )
    if evidence.in_points:
        change.change_pct = 100 * (evidence.value - evidence.baseline)
    if evidence.interval is not None:
        if change.change_pct is not None:
            change.low_pct, change.high_pct = map(_pct, evidence.interval)
        change.verdict = _verdict(evidence.interval, metric)
        _decide(change, evidence, evidence.interval, metric, margin_pct / 100)
    # A server that drops requests serves the others faster, so a variant with more failures is never called better.
    doubt = "more of its requests failed" if failures.rates[1] > failures.rates[0] else None
    doubt = doubt or (f"see the check {bars[0].check.name}" if bars else None)
    if change.verdict == "better" and doubt:
        change.verdict, change.caveat = "no_clear_difference", f"not called better: {doubt}"
    change.stopped_by = bars[0].check.name if bars else None
    is_baseline_sound = not any(each.is_baselines for each in bars)
    if failures.are_clearly_more or (lost_slo and is_baseline_sound):
        change.decision, change.no_worse, change.fails_more = "regression", False, failures.are_clearly_more
        change.reason = f"{failures}." if change.fails_more else lost_slo
    elif bars and (change.decision != "regression" or not is_baseline_sound):
        change.decision, change.no_worse = "undecided", False
        change.reason = f"It can't pass. {bars[0].check.message}"
    elif change.no_worse and failures.are_more:
        change.decision, change.no_worse = "undecided", False
        change.reason = f"It can't pass, because {failures}."
    if change.decision != "undecided" or change.reason:
        change.more_s = None
    return change


def _verdict(interval: tuple[float, float], metric: Metric) -> Verdict:
    low, high = interval
    if metric.better is None or (low <= 1 + ROUNDING and high >= 1 - ROUNDING):
        return "no_clear_difference"
    return "better" if (low > 1) == (metric.better == "higher") else "worse"


def _decide(
    change: Change, evidence: Evidence, interval: tuple[float, float], metric: Metric, margin: float
) -> None:
    if evidence.obstacle:
        return
    low, high = interval[0] / evidence.unseen_drift - 1, interval[1] * evidence.unseen_drift - 1
    least_harm, most_harm = (-high, -low) if metric.better == "higher" else (low, high)
    if evidence.pass_obstacle and (metric.better is None or least_harm <= margin):
        change.reason = evidence.pass_obstacle
        return
    change.no_worse = metric.better is not None and most_harm <= margin
    if -margin <= least_harm and most_harm <= margin:
        change.decision = "equivalent"
    elif metric.better is None:
        change.caveat = change.reason = f"Neither more nor less of {metric.key} is better in itself."
    elif least_harm > margin:
        change.decision = "regression"
    elif most_harm < -margin:
        change.decision = "improvement"
    elif evidence.load_s and change.change_pct is not None:
        change.more_s = _forecast_s(change.change_pct / 100, (high - low) / 2, margin, evidence.load_s)


def _forecast_s(change: float, half_width: float, margin: float, load_s: float) -> float | None:
    """The further load that would decide the change, given that an interval narrows with the load's square root.

    None if the interval has no upper end, or if the change is too near the margin to say.
    """
    if half_width == math.inf:
        return None
    room = abs(abs(change) - margin)
    if half_width > margin > 0:  # the change is too uncertain yet to be called near the margin
        room = max(room, margin / 2)
    elif half_width >= room * math.sqrt(MAX_FORECAST_FACTOR):
        return None
    return round(load_s * max((half_width / room) ** 2 - 1, 0.1), 1)


def _pct(ratio: float) -> float | None:
    return 100 * (ratio - 1) if math.isfinite(ratio) else None
