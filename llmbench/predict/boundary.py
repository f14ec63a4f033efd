"""Finds where a simulated server stops keeping its SLO. A simulation has no noise of its own, so bisection will do."""

import math
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Boundary:
    """Two neighbouring values of the searched key. One is None where the axis ended first."""

    met: float | None
    missed: float | None


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    is_whole: bool
    is_load: bool
    """Whether a higher value is harder to serve. More replicas are easier."""

    def allowed(self, value: float) -> float:
        if self.is_whole:
            return max(min(round(value), math.floor(self.high)), math.ceil(self.low))
        return max(min(float(f"{value:.4g}"), self.high), self.low)

    def find(self, holds: Callable[[float], bool], start: float, stride: float, precision: float) -> Boundary:
        """Walks from `start` in growing strides until the outcome changes, and then halves the gap."""
        ends: dict[bool, float] = {}
        value = self.allowed(start)
        while True:
            ends[is_met := holds(value)] = value
            if len(ends) == 2:
                low, high = sorted(ends.values())
                value = self.allowed(math.sqrt(low * high))
                if high <= low * (1 + precision) or value in (low, high):
                    break
            else:
                value, stride = self._stepped(value, stride, is_up=is_met == self.is_load), min(stride**2, 4)
                if value == ends[is_met]:
                    break
        return Boundary(ends.get(True), ends.get(False))

    def _stepped(self, value: float, stride: float, *, is_up: bool) -> float:
        step = max(value * (stride - 1 if is_up else 1 - 1 / stride), self.is_whole)
        return self.allowed(value + step if is_up else value - step)
