"""A trend as a nightly gate: today's level is held against the best level since the last accepted run.

That reference does not roll on with the nights, so a regression fails until it is mended or accepted.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from statistics import fmean

import numpy as np
from msgspec import Struct

from llmbench.comparison.changes import Failures
from llmbench.comparison.gate import GateStatus
from llmbench.comparison.imports import work_keys
from llmbench.comparison.intervals import ALPHA
from llmbench.comparison.trend.fit import MIN_FREEDOM, MIN_RUNS, Fit, Ratio, Shift, fit_series
from llmbench.comparison.trend.series import Night, Series
from llmbench.core.distributions import t_quantile
from llmbench.measure.metrics import Metric, find_metric

SUSPICION_ALPHA = 0.02
REFERENCE_NIGHTS = 5  # that show how often requests failed, and how long they were
ENDED_AFTER_NIGHTS = 2  # a series has ended once another has had this many later runs


class Standing(Struct, kw_only=True):
    """Where one gated metric of one series stands today."""

    series: str
    metric: str
    margin_pct: float
    status: str = "cannot_tell"
    """A name of `GateStatus`, in lower case."""
    change_pct: float | None = None
    """Today's level against the reference level. For a score, this and the margin are percentage points."""
    low_pct: float | None = None
    high_pct: float | None = None
    since_run: str | None = None
    """The first run after the reference level, or the first of those that look worse."""
    run_to_accept: str | None = None
    """For a regression, the first run at today's level."""
    reason: str | None = None
    """Why the status is not what the figures alone would give."""


def trend_status(found: Sequence[Standing]) -> GateStatus:
    statuses = {GateStatus[each.status.upper()] for each in found}
    if GateStatus.REGRESSION in statuses:
        return GateStatus.REGRESSION
    if statuses <= {GateStatus.NOTHING_TO_COMPARE}:
        return GateStatus.NOTHING_TO_COMPARE
    return GateStatus.PASSED if statuses == {GateStatus.PASSED} else GateStatus.CANNOT_TELL


def standings(
    all_series: Sequence[Series], margins_pct: Mapping[str, float | None], accepted: Collection[str]
) -> list[Standing]:
    """A series that has ended counts only for a regression, which a change of the workload must not bury."""
    found = []
    for series in all_series:
        latest = series.nights[-1]
        start = max((place for place, each in enumerate(series.nights) if each.name in accepted), default=0)
        has_ended = any(
            sum(each.started_unix_s > latest.started_unix_s for each in other.nights) >= ENDED_AFTER_NIGHTS
            for other in all_series
        )
        for key, margin_pct in margins_pct.items():
            margin_pct = latest.runs[0].verdict.margin_pct if margin_pct is None else margin_pct
            standing = Standing(series=series.name, metric=key, margin_pct=margin_pct)
            _judge(standing, series, find_metric(key), start, len(margins_pct))
            _overrule(standing, series.nights[start:])
            if standing.status == "regression" or not has_ended:
                found.append(standing)
    return found


