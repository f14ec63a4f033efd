"""The evidence from two variants that took turns on the same blocks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from llmbench.comparison.changes import Evidence
from llmbench.comparison.rounds import half_width, look_alpha
from llmbench.comparison.settling import congestion, settling_s
from llmbench.core.records import Block
from llmbench.measure.measurement import Measurement
from llmbench.measure.metrics import Metric

# The prior chance that neighbouring rounds are correlated. On one server the random order nearly rules that out.
ONE_SERVER_DRIFT_PRIOR = 0.01
DRIFT_PRIOR = 0.5
# Before half of the budget is spent, a decision needs this many rounds and, on separate engines, this much load.
# With less, a slow drift could be taken for a change.
MIN_ROUNDS = 8
MIN_DRIFTING_LOAD_S = 60.0
# How congestion widens an open loop's interval. Both were fitted to the scenarios of benchmarks/verdict_accuracy.py.
HARMLESS_CONGESTION = 0.04
CONGESTION_FACTOR = 12.0
MAX_BOUND = 100  # an interval that reaches past this ratio has no useful upper end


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
        backlog = 1 + CONGESTION_FACTOR * (congestion(self.measurement) - HARMLESS_CONGESTION)
        return max(settling_s(self.measurement, window_s) / lead_in_s, backlog, 1.0)


@dataclass(frozen=True)
class Pairing:
    baseline: Side
    variant: Side
    is_one_server: bool
    load_s: float
    """The seconds of load that all the sweep's variants have had together."""
    budget_s: float

    @cached_property
    def rounds(self) -> list[int]:
        """The numbers of the rounds that both sides finished."""
        return sorted({*self.baseline.measurement.rounds} & {*self.variant.measurement.rounds})

    def evidence(self, metric: Metric, alpha: float) -> Evidence | None:
        """None if a side has no value for the metric."""

        def values(rounds: list[int]) -> tuple[float | None, float | None]:
            before, after = (metric.value(side.measurement.of_rounds(rounds)) for side in self._sides)
            return before, after

        before, after = values(self.rounds)
        if before is None or after is None:
            return None
        interval, obstacle = self.interval(values, self.rounds, alpha), None
        if interval is None:
            obstacle = "There are too few rounds in which both sides have a value to give an interval."
        elif not self.is_long_enough:
            obstacle = "The comparison has been too short to tell a change from a slow drift."
        return Evidence("paired", before, after, interval, obstacle=obstacle, load_s=self.load_s)

    def interval(
        self,
        values: Callable[[list[int]], tuple[float | None, float | None]],
        rounds: list[int],
        alpha: float,
    ) -> tuple[float, float] | None:
        """The interval of the variant's value over the baseline's. `values` gives both, for any set of rounds."""

        def log_ratio(some: list[int]) -> float | None:
            before, after = values(some)
            return math.log(after / before) if before and after and before > 0 < after else None

        def difference(some: list[int]) -> float | None:
            before, after = values(some)
            return None if before is None or after is None else after - before

        alpha = look_alpha(alpha, self.load_s / self.budget_s)
        if ends := self._ends(log_ratio, rounds, alpha):
            return math.exp(ends[0]), math.exp(ends[1]) if ends[1] < math.log(MAX_BOUND) else math.inf
        # A zero, such as a goodput that was lost, has no logarithm.
        if (ends := self._ends(difference, rounds, alpha)) is None:
            return None
        if before := values(rounds)[0]:
            return max(1 + ends[0] / before, 0), max(1 + ends[1] / before, 0)
        return (1, 1) if ends == (0, 0) else (math.inf, math.inf) if ends[0] > 0 else None

    def _ends(
        self, estimate: Callable[[list[int]], float | None], rounds: list[int], alpha: float
    ) -> tuple[float, float] | None:
        width = half_width(
            estimate, rounds, alpha, DRIFT_PRIOR if self._may_drift else ONE_SERVER_DRIFT_PRIOR
        )
        if width is None or (centre := estimate(rounds)) is None:
            return None
        low, high = centre - width, centre + width
        return min(low, low * self.understatement), max(high, high * self.understatement)

    @property
    def understatement(self) -> float:
        return max(side.understatement for side in self._sides)

    @property
    def _sides(self) -> tuple[Side, Side]:
        return self.baseline, self.variant

    @property
    def _may_drift(self) -> bool:
        return not self.is_one_server

    @property
    def is_long_enough(self) -> bool:
        """Whether there has been enough load to make a decision."""
        has_seen_drift = not self._may_drift or self.load_s >= MIN_DRIFTING_LOAD_S
        return self.load_s >= self.budget_s / 2 or (len(self.rounds) >= MIN_ROUNDS and has_seen_drift)
