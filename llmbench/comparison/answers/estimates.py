"""Statistics over questions. Answers to one question resemble each other, so each question is one sample."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Literal

from llmbench.comparison.intervals import ALPHA
from llmbench.core.distributions import t_quantile

MIN_QUESTIONS = 5
SMALLEST_SHOWN = 0.0001

Decision = Literal["same", "changed", "undecided", "unknown"]
ByQuestion = Mapping[Any, float]


@dataclass(frozen=True)
class Finding:
    decision: Decision
    evidence: str
    """A clause that can follow "its answers changed:"."""
    is_suspect: bool = False
    """It is undecided, but would be `changed` if further answers were like these."""


@dataclass(frozen=True)
class Interval:
    value: float
    low: float
    high: float

    def minus(self, other: "Interval") -> "Interval":
        """The two sides' errors add in squares."""
        value = self.value - other.value
        return Interval(
            value,
            value - math.hypot(self.value - self.low, other.high - other.value),
            value + math.hypot(self.high - self.value, other.value - other.low),
        )


def mean_of_parts(questions: Sequence[Sequence[float]]) -> Interval:
    """The mean of all the questions' values, which are from 0 to 1.

    The interval comes from leaving out one question at a time. It is symmetric in the logarithm, since a few
    questions often hold most of the sum.
    """
    total, count, size = sum(map(sum, questions)), sum(map(len, questions)), len(questions)
    mean = total / count
    if size < 2 or not total:
        return Interval(mean, 0.0, 1.0 if size < 2 else 0.0)
    left_out = [(total - sum(each)) / (count - len(each)) for each in questions]
    centre = fmean(left_out)
    error = math.sqrt((size - 1) * fmean((each - centre) ** 2 for each in left_out))
    factor = math.exp(min(t_quantile(size - 1, 1 - ALPHA / 2) * error / mean, 100))
    return Interval(mean, mean / factor, min(mean * factor, max(mean, 1.0)))


def difference(before: ByQuestion, after: ByQuestion, alpha: float = ALPHA, unseen: float = 2.0) -> Interval:
    """The mean of `after` less that of `before`, for values from 0 to 1. Questions on both sides count as pairs.

    The error allows for `unseen` further questions that differ wholly. Otherwise a few equal pairs would prove that
    all pairs are equal.
    """
    means, size = (fmean(before.values()), fmean(after.values())), min(len(before), len(after))
    value = means[1] - means[0]
    if size < 2:
        return Interval(value, -1.0, 1.0)
    variance = _variance(before, after, means) * size / (size - 1) + unseen / size**2
    half_width = t_quantile(size - 1, 1 - alpha / 2) * math.sqrt(variance)
    return Interval(value, max(value - half_width, -1.0), min(value + half_width, 1.0))


def excess_z(before: ByQuestion, after: ByQuestion) -> float:
    """By how many standard errors `after` is higher, if both sides are really alike.

    This is the sign test where all questions are pairs, and the test of two proportions where none is.
    """
    pooled = fmean([*before.values(), *after.values()])
    variance = _variance(before, after, (pooled, pooled))
    return (fmean(after.values()) - fmean(before.values())) / math.sqrt(variance) if variance > 1e-18 else 0.0


def means_by_question(values: Sequence[tuple[Hashable, float]]) -> ByQuestion:
    grouped: dict[Hashable, list[float]] = {}
    for question, value in values:
        grouped.setdefault(question, []).append(value)
    return {question: fmean(each) for question, each in grouped.items()}


def percent(share: float) -> str:
    """Two significant digits, but never 0% for more than none, or 100% for less than all."""
    if 0 < share < SMALLEST_SHOWN:
        return f"under {SMALLEST_SHOWN:.2%}"
    if 0.995 <= share < 1:
        return f"{min(100 * share, 99.9):.1f}%"
    return f"{100 * share:.{0 if share >= 0.0995 or not share else 1 if share >= 0.00995 else 2}f}%"


def span(low: float, high: float) -> str:
    """An interval in brackets, to follow its estimate. It is left out where both ends read the same."""
    return "" if percent(low) == percent(high) else f" ({percent(low)} to {percent(high)})"


def _variance(before: ByQuestion, after: ByQuestion, centres: tuple[float, float]) -> float:
    """Sums the square of each question's pull on the difference of the means."""

    def pull(side: ByQuestion, centre: float, question: Hashable) -> float:
        return (side.get(question, centre) - centre) / len(side)

    return math.fsum(
        (pull(after, centres[1], each) - pull(before, centres[0], each)) ** 2 for each in {*before, *after}
    )
