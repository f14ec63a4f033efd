"""Chooses the rounds of a paired comparison: how long their blocks are, in which order, and when to stop."""

import math
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from statistics import median_low

from llmbench.comparison.blocks import (
    CountedShape,
    OpenBlock,
    Shape,
    TimedShape,
    arrival_rate,
    is_timed,
    users,
)
from llmbench.comparison.settling import settling_s
from llmbench.core.errors import UserError
from llmbench.core.plan import Plan
from llmbench.measure.measurement import measure_records

MIN_BLOCK_S = 0.5  # shorter blocks would cancel more drift, but starting each one takes time too
MAX_PAUSE_SHARE = 0.125  # of a block's length
MIN_PAUSES = 4  # the first ones hold a warm-up, and say little
MIN_ARRIVALS = 4  # an open loop's window is long enough for this many arrivals, on average
# A block is padded if its users are busy for less than this share of it, since idle users make the others faster.
MIN_BUSY_SHARE = 0.9
MIN_ROUNDS = 8  # blocks are kept short enough for the budget to hold this many rounds
LEAD_IN_MARGIN = 1.2
LONG_ROUND_FACTOR = (
    1.25  # before a deadline, a round begins only if it could take this much longer than the last
)
# A look analyses all the rounds so far. The next one comes when the load has grown by this factor, so all looks
# together cost about eight times the last one, however many rounds there are.
LOOK_GROWTH = 1.15
# The next blocks' shape is fitted to at most this many of the latest blocks and records.
RECENT_BLOCKS = 32
RECENT_RECORDS = 5000


@dataclass(frozen=True)
class Round:
    number: int
    order: list[int]
    """The variants' job numbers, in the order in which they get the block."""
    shape: Shape
    is_pilot: bool
    """The first round is a pilot, which only shows how long requests take. Its records are not saved."""


@dataclass
class Budget:
    """In seconds of load, for all variants together."""

    asked_s: float
    spent_s: float = 0.0
    last_round_s: float = 0.0
    time_left_s: Callable[[], float] | None = None
    """By the clock, if the command has a deadline."""
    total_s: float = field(init=False)
    """The load that was asked for, or as much of it as fits before the deadline."""

    def __post_init__(self) -> None:
        self.time_afresh()

    def time_afresh(self) -> None:
        """Forgets the pace so far. The pilot holds the warm-up and the first questions, which never come again."""
        self._first_spent_s = self.spent_s
        self._first_left_s = self.time_left_s() if self.time_left_s else 0.0
        self.fit_to_clock()

    @property
    def fits_another_round(self) -> bool:
        room = 1 if self.time_left_s is None else LONG_ROUND_FACTOR
        return self.spent_s + room * self.last_round_s < self.total_s + 1e-9 and self.spent_s < self.total_s

    def fit_to_clock(self) -> None:
        """The time that is left is taken to hold as large a share of load as the time so far did."""
        self.total_s = self.asked_s
        if self.time_left_s is not None:
            left_s = self.time_left_s()
            sent_s, taken_s = self.spent_s - self._first_spent_s, self._first_left_s - left_s
            share = min(sent_s / taken_s, 1) if sent_s and taken_s > 0 else 1
            self.total_s = min(self.asked_s, self.spent_s + share * max(left_s, 0))


