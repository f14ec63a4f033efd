"""How far a model's output moved: its token probabilities, its vectors or its ranking."""

import math
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, combinations
from statistics import fmean

from llmbench.comparison.answers.estimates import (
    MIN_QUESTIONS,
    ByQuestion,
    Finding,
    Interval,
    excess_z,
    mean_of_parts,
    percent,
    span,
)
from llmbench.comparison.answers.pairs import Prompt
from llmbench.core.records import Position, Record

UPSET = 0.5  # a position at which more than this moved was no near tie
CLEAR_Z = 2.0
NO_FLOOR = Interval(0.0, 0.0, 0.0)

Distances = Callable[[Record, Record], list[float] | None]


def moved_probability(one: Mapping[str, float], other: Mapping[str, float]) -> float:
    """The total variation distance, with all unlisted tokens as one more entry.

    A token that only one side lists gets the highest probability that the other's list leaves for it. The
    distance is therefore never overstated because a token slipped from tenth place to eleventh.
    """
    first, second = _filled(one, other), _filled(other, one)
    gaps = [first[token] - second[token] for token in first]
    return min((math.fsum(map(abs, gaps)) + abs(math.fsum(gaps))) / 2, 1.0)


def _filled(top: Mapping[str, float], other: Mapping[str, float]) -> dict[str, float]:
    lowest, rest = min(top.values()), max(1 - sum(top.values()), 0)
    missing = {token: min(probability, lowest) for token, probability in other.items() if token not in top}
    scale = min(rest / wanted, 1) if (wanted := sum(missing.values())) else 0
    return {**top, **{token: scale * probability for token, probability in missing.items()}}


def token_distances(one: Record, other: Record) -> list[float] | None:
    """Both sides have the same context up to and including their first different token."""
    distances = []
    for first, second in zip(one.positions or (), other.positions or (), strict=False):
        has_parted = first.token != second.token
        if first.top and second.top and not (has_parted and (_is_joined(first) or _is_joined(second))):
            distances.append(moved_probability(first.top, second.top))
        if has_parted:
            break
    return distances or None


def _is_joined(position: Position) -> bool:
    """llama.cpp joins the tokens of one character, and gives only the last one's probabilities."""
    return not position.token.isascii() and position.token not in position.top


def vector_distances(one: Record, other: Record) -> list[float] | None:
    """The distance between two vectors of length 1, up to 1. A distance of 5% is a cosine of 0.99875."""
    pairs = zip(map(_unit, one.vectors or ()), map(_unit, other.vectors or ()), strict=False)
    return [min(1.0, math.dist(a, b)) if len(a) == len(b) else 1.0 for a, b in pairs] or None


def _unit(sample: bytes) -> list[float]:
    components = struct.unpack_from(f"<{len(sample) // 2}e", sample)
    length = math.hypot(*components)
    return [each / length if 0 < length < math.inf else 0.0 for each in components]


def rank_distances(one: Record, other: Record) -> list[float] | None:
    """The share of pairs of documents that swapped. A document that a side does not list ranks last there."""
    first, second = ({index: rank for rank, index in enumerate(each.ranking or ())} for each in (one, other))
    swaps = [
        (first.get(a, len(first)) - first.get(b, len(first)))
        * (second.get(a, len(second)) - second.get(b, len(second)))
        < 0
        for a, b in combinations(first | second, 2)
    ]
    is_listed = first and second
    return [fmean(swaps) if swaps else 0.0] if is_listed else None


WORDING: dict[Distances, str] = {
    token_distances: "{} of token probability moved",
    vector_distances: "its vectors moved by {} of their length",
    rank_distances: "{} of the pairs of documents swapped places",
}


@dataclass(frozen=True)
class Shift:
    distances: Distances
    across: dict[int, list[list[float]]]
    """For each prompt, the distances of each pair of the baseline's answer and the variant's."""
    within: dict[int, list[list[float]]]
    """The same, for the pairs of the baseline's own answers."""

    @classmethod
    def measure(cls, prompts: Sequence[Prompt], distances: Distances) -> "Shift | None":
        across = {at: found for at, each in enumerate(prompts) if (found := each.across(distances))}
        within = {at: found for at in across if (found := prompts[at].within(distances))}
        return cls(distances, across, within) if across else None

    @property
    def size(self) -> Interval:
        return _mean(self.across)

    @property
    def floor(self) -> Interval | None:
        """How far the baseline moves from itself."""
        return _mean(self.within) if len(self.within) > 1 else None

    @property
    def rounding(self) -> float:
        """An upper bound on the mean shift without the upsets, which says how often near ties may flip."""
        calm = [[each for each in chain(*pairs) if each <= UPSET] for pairs in self.across.values()]
        return mean_of_parts(list(filter(None, calm))).high if any(calm) else 0.0

    def judge(self, margin: float) -> Finding:
        size, floor = self.size, self.floor
        evidence = WORDING[self.distances].format(percent(size.value))
        if len(self.across) < MIN_QUESTIONS:
            return Finding(
                "undecided", f"{evidence}, but in fewer than {MIN_QUESTIONS} answers", size.value > margin
            )
        evidence += span(size.low, size.high)
        if floor is not None:
            evidence += f", against {percent(floor.value)} between two runs of the baseline"
        excess = size.minus(floor or NO_FLOOR)
        if excess.low > margin:
            return Finding("changed", evidence)
        # An answer that is wholly replaced adds only one position to the mean, so upsets are also counted by answer.
        upsets, own_upsets = _upsets(self.across), _upsets(self.within) or dict.fromkeys(self.across, 0.0)
        if fmean(upsets.values()) - fmean(own_upsets.values()) > margin:
            evidence += f", and {percent(fmean(upsets.values()))} of the answers moved sharply"
            if excess_z(own_upsets, upsets) > CLEAR_Z:
                return Finding("changed", evidence)
            return Finding("undecided", evidence, is_suspect=True)
        if excess.high <= margin:
            return Finding("same", evidence)
        evidence += f", which may be more or less than the margin of {100 * margin:g}%"
        return Finding("undecided", evidence, is_suspect=excess.value > margin)


def _mean(by_prompt: dict[int, list[list[float]]]) -> Interval:
    return mean_of_parts([list(chain(*pairs)) for pairs in by_prompt.values()])


def _upsets(by_prompt: dict[int, list[list[float]]]) -> ByQuestion:
    return {at: fmean(max(each) > UPSET for each in pairs) for at, pairs in by_prompt.items()}


def have_one_tokenizer(prompts: Sequence[Prompt]) -> bool:
    """Another chat template adds the same number of tokens to most prompts, and another tokenizer does not."""
    counts = [(each.baseline[0].prompt_tokens, each.variant[0].prompt_tokens) for each in prompts]
    offsets = [after - before for before, after in counts if before and after]
    return len(offsets) < MIN_QUESTIONS or 2 * max(map(offsets.count, set(offsets))) > len(offsets)