def _judge(standing: Standing, series: Series, metric: Metric, start: int, family: int) -> None:
    nights, values = series.values(metric)
    if not nights:
        standing.status, standing.reason = "nothing_to_compare", f"No run has a value for {metric.key}."
        return
    if len(nights) < MIN_RUNS:
        standing.reason = f"A trend needs at least {MIN_RUNS} runs with a value, and there are {len(nights)}."
        return
    earlier = sum(each.started_unix_s < series.nights[start].started_unix_s for each in nights)
    kept, fit = fit_series(values, ALPHA / family, accepted := min(earlier, len(nights) - 1))
    sign, first, last = -1 if metric.better == "higher" else 1, kept.index(accepted), len(kept) - 1
    harms = np.round(sign * fit.levels[first:], 9)
    best = last - int(harms[::-1].argmin())  # the last run at the best level
    # A score's margin is in points, so a relative change is scaled by the score itself.
    scale = math.exp(fit.levels[best]) if metric.own_key == "score" else 1.0

    def note(ratio: Ratio, since: int) -> tuple[float, float]:
        """Returns the harm in percent, and the most that it could be."""
        figures = [scale * each for each in ratio.percents]
        standing.change_pct, standing.low_pct, standing.high_pct = figures
        standing.since_run = nights[kept[since]].name
        return sign * figures[0], max(sign * each for each in figures)

    standing.status = "passed"
    if best < last and (ratio := fit.between(best, last, ALPHA)).is_shown:
        harm_pct, most_harm_pct = note(ratio, best + 1)
        if most_harm_pct > standing.margin_pct:
            standing.status = "regression" if harm_pct > standing.margin_pct else "cannot_tell"
            standing.run_to_accept = nights[kept[max(each.last for each in fit.shifts)]].name
            return
    if suspect := _suspect(fit, first, best, sign, standing.margin_pct / scale):
        note(*suspect)
        standing.status = "cannot_tell"
        standing.reason = "The latest runs look worse, and the next ones will show whether that lasts."
    elif (needed_pct := scale * _resolvable_pct(fit)) > standing.margin_pct:
        standing.status = "cannot_tell"
        standing.reason = (
            f"The runs vary by {100 * fit.noise:.1f}%, so {len(kept)} of them can resolve a margin of only about "
            f"{needed_pct:.2g}%."
        )
    elif nights[-1] is not series.nights[-1]:
        standing.status = "cannot_tell"
        standing.reason = f"The latest run, {series.nights[-1].name}, has no value for {metric.key}."


def _suspect(fit: Fit, first: int, best: int, sign: int, margin_pct: float) -> tuple[Ratio, int] | None:
    """The latest runs, if they are worse by more than the margin, though not yet clearly enough to be a change."""
    count = len(fit.logs)
    settled = max([first, *(each.first for each in fit.shifts if not each.is_creep)])
    if fit.freedom <= MIN_FREEDOM:
        return None
    for start in sorted({count - round(each) for each in np.geomspace(1, count, 12)}, reverse=True):
        if start > settled:
            trial = Fit(fit.logs, (*fit.shifts, Shift(start, start)))
            ratio = trial.between(min(best, start - 1), count - 1, SUSPICION_ALPHA)
            if ratio.is_shown and sign * ratio.percents[0] > margin_pct:
                return trial.between(min(best, start - 1), count - 1, ALPHA), start
    return None


def _resolvable_pct(fit: Fit) -> float:
    """How much worse the later half of the runs could be than the earlier half, and not show it."""
    return 100 * t_quantile(fit.freedom, 1 - ALPHA) * fit.noise * 2 / math.sqrt(len(fit.logs))


def _overrule(standing: Standing, nights: Sequence[Night]) -> None:
    """Failures are a regression, and a run that did other work can't pass. `nights` begin with the accepted one."""
    latest, reference = nights[-1], [each for each in nights[:-1] if each.is_whole][:REFERENCE_NIGHTS]
    failures = Failures(_failure_counts(reference), _failure_counts([latest]))
    if reference and failures.are_clearly_more:
        failed, sent = failures.variant
        standing.status, standing.run_to_accept = "regression", latest.name
        standing.reason = (
            f"{failed:,} of its {sent:,} requests failed, against {failures.rates[0]:.1%} at first."
        )
    elif standing.status != "regression" and (bar := _bar(latest, reference or [latest])):
        standing.status, standing.reason = "cannot_tell", f"The latest run, {latest.name}, can't pass. {bar}"


def _failure_counts(nights: Sequence[Night]) -> tuple[int, int]:
    failed = sum(each.total("failed") for each in nights)
    return failed, failed + sum(each.total("completed") for each in nights)


def _bar(latest: Night, reference: Sequence[Night]) -> str | None:
    usual = {check.name for night in reference for run in night.runs for check in run.checks}
    for check in (check for run in latest.runs for check in run.checks):
        stops_pass, is_doubted = check.consequence.stops_pass, check.consequence.stops_sizing
        if stops_pass == "either_side" or ((stops_pass != "never" or is_doubted) and check.name not in usual):
            return check.message
    for key, least_share in work_keys(latest.runs[0]).items():
        metric = find_metric(key)
        before = [value for each in reference if (value := each.value(metric))]
        if before and (now := latest.value(metric)) is not None and now < least_share * min(before):
            return f"It did less work: {key} is {now:,.0f}, against {fmean(before):,.0f} at first."
    return None
