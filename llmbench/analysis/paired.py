"""The evidence from two variants that took turns on the same blocks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from llmbench.analysis.changes import Evidence
from llmbench.analysis.measurement import Measurement
from llmbench.analysis.rounds import half_width, look_alpha
from llmbench.analysis.settling import congestion, settling_s
from llmbench.metrics import Metric
from llmbench.records import Block

# The chance that neighbouring rounds are correlated. The random order nearly rules that out on one server.
ONE_SERVER_DRIFT_PRIOR = 0.01
DRIFT_PRIOR = 0.5
# A decision within the first half of the budget needs this much, or a slow drift could pass for a change.
MIN_ROUNDS = 8
MIN_DRIFTING_LOAD_S = 60.0
# These two come from simulations near capacity, which benchmarks/verdict_accuracy.py repeats.
HARMLESS_CONGESTION = 0.04
CONGESTION_FACTOR = 9.0
MAX_BOUND = 100  # an interval that reaches past this ratio has no useful upper end


@dataclass(frozen=True)
class Side:
    measurement: Measurement
    blocks: Sequence[Block]

    @cached_property
    def understatement(self) -> float:
        """The most by which an open loop's blocks may understate a change. It is 1 where no queue forms.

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
    """Of all the sweep's variants together, as the budget is."""
    budget_s: float

    @cached_property
    def rounds(self) -> list[int]:
        """Those that both sides finished."""
        return sorted({*self.baseline.measurement.rounds} & {*self.variant.measurement.rounds})

    def evidence(self, metric: Metric, alpha: float) -> Evidence | None:
        """None if a side has no value for the metric."""

        def values(rounds: list[int]) -> tuple[float | None, float | None]:
            before, after = (side.measurement.of_rounds(rounds).value(metric) for side in self._sides)
            return before, after

        before, after = values(self.rounds)
        if before is None or after is None:
            return None
        interval, obstacle = self.interval(values, self.rounds, alpha), None
        if interval is None:
            obstacle = "There are too few rounds in which both sides have a value to give an interval."
        elif not self._is_long_enough:
            obstacle = "The comparison has been too short to tell a change from a slow drift."
        return Evidence("paired", before, after, interval, obstacle=obstacle, load_s=self.load_s)

    def interval(
        self,
        values: Callable[[list[int]], tuple[float | None, float | None]],
        rounds: list[int],
        alpha: float,
    ) -> tuple[float, float] | None:
        """Of a ratio. `values` gives the baseline's value and the variant's on any of the rounds."""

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
    def _is_long_enough(self) -> bool:
        has_seen_drift = not self._may_drift or self.load_s >= MIN_DRIFTING_LOAD_S
        return self.load_s >= self.budget_s / 2 or (len(self.rounds) >= MIN_ROUNDS and has_seen_drift)
