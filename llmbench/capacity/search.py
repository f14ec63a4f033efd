"""Chooses the probes of a capacity search.

Short scouts first find a load that holds and one that does not. Longer probes then close in from both sides,
until the interval is as narrow as `search.precision` asks or the budget is spent.
"""

import math
from dataclasses import dataclass, replace

from llmbench.capacity.probe_plan import MIN_SCOUT_S, SCOUT_LATENCIES, ProbePlan
from llmbench.capacity.result import Probe
from llmbench.capacity.state import DEFAULT_BUDGET_S, RECOVERY_REQUESTS, SearchState, rounded
from llmbench.capacity.typical_arrivals import most_typical

GROWTH = 4
FIRST_SCOUT_S = 60.0
MAX_SCOUT_REQUESTS = 4096
MIN_PROBE_S = 5.0
PROBE_LATENCIES = 12  # the first long probe lasts this many latencies, and each later one twice as long
LONG_PROBES = 4  # the budget is shared among at least this many long probes
# The next load is this quantile of the estimate, depending on whether the last probe passed.
QUANTILE_AFTER = {True: 0.65, False: 0.4}
RECHECK_SHARE = 0.7
DRAWS = 200  # each long probe takes the most typical of this many random draws of arrivals
MAX_DRAWN_ARRIVALS = 500_000
SEED_STEP = 1_000_000
# The last probe may pass the default budget by this share, to let its requests finish.
DEFAULT_BUDGET_OVERRUN = 0.1


@dataclass
class CapacitySearch:
    state: SearchState
    seed: int = 0

    def choose(self) -> ProbePlan | None:
        state = self.state
        if state.ending and not state.needs_recheck:
            return None
        if state.ending:
            plan = _recheck(state)
        else:
            load, needs_only_scout = _next_load(state)
            load, latency_s = state.allowed(load), state.latency_s
            plan = (
                _scout(state, load) if needs_only_scout or not latency_s else _probe(state, load, latency_s)
            )
        seed = _typical_seed(self.state, plan, (self.seed + SEED_STEP * len(self.state.probes)) % 2**62)
        deadline_s = _deadline_s(self.state, plan)
        return replace(
            plan, seed=seed, deadline_s=deadline_s, is_closed_loop=self.state.searched.is_closed_loop
        )

    def learn(self, step: ProbePlan, result: Probe) -> None:
        self.state = replace(self.state, probes=(*self.state.probes, result))


def _deadline_s(state: SearchState, plan: ProbePlan) -> float:
    if plan.is_recheck:
        return math.inf
    if state.config.budget_s:
        return state.left_s
    # The default budget is not known before a request has been timed, and it grows to fit a trace's replays.
    if state.latency_s is None or plan.is_whole_trace:
        return math.inf
    return state.left_s + DEFAULT_BUDGET_OVERRUN * state.budget_s


def _next_load(state: SearchState) -> tuple[float, bool]:
    """The load to try next, and whether a scout is enough for it."""
    judged = sorted((each for each in state.probes if each.evidence), key=lambda each: each.load)
    if not judged:
        return state.probes[-1].load / GROWTH if state.probes else state.config.start, True
    lowest, highest, completed = judged[0], judged[-1], _completed_load(state)
    if all(each.passed for each in judged):
        # Until requests overlap, a higher rate shows nothing new.
        overlapping = GROWTH / (highest.latency_s or 1) / (state.searched.rate_per_load or math.inf)
        load = min(max(highest.load * GROWTH, overlapping), highest.load * GROWTH**4)
        return load, highest.load < state.allowed(state.config.max)
    if not state.passed and lowest.load > state.allowed(0):
        if completed:
            return min(lowest.load / 2, 0.7 * completed), True
        return lowest.load / (GROWTH**2 if lowest.cancelled else GROWTH), True
    met, missed, goes_up = state.highest_met, state.lowest_missed, state.probes[-1].passed
    if met and missed and state.is_narrow(state.low, state.high):
        return math.sqrt(met.load * missed.load), False  # only the bracket of single probes is still wide
    load = min(highest.load * GROWTH, *(each.quantile(QUANTILE_AFTER[goes_up]) for each in state.estimates))
    if completed and not any(each.load > 0.8 * completed for each in state.passed):
        load = min(load, 0.9 * completed)
    if state.counts_users:
        load = math.ceil(load) if goes_up else math.floor(load)
        if met and missed and not state.is_bracketed:
            load = min(max(load, met.load + 1), missed.load - 1)
    return load, False


