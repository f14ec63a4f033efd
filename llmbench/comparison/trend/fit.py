"""Finds where a series of runs stepped or crept.

The logarithms of the values are fitted as a level, some shifts and noise. Shifts are added one at a time,
each where it explains the most. A shift is kept only if noise would rarely explain as much, wherever it was tried.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from llmbench.core.distributions import t_quantile
from llmbench.measure.table import Floats

MIN_FREEDOM = 2
MIN_RUNS = MIN_FREEDOM + 2  # with fewer, no step can be told from noise
MIN_NOISE = 0.001  # equal values must not make every last digit a change
MIN_CREEP_RUNS = 10
CREEP_HANDICAP = 6.0  # a creep has a length to choose as well, so it must fit this much better than a step
MAX_LINGERING = 0.6
MAX_LAG = 12
PATIENCE = 1  # one shift can hide another, so the search tries this many more after the last that paid
ZERO_SHARE = 1e-4  # a zero has no logarithm, and counts as this share of the largest value


class Ratio(NamedTuple):
    estimate: float
    low: float
    high: float

    @property
    def percents(self) -> tuple[float, float, float]:
        return 100 * (self.estimate - 1), 100 * (self.low - 1), 100 * (self.high - 1)

    @property
    def is_shown(self) -> bool:
        """Whether the interval leaves out a ratio of 1."""
        return self.low > 1 + 1e-9 or self.high < 1 - 1e-9


class Shift(NamedTuple):
    """It begins at the run `first`, and is complete at the run `last`. In a step, those are the same run."""

    first: int
    last: int

    @property
    def is_creep(self) -> bool:
        return self.last > self.first


@dataclass(frozen=True, eq=False)
class Fit:
    """A least-squares fit of the logarithms."""

    logs: Floats
    shifts: tuple[Shift, ...]

    @cached_property
    def terms(self) -> Floats:
        """A row for each run: 1 for the level, and then how much of each shift has happened by that run."""
        runs = np.arange(len(self.logs))
        risen = [np.clip((runs - first + 1) / (last - first + 1), 0, 1) for first, last in self.shifts]
        return np.array([np.ones(len(runs)), *risen]).T

    @cached_property
    def levels(self) -> Floats:
        """The fitted logarithm at each run."""
        return self._basis @ (self._basis.T @ self.logs)

    @property
    def freedom(self) -> int:
        return len(self.logs) - 1 - len(self.shifts)

    @cached_property
    def misfit(self) -> float:
        return float(np.square(self.logs - self.levels).sum()) + len(self.logs) * MIN_NOISE**2

    @property
    def noise(self) -> float:
        """The standard deviation of a run's logarithm."""
        return math.sqrt(self.misfit / self.freedom)

    @cached_property
    def lingering(self) -> float:
        """The correlation of a run's noise with the next one's, as when a machine is slow for some days.

        It widens the intervals. Each fitted term hides some of it, so that is added back.
        """
        residuals = self.logs - self.levels
        seen = float(residuals[1:] @ residuals[:-1]) / self.misfit
        return float(np.clip(seen + (1 + len(self.shifts)) / len(self.logs), 0, MAX_LINGERING))

    def size(self, shift: Shift, alpha: float) -> Ratio:
        return self._ratio(np.eye(len(self.shifts) + 1)[1 + self.shifts.index(shift)], alpha)

    def between(self, earlier: int, later: int, alpha: float) -> Ratio:
        """The level at the later run, over that at the earlier one."""
        return self._ratio(self.terms[later] - self.terms[earlier], alpha)

    @property
    def outliers(self) -> list[int]:
        """The runs that have a level to themselves. Not the first or the last, whose level may have lasted longer."""
        starts = {each.first for each in self.shifts if not each.is_creep}
        return sorted(run for run in starts if run + 1 in starts)

    def _ratio(self, weights: Floats, alpha: float) -> Ratio:
        of_runs = weights @ np.linalg.pinv(self.terms)
        centre = float(of_runs @ self.logs)
        lags = np.abs(np.arange(-MAX_LAG, MAX_LAG + 1))
        spread = float(of_runs @ np.convolve(of_runs, self.lingering**lags)[MAX_LAG:-MAX_LAG])
        width = t_quantile(self.freedom, 1 - alpha / 2) * self.noise * math.sqrt(max(spread, 0))
        return Ratio(math.exp(centre), math.exp(centre - width), math.exp(min(centre + width, 700)))

    @cached_property
    def _basis(self) -> Floats:
        return np.asarray(np.linalg.qr(self.terms)[0], np.float64)

    def extensions(self, *, may_creep: bool) -> Iterator["Fit"]:
        """This fit with the best further step, the best further creep, and the best pair of steps out and back."""
        count = len(self.logs)
        # A step's products with the residuals and with the basis are sums over the runs from it on.
        columns = np.column_stack([self.logs - self.levels, self._basis])
        from_on = np.vstack([np.cumsum(columns[::-1], axis=0)[::-1], np.zeros(columns.shape[1])])
        summed = np.cumsum(from_on, axis=0)

        def rising(length: int) -> tuple[float, tuple[Shift, ...]]:
            squares = np.square(np.arange(1, length + 1) / length).sum() + np.arange(count - length)[::-1]
            gain, place = _best((summed[length:count] - summed[: count - length]) / length, squares)
            return gain, (Shift(place + 1, place + length),)

        def passing(length: int) -> tuple[float, tuple[Shift, ...]]:
            gain, place = _best(from_on[1 : count - length] - from_on[1 + length : count], length)
            return gain, (Shift(place + 1, place + 1), Shift(place + 1 + length, place + 1 + length))

        creeps = [rising(length) for length in _lengths(MIN_CREEP_RUNS, count - 1) if may_creep]
        spells = [passing(length) for length in _lengths(1, count - 2)]
        for candidates in ([rising(1)], creeps, spells):
            gain, added = max(candidates, default=(0, ()))
            shifts = tuple(sorted({*self.shifts, *added}))
            if gain and count - 1 - len(shifts) >= MIN_FREEDOM:
                yield Fit(self.logs, shifts)


