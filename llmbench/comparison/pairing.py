"""The evidence from two variants that took turns on the same blocks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from llmbench.comparison.changes import Change, Evidence
from llmbench.comparison.outlook import foresee
from llmbench.comparison.rounds import ONE_SERVER, SEPARATE_SERVERS, Caution, Uncertainty, uncertainty
from llmbench.comparison.settling import congestion, settling_s
from llmbench.core.records import Block
from llmbench.measure.measurement import PERCENTILES, Measurement
from llmbench.measure.metrics import Metric

# Before half of the budget is spent, a decision needs this many rounds and, on separate engines, this much load.
# With less, a slow drift could be taken for a change. A variant that is clearly worse needs half the load, because
# somebody looks into a false alarm, while nobody looks into a false pass.
MIN_ROUNDS = 8
MIN_DRIFTING_LOAD_S = 60.0
SMOOTHING_ERRORS = 7.0  # a percentile is averaged over the ranks within this many standard errors of its own
# How congestion widens an open loop's interval. They were fitted to the scenarios of benchmarks/verdict_accuracy.py.
HARMLESS_CONGESTION = 0.04
CONGESTION_FACTOR = 12.0
CHANCE_CONGESTION = 0.075  # one burst of arrivals can give a lightly loaded server this much
MAX_BOUND = 100  # an interval that reaches past this ratio has no useful upper end
TOO_FEW_ROUNDS = "There are too few rounds in which both sides have a value to give an interval."
TOO_SHORT = "The comparison has been too short to tell a change from a slow drift."

Values = Callable[[list[int]], tuple[float | None, float | None]]
"""Gives the baseline's and the variant's value, for any set of rounds."""
Estimated = tuple[float, Uncertainty]


@dataclass(frozen=True)
class Side:
    """The baseline or the variant."""

    measurement: Measurement
    blocks: Sequence[Block]

    @cached_property
    def understatement(self) -> float:
        """The largest factor by which an open loop's blocks may understate a change. It is 1 without a queue.

        A queue magnifies a change in speed. A block shows less of that than a long run does, because its lead-in
        may end before the queue has settled, and because it can't collect the backlog of a slow spell.
        """
        window_s = sum(block.window_s or 0 for block in self.blocks)
        lead_in_s = sum(block.lead_in_s * (block.window_s or 0) for block in self.blocks) / (window_s or 1)
        if not lead_in_s or not len(self.measurement.requests):
            return 1.0
        seen = congestion(self.measurement)
        backlog = 1 + CONGESTION_FACTOR * (seen - HARMLESS_CONGESTION) if seen > CHANCE_CONGESTION else 1
        return max(settling_s(self.measurement, window_s) / lead_in_s, backlog, 1.0)


@dataclass(frozen=True)
class Pairing:
    baseline: Side
    variant: Side
    is_one_server: bool
    load_s: float
    """The seconds of load that all the sweep's variants have had together."""
    budget_s: float
    _found: dict[str, Estimated | None] = field(default_factory=dict, init=False, compare=False)

    @cached_property
    def rounds(self) -> list[int]:
        """The numbers of the rounds that both sides finished."""
        return sorted({*self.baseline.measurement.rounds} & {*self.variant.measurement.rounds})

    def evidence(self, metric: Metric, alpha: float) -> Evidence | None:
        """None if a side has no value for the metric."""
        before, after = self._values(metric)(self.rounds)
        if before is None or after is None:
            return None
        interval = self._ratios(self._log_change(metric), alpha)
        # If a percentile's own change is outside its neighbours' interval, they can't speak for it.
        if interval is None or not interval[0] * before <= after <= interval[1] * before:
            interval = self.interval(self._values(metric), self.rounds, alpha)
        evidence = Evidence("paired", before, after, interval, load_s=self.load_s)
        if interval is None:
            return replace(evidence, obstacle=TOO_FEW_ROUNDS)
        if not self.may_show_harm:
            return replace(evidence, obstacle=TOO_SHORT)
        return evidence if self.is_long_enough else replace(evidence, pass_obstacle=TOO_SHORT)

    def interval(self, values: Values, rounds: list[int], alpha: float) -> tuple[float, float] | None:
        """The interval of the variant's value over the baseline's."""

        def difference(some: list[int]) -> float | None:
            before, after = values(some)
            return None if before is None or after is None else after - before

        if ratios := self._ratios(self._estimated(_log_ratio(values), rounds), alpha):
            return ratios
        # A zero, such as a goodput that was lost, has no logarithm.
        if (found := self._estimated(difference, rounds)) is None:
            return None
        ends = self._ends(found, alpha)
        if before := values(rounds)[0]:
            return max(1 + ends[0] / before, 0), max(1 + ends[1] / before, 0)
        return (1, 1) if ends == (0, 0) else (math.inf, math.inf) if ends[0] > 0 else None

    def add_outlook(self, change: Change, metric: Metric, alpha: float) -> None:
        """Notes on a change that only more load could decide what the rest of the budget can still show."""
        is_open = change.decision == "undecided" and not change.reason and metric.own_key != "score"
        if not (is_open and change.margin_pct is not None and (found := self._log_change(metric))):
            return
        change.pass_chance, change.fail_chance, change.resolvable_pct = foresee(
            *found,
            sign=-1 if metric.better == "higher" else 1,
            margin_pct=change.margin_pct,
            spent_share=self.load_s / self.budget_s,
            last_alpha=self._caution.look_alpha(alpha, 1),
            understatement=self.understatement,
        )

    @property
    def is_long_enough(self) -> bool:
        """Whether there has been enough load to make any decision."""
        return self._has_lasted(MIN_DRIFTING_LOAD_S)

    @property
    def may_show_harm(self) -> bool:
        """Whether there has been enough load to decide on a variant that is clearly worse."""
        return self._has_lasted(MIN_DRIFTING_LOAD_S / 2)

    @property
    def understatement(self) -> float:
        return max(side.understatement for side in self._sides)

    def _has_lasted(self, drifting_s: float) -> bool:
        has_seen_drift = self.is_one_server or self.load_s >= drifting_s
        return self.load_s >= self.budget_s / 2 or (len(self.rounds) >= MIN_ROUNDS and has_seen_drift)

    def _log_change(self, metric: Metric) -> Estimated | None:
        """It is kept, since it is slow to compute, and both the interval and the outlook need it."""
        if metric.key not in self._found:
            self._found[metric.key] = self._estimated(
                _log_ratio(self._values(self._smoothed(metric))), self.rounds
            )
        return self._found[metric.key]

    def _values(self, metric: Metric) -> Values:
        def values(rounds: list[int]) -> tuple[float | None, float | None]:
            before, after = (metric.value(side.measurement.of_rounds(rounds)) for side in self._sides)
            return before, after

        return values

    def _smoothed(self, metric: Metric) -> Metric:
        """A percentile rests on one or two requests. The mean of its neighbours changes alike, with less noise.

        The neighbours narrow as requests add up, and never reach further than halfway to the maximum.
        """
        if not _is_percentile(metric):
            return metric
        statistic, _, name = metric.own_key.removesuffix("_ms").partition("_")
        counting = replace(metric, compute=lambda m: m.statistics_ms(name)["samples"])
        share, samples = PERCENTILES[statistic] / 100, counting.value(self.baseline.measurement) or 1
        reach = min(SMOOTHING_ERRORS * math.sqrt(share * (1 - share) / samples), (1 - share) / 2)

        def compute(measured: Measurement) -> float | None:
            times_ms = measured.latency_ms(name)
            if not len(times_ms := np.sort(times_ms[np.isfinite(times_ms)])):
                return None
            ranks = np.linspace(share - reach, share + reach, 15) * (len(times_ms) - 1)
            return float(np.interp(ranks, np.arange(len(times_ms)), times_ms).mean())

        return replace(metric, compute=compute)

    def _ratios(self, log_change: Estimated | None, alpha: float) -> tuple[float, float] | None:
        if log_change is None:
            return None
        low, high = self._ends(log_change, alpha)
        return math.exp(low), math.exp(high) if high < math.log(MAX_BOUND) else math.inf

    def _ends(self, found: Estimated, alpha: float) -> tuple[float, float]:
        centre, error = found
        width = error.half_width(self._caution.look_alpha(alpha, self.load_s / self.budget_s))
        low, high = centre - width, centre + width
        return min(low, low * self.understatement), max(high, high * self.understatement)

    def _estimated(
        self, estimate: Callable[[list[int]], float | None], rounds: list[int]
    ) -> Estimated | None:
        centre = estimate(rounds)
        error = uncertainty(estimate, rounds, self._caution.drift_prior, self.load_s)
        return None if centre is None or error is None else (centre, error)

    @property
    def _sides(self) -> tuple[Side, Side]:
        return self.baseline, self.variant

    @property
    def _caution(self) -> Caution:
        return ONE_SERVER if self.is_one_server else SEPARATE_SERVERS


def _log_ratio(values: Values) -> Callable[[list[int]], float | None]:
    def log_ratio(rounds: list[int]) -> float | None:
        before, after = values(rounds)
        return math.log(after / before) if before and after and before > 0 < after else None

    return log_ratio


def _is_percentile(metric: Metric) -> bool:
    """Of the requests' latencies. The gaps between chunks are so many that their percentiles need no smoothing."""
    return metric.own_key.partition("_")[0] in PERCENTILES and not metric.key.endswith("_itl_ms")