def _completed_load(state: SearchState) -> float | None:
    """What the server completed in the mildest overload, which is a first guess at the capacity."""
    overloaded = [each for each in state.probes if each.queue_growing and each.completed_rate]
    if not overloaded or state.searched.rate_per_load is None:
        return None
    return (min(overloaded, key=lambda each: each.load).completed_rate or 0) / state.searched.rate_per_load


def _scout(state: SearchState, load: float) -> ProbePlan:
    if state.latency_s:
        duration_s = 2 * max(SCOUT_LATENCIES * state.latency_s, MIN_SCOUT_S)
    else:
        duration_s = min(FIRST_SCOUT_S, MAX_SCOUT_REQUESTS / (state.searched.rate_at(load) or 1))
    return ProbePlan(load, None, rounded(duration_s), state.latency_s)


def _probe(state: SearchState, load: float, latency_s: float) -> ProbePlan:
    shortest_s = max(PROBE_LATENCIES * latency_s, MIN_PROBE_S)
    earlier = sum(not each.is_scout and each.duration_s > 0.8 * shortest_s for each in state.probes)
    needed_s = state.needed_requests / (state.searched.rate_at(load) or load / latency_s)
    length_s = min(max(shortest_s * 2**earlier, needed_s), state.budget_s / LONG_PROBES)
    length_s = max(length_s, shortest_s) + state.searched.skip_s
    left_s = state.left_s - 2 * latency_s  # the last requests need time to finish
    if (lap_s := state.searched.lap_s(load)) and (lap_s <= left_s or not state.config.budget_s):
        length_s = min(length_s, left_s, max(shortest_s, DEFAULT_BUDGET_S / LONG_PROBES))
        whole_s = lap_s * max(length_s // lap_s, 1)
        return ProbePlan(load, whole_s, whole_s, latency_s, is_whole_trace=True)
    if left_s < length_s + shortest_s:
        length_s = left_s
    return ProbePlan(load, length_s, rounded(min(2 * length_s, left_s)), latency_s)


def _recheck(state: SearchState) -> ProbePlan:
    """A load that held earlier, for long enough to show whether requests still fail. It may overrun the budget."""
    load, latency_s = (
        state.allowed(RECHECK_SHARE * (state.low or state.passed[0].load)),
        state.latency_s or 1.0,
    )
    needed_s = 2 * RECOVERY_REQUESTS / (state.searched.rate_at(load) or load / latency_s)
    length_s = rounded(min(max(needed_s, MIN_SCOUT_S), DEFAULT_BUDGET_S / LONG_PROBES))
    return ProbePlan(load, length_s, length_s, latency_s, is_recheck=True)


def _typical_seed(state: SearchState, plan: ProbePlan, first_seed: int) -> int:
    draw, rate = state.searched.draw_arrivals, state.searched.rate_at(plan.load)
    if not (draw and rate and plan.length_s and plan.latency_s):
        return first_seed
    count = math.ceil(1.5 * rate * plan.length_s) + 20
    draws = [
        draw(count, rate, first_seed + each) for each in range(min(DRAWS, MAX_DRAWN_ARRIVALS // count + 1))
    ]
    start_s = state.searched.lead_in_s(plan.length_s, plan.latency_s)
    return first_seed + most_typical(draws, start_s, plan.length_s, plan.latency_s, 1 - state.attainment)
