"""Turns the state of a capacity search into its result: the capacity, its cost, and the reasons to doubt it."""

import math
from collections.abc import Iterator
from itertools import combinations

import numpy as np

from llmbench.capacity.result import Capacity, Probe, add_costs
from llmbench.capacity.state import SearchState, rounded
from llmbench.core.checks import Check, pooled
from llmbench.core.redaction import quoted
from llmbench.measure.cost import Prices

# After the default budget, an interval up to this many times as wide as search.precision raises no warning.
USUAL_WIDTH = 3
# A server has slowed if it misses a load that it had met and decodes this much more slowly, or if it misses by far a
# load that is lower by this factor. Both are well beyond what a speed that wanders by 10% gives.
SLOWING = 1.6
PLAIN_DROP = 1.8
TARGET_SHARE = 0.98  # a target that was rounded from the window's own rate is not below it


def conclude(state: SearchState, prices: Prices) -> Capacity:
    met, missed, config = state.highest_met, state.lowest_missed, state.config
    result = Capacity(
        search=config.name,
        slo=state.slos.run,
        tenant_slos=dict(state.slos.tenants),
        tenant=config.tenant,
        highest_met=met.load if met else None,
        lowest_missed=missed.load if missed else None,
        target_rate=config.target_rate,
        probes=list(state.probes),
        caveats=_caveats(state),
    )
    loads = [state.capacity, state.low, state.high if state.high < math.inf else None]
    loads = [each and (round if state.counts_users else rounded)(each) for each in loads]
    result.set_interval("capacity", *loads)
    if capacity := result.capacity:
        largest = max(state.passed, key=lambda each: each.requests)
        rates = (each and rounded(_rate_at(state, each) * largest.turns) for each in loads)
        result.set_interval("request_rate", *rates)
        if (trace := state.searched.trace) and not state.searched.keeps_pace:
            result.speedup = rounded(_rate_at(state, capacity) / trace.rate)
        if trace and config.target_rate:
            result.caveats += _low_target(config.target_rate, trace.rate * largest.turns)
        if not result.obstacles:
            add_costs(result, largest, prices)
    return result


def _caveats(state: SearchState) -> list[Check]:
    """The search's own checks, and those of its probes. Those that withhold the sizing come first."""
    slowed = list(_slowdown(state))
    own = [*_failures(state), *slowed, *([] if slowed else _ending_caveats(state)), *_probe_caveats(state)]
    raised = [
        (f"probe {number}", [check for check in probe.checks if _is_fault(check, probe)])
        for number, probe in enumerate(state.probes, 1)
    ]
    return sorted(own + pooled(raised, "probes"), key=lambda each: not each.consequence.stops_sizing)


def _low_target(target_rate: float, window_rate: float) -> Iterator[Check]:
    if target_rate < TARGET_SHARE * window_rate:
        yield Check(
            "target_below_window",
            f"The target of {target_rate:,g} req/s is below the {window_rate:,.3g} req/s of the window that was "
            "measured, so these replicas are not sized for that window's own traffic. If the target is a day's "
            f"mean, set search.target_rate to the peak instead, which is at least {window_rate:,.3g}.",
        )


def _is_fault(check: Check, probe: Probe) -> bool:
    """The search judges a probe's queue, failures and early end itself."""
    is_judged = check.name in ("partial", "queue_growing", "too_many_failures")
    return not is_judged and (probe.passed or not check.consequence.is_overload)


def _slowdown(state: SearchState) -> Iterator[Check]:
    """A short probe can pass above the capacity, so a later miss at a lower load needs more evidence than that."""
    for (first, before), (second, after) in combinations(enumerate(state.probes, 1), 2):
        if not (before.passed and before.evidence and after.evidence) or after.passed or after.partial:
            continue
        drop = before.evidence.least_load / after.evidence.most_load
        slowing = (after.first_tpot_ms or 0) / (before.first_tpot_ms or math.inf)
        is_plain = (
            drop >= PLAIN_DROP and not before.is_scout and (after.attainment or 0) < state.attainment / 2
        )
        if is_plain or (drop >= 1 and slowing >= SLOWING):
            speed = f" Its first requests took {slowing:.1f} times as long for each token." * (
                slowing >= SLOWING
            )
            yield Check(
                "server_slowed",
                f"The server slowed as the search went on: probe {first} met the SLO at {state.config.name} "
                f"{before.load:g}, and probe {second} missed it at {after.load:g}.{speed} Look for a leak, "
                "throttling or other work on its machine, and search again.",
            )
            return