@dataclass
class PairedStudy:
    plans: Mapping[int, Plan]
    budget: Budget
    look: Callable[[], bool]
    """Compares the variants on the rounds so far, and returns whether every deciding metric has a decision."""
    random: Random
    shares_prefixes: bool = False
    relaunches: bool = False
    """Whether each block needs a new launch of its engine. If so, the blocks are few and long."""
    next_round: int = 0
    _shape: Shape | None = None
    _looked_at_s: float = 0.0
    _is_decided: bool = False
    _recent: dict[int, deque[OpenBlock]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if len({is_timed(plan) for plan in self.plans.values()}) > 1:
            raise UserError(
                "verdict=paired can't give the same block to an open loop and to a closed one. Give every "
                "variant a rate, or none of them"
            )

    def choose(self) -> Round | None:
        self.budget.fit_to_clock()
        if self._is_decided or not self.budget.fits_another_round:
            return None
        order = self.random.sample(list(self.plans), len(self.plans))
        shape = self._shape or self._pilot_shape()
        if isinstance(shape, TimedShape) and shape.background_rate:
            # A closed-loop tenant comes in waves, and a fixed lead-in would always show the same part of a wave.
            lead_in_s = shape.lead_in_s * self.random.uniform(1, 2)
            shape = TimedShape(lead_in_s, shape.window_s, shape.background_rate)
        return Round(self.next_round, order, shape, is_pilot=self._shape is None)

    def learn(self, step: Round, blocks: Mapping[int, OpenBlock]) -> None:
        round_s = sum(block.load_s for block in blocks.values())
        self.budget.spent_s += round_s
        self.budget.last_round_s = 0.0 if step.is_pilot else round_s
        for variant, block in blocks.items():
            recent = self._recent.setdefault(variant, deque(maxlen=RECENT_BLOCKS))
            recent.append(block)
            while len(recent) > 1 and sum(len(each.records) for each in recent) > RECENT_RECORDS:
                recent.popleft()
        if step.is_pilot:
            self.budget.time_afresh()
            self._shape = self._fitted_shape(step.shape)
            self._recent.clear()
            return
        self.next_round = step.number + 1
        if self.budget.spent_s >= LOOK_GROWTH * self._looked_at_s:
            self._looked_at_s, self._is_decided = self.budget.spent_s, self.look()
            self._shape = self._fitted_shape(step.shape)

    @property
    def _longest_block_s(self) -> float:
        return self.budget.total_s / len(self.plans) / MIN_ROUNDS

    @property
    def _shortest_block_s(self) -> float:
        """A distant server, a slow reset of its cache or several workers lengthen each pause, and so the blocks."""
        pauses_s = [each.pause_s for blocks in self._recent.values() for each in blocks]
        wanted_s = max(
            MIN_BLOCK_S, (median_low(pauses_s) if len(pauses_s) >= MIN_PAUSES else 0) / MAX_PAUSE_SHARE
        )
        return self._longest_block_s if self.relaunches else min(wanted_s, self._longest_block_s)

    def _pilot_shape(self) -> Shape:
        if not any(map(is_timed, self.plans.values())):
            return CountedShape(max(map(users, self.plans.values())), is_padded=False)
        return TimedShape(0.0, self._shortest_window_s(MIN_BLOCK_S))

    def _fitted_shape(self, last: Shape) -> Shape:
        return self._counted_shape(last) if isinstance(last, CountedShape) else self._timed_shape()

    def _counted_shape(self, last: CountedShape) -> CountedShape:
        wave = max(map(users, self.plans.values()))
        if any(len(plan.conversations) <= users(plan) > 1 for plan in self.plans.values()):
            return CountedShape(wave, is_padded=False)  # a whole run would be a single wave too
        is_padded, wave_s = last.is_padded or self.shares_prefixes, 0.0
        for blocks in self._recent.values():
            busy_s = sum(each.busy_s for each in blocks)
            is_padded |= busy_s < MIN_BUSY_SHARE * sum(each.load_s for each in blocks)
            wave_s = max(wave_s, busy_s * wave / sum(len(each.measured) for each in blocks))
        waves = max(round(self._shortest_block_s / wave_s), 1) if wave_s else 1
        return CountedShape(wave * waves, is_padded)

    def _timed_shape(self) -> TimedShape:
        needed_s, background_rate = 0.0, 0.0
        for variant, blocks in self._recent.items():
            records = [record for block in blocks for record in block.measured_records]
            window_s = sum(each.shape.window_s for each in blocks if isinstance(each.shape, TimedShape))
            if records:
                needed_s = max(needed_s, settling_s(measure_records(records, {}), window_s))
            if not self.plans[variant].is_open_loop:
                most = max(Counter(record.tenant for record in blocks[-1].records).values(), default=1)
                background_rate = max(background_rate, 2 * most / (blocks[-1].load_s or math.inf))
        lead_in_s = min(LEAD_IN_MARGIN * needed_s, self._longest_block_s / 2)
        window_s = max(lead_in_s, self._shortest_window_s(self._shortest_block_s - lead_in_s))
        return TimedShape(lead_in_s, window_s, background_rate)

    def _shortest_window_s(self, at_least_s: float) -> float:
        rates: Sequence[float] = [rate for plan in self.plans.values() if (rate := arrival_rate(plan))]
        return max(at_least_s, min(MIN_ARRIVALS / min(rates, default=math.inf), self._longest_block_s))