def fit_series(values: Sequence[float], alpha: float, known_step: int = 0) -> tuple[list[int], Fit]:
    """The places of the runs that are no outliers, and the fit of those runs alone.

    In a series that never changed, the fit has a shift with a chance of about `alpha` or less. The run at
    `known_step` begins a level of its own in any case.
    """
    kept = list(range(len(values)))
    while True:
        step = kept.index(known_step)
        fit = _fit_shifts([values[each] for each in kept], alpha, step)
        if not (outliers := set(fit.outliers) - {step}):
            return kept, fit
        kept = [run for place, run in enumerate(kept) if place not in outliers]


def _fit_shifts(values: Sequence[float], alpha: float, known_step: int) -> Fit:
    logs = np.log(np.maximum(values, ZERO_SHARE * max(values) or 1))
    start = Fit(logs, (Shift(known_step, known_step),) if known_step else ())
    search = _Search(start, alpha, may_creep=True)
    best = search.best()
    if any(each.is_creep for each in best.shifts):
        # Several steps look like a creep at first, and a search that took the creep may never find them.
        return min(best, search.settled(_Search(start, alpha, may_creep=False).best()), key=search.cost)
    return best


@dataclass(frozen=True)
class _Search:
    start: Fit
    """Its shifts stay as they are."""
    alpha: float
    may_creep: bool

    def best(self) -> Fit:
        best, latest, failures = self.start, self.start, 0
        while failures <= PATIENCE and (larger := list(latest.extensions(may_creep=self.may_creep))):
            latest = self.settled(min(larger, key=self.cost))
            best, failures = (latest, 0) if self.cost(latest) < self.cost(best) else (best, failures + 1)
        while smaller := self._reductions(best):
            if self.cost(simpler := self.settled(min(smaller, key=self.cost))) >= self.cost(best):
                break
            best = simpler
        return best

    def settled(self, fit: Fit) -> Fit:
        """Each shift was placed before the later ones were known, so each is placed again."""
        for others in self._reductions(fit):
            for moved in others.extensions(may_creep=self.may_creep):
                if len(moved.shifts) == len(fit.shifts) and self.cost(moved) < self.cost(fit) - 1e-9:
                    return self.settled(moved)
        return fit

    def cost(self, fit: Fit) -> float:
        """Each shift has the price of a t test, with Bonferroni's rule over the places that it could have had."""
        count = len(fit.logs)
        level = 1 - self.alpha / max(count - 1, 1) / 2
        prices = [math.log1p(t_quantile(free, level) ** 2 / free) for free in range(fit.freedom, count - 1)]
        creeps = sum(each.is_creep for each in fit.shifts)
        return count * (math.log(fit.misfit) + sum(prices)) + CREEP_HANDICAP * creeps

    def _reductions(self, fit: Fit) -> list[Fit]:
        movable = (each for each in fit.shifts if each not in self.start.shifts)
        return [Fit(fit.logs, tuple(each for each in fit.shifts if each != left)) for left in movable]


def _best(products: Floats, squares: Floats | int) -> tuple[float, int]:
    """The most that one of some terms lowers the misfit, and that term's place.

    A row has a term's product with the residuals, and then with each vector of the basis.
    """
    unexplained = squares - np.square(products[:, 1:]).sum(axis=1)
    gains = np.square(products[:, 0]) / np.where(unexplained > 1e-6, unexplained, np.inf)
    return float(gains.max()), int(gains.argmax())


def _lengths(shortest: int, longest: int) -> list[int]:
    return (
        sorted({round(each) for each in np.geomspace(shortest, longest, 10)}) if longest >= shortest else []
    )