def _rate_at(state: SearchState, load: float) -> float:
    """Conversations a second at a load.

    A closed loop's rate is interpolated between the probes. A probe that missed with failed requests is left out,
    because quick failures inflate its rate.
    """
    if (rate := state.searched.rate_at(load)) is not None:
        return rate
    ordered = sorted(state.probes, key=lambda each: (each.load, each.duration_s))
    rates = {each.load: each.completed_rate or 0 for each in ordered if each.passed or not each.failed}
    return float(np.interp(load, [0, *rates], np.maximum.accumulate([0, *rates.values()])))


def _failures(state: SearchState) -> Iterator[Check]:
    if not state.probes:
        return
    lightest = min(state.probes, key=lambda each: each.load)
    if state.probes[-1].fault:
        yield state.probes[-1].fault
    elif not state.passed and lightest.failed > (1 - state.attainment) * lightest.requests:
        failed, sent = sum(each.failed for each in state.probes), sum(each.requests for each in state.probes)
        yield Check(
            "requests_failed",
            f"{failed:,} of {sent:,} requests failed, mostly with: {quoted(lightest.error)}",
        )
    elif state.passed and (state.failed_without_overload or not state.has_recovered):
        last = (
            state.failed_without_overload or [each for each in state.probes if each.has_too_many_failures][-1]
        )
        why = (
            "which is no overload"
            if state.failed_without_overload
            else "and no later probe showed a recovery"
        )
        yield Check(
            "requests_failed",
            f"{last.failed:,} of {last.requests:,} requests failed at {state.config.name} {last.load:g}, {why}. "
            f"They failed mostly with: {quoted(last.error)}",
        )


def _ending_caveats(state: SearchState) -> Iterator[Check]:
    ending, precision = state.ending, state.config.precision
    is_usual = state.is_bracketed and state.high <= state.low * (1 + USUAL_WIDTH * precision)
    if ending == "no_upper_end":
        yield Check(ending, "Even search.max met the SLO, so the capacity may be higher. Raise search.max.")
    elif ending == "no_lower_end":
        yield Check(
            ending, "Even search.min missed the SLO. That probe's report shows its latencies and errors."
        )
    elif ending in (None, "max_probes") or (ending == "budget" and (state.config.budget_s or not is_usual)):
        why, change = {
            None: ("ended", ""),
            "max_probes": ("ran out of probes", " and a larger search.max_probes"),
            "budget": (f"spent its {state.budget_s:,.0f} s", " and a larger search.budget_s"),
        }[ending]
        yield Check(
            "unfinished",
            f"The search {why} before it reached search.precision={precision:g}. To go on, use llmbench resume with "
            f"the search's folder{change}.",
        )


def _probe_caveats(state: SearchState) -> Iterator[Check]:
    searched, name = state.searched, state.config.name
    if met := state.highest_met:
        if (count := state.met_requests) < state.needed_requests:
            yield Check(
                "too_few_requests",
                f"The probes near {name} {met.load:g} had too few requests: {count:,}, where it takes "
                f"{state.needed_requests:,} to show the SLO's attainment. Raise search.budget_s.",
            )
        if searched.trace and not any(
            each.evidence and each.evidence.is_whole_trace for each in state.passed
        ):
            yield Check(
                "part_of_trace",
                "No probe that met the SLO had time to replay the whole trace, so the interval allows for busier "
                "parts than were sent. Raise search.budget_s, or choose a part with workload.start_s and "
                "workload.duration_s.",
            )
        if searched.other_traces:
            yield Check(
                "part_of_trace",
                f"The probes may have replayed only the start of the trace of {', '.join(searched.other_traces)}. "
                "Choose its busiest part with start_s and duration_s.",
            )
        if state.counts_users and (met.max_in_flight or met.load) < met.load:
            message = f"The probe at {name} {met.load:g} never had more than {met.max_in_flight} requests in flight."
            yield Check("load_not_reached", message)
    if (missed := state.lowest_missed) and missed.client_limit:
        yield Check(
            "client_bound",
            f"In the probe at {name} {missed.load:g}, the client held requests back, so the server may sustain more. "
            "That probe's report says why.",
        )
