"""Reads from a probe's records what it offered, whether its queue grew, and how often it missed the SLO."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from msgspec.structs import replace

from llmbench.capacity.probe_plan import STRETCHES, ProbePlan
from llmbench.capacity.result import Misses, Probe, ProbeEvidence, Stretch
from llmbench.capacity.searched_load import SearchedLoad
from llmbench.measure.measurement import Measurement
from llmbench.measure.table import Floats, Mask

FEW_ARRIVALS = 30
FIRST_FEW = 8
BACKLOG_LATENCIES = 2
BACKLOG_SHARE = 1 / 3  # a backlog must last this share of the probe, since a stable queue also grows at times
MIN_BACKLOG_GROWTH = 0.02  # as a share of the arrivals
TRUSTED_OVERLOAD = 1.5  # at a greater overload, a server may thrash and complete less than it could sustain


@dataclass(frozen=True)
class _Flow:
    """Requests, or whole conversations, in order of arrival."""

    begun_s: Floats
    ended_s: Floats
    """Infinite for a request that the search cancelled."""

    def arrived(self, start_s: float, end_s: float) -> int:
        return int(np.count_nonzero((self.begun_s > start_s) & (self.begun_s <= end_s)))

    def completed(self, start_s: float, end_s: float) -> int:
        return int(np.count_nonzero((self.ended_s > start_s) & (self.ended_s <= end_s)))

    def finished_of(self, start_s: float, end_s: float) -> Mask:
        return (self.begun_s >= start_s) & (self.begun_s <= end_s) & np.isfinite(self.ended_s)

    def mean_time_s(self, first: int | None = None) -> float:
        times_s = self.ended_s - self.begun_s
        times_s = times_s[np.isfinite(times_s)][:first]
        return float(times_s.mean() if len(times_s) else self.begun_s[-1])


@dataclass(frozen=True)
class _Requests(_Flow):
    waited_s: Floats
    """The wait for the first token, or for the end of a reply that has no tokens."""
    missed: Mask


def judge_probe(plan: ProbePlan, searched: SearchedLoad, measured: Measurement) -> Probe:
    table = measured.requests
    was_cut = table.has("status", "cancelled") & np.isfinite(table["ended_s"])
    probe = Probe(plan.load, False, len(table), is_scout=plan.length_s is None, is_recheck=plan.is_recheck)
    if was_cut.all():
        return probe
    conversations, tenants = _flows(measured, was_cut, searched.tenants)
    end_s, own_latency_s = float(conversations.begun_s[-1]), conversations.mean_time_s()
    latency_s = max(each.mean_time_s() for each in (conversations, *tenants.values()))
    first_latency_s = max(each.mean_time_s(FIRST_FEW) for each in (conversations, *tenants.values()))
    start_s = searched.lead_in_s(end_s, latency_s)
    stopped_s = float(np.nanmax(table["ended_s"]))
    backlog = min(filter(None, (_backlog(each, end_s, stopped_s) for each in tenants.values())), default=None)

    is_steady = not backlog and not plan.is_whole_trace and conversations.finished_of(start_s, end_s).any()
    window_s = (start_s, end_s) if is_steady else (0.0, math.inf)
    slos = {name: measured.slos.for_tenant(name or None) for name in tenants}
    misses = {name: _misses(each, *window_s, slos[name].attainment) for name, each in tenants.items()}
    offered, least, most = _loads(plan.load, searched, conversations, start_s, end_s)
    in_flight = len(conversations.begun_s) * (min(own_latency_s / end_s, 1) if end_s else 1)
    evidence = ProbeEvidence(misses=misses, least_load=least, most_load=most, in_flight=in_flight)
    if plan.is_whole_trace and searched.trace:
        evidence = _of_trace(evidence, plan.load, searched.laps(len(conversations.begun_s), plan.load))
    if backlog:
        evidence = _overloaded(evidence, searched, conversations, *backlog)
    elif searched.is_closed_loop and was_cut.any() and not is_steady:
        evidence = replace(evidence, least_load=0.0)  # only the users at the head of the queue were answered
    if plan.length_s:
        stretches = _stretches(plan.load, searched, measured, conversations, start_s, end_s)
        evidence = replace(evidence, stretches=list(stretches))

    if searched.is_closed_loop:
        completed_rate = plan.load / own_latency_s if own_latency_s else None  # by Little's law
    else:
        since_s, until_s = backlog or (start_s, end_s)
        completed_rate = conversations.completed(since_s, until_s) / (until_s - since_s) if until_s else None
    judged = sum(each.requests for each in misses.values())
    own = rows if (rows := table.has("tenant", *searched.tenants)).any() else np.ones(len(table), bool)
    finished = max(int(np.count_nonzero(own & ~was_cut)), 1)
    tpot_ms = measured.latency_ms("tpot")[np.argsort(table["scheduled_s"])][:FIRST_FEW]
    tpot_ms = tpot_ms[tpot_ms > 0]
    counts = [each for key in ("prompt_tokens", "output_tokens") if (each := measured.known(key)).any()]
    bill = measured.prices.bill(None, table.select(~was_cut), np.ones(np.count_nonzero(~was_cut)))
    errors = [2 * each.std() / each.mean() / math.sqrt(len(each)) for each in counts]
    return replace(
        probe,
        slo_met=_is_met(misses),
        attainment=1 - sum(each.missed for each in misses.values()) / judged if judged else None,
        queue_growing=bool(backlog),
        offered_load=plan.load if evidence.is_whole_trace else offered,
        duration_s=end_s,
        latency_s=first_latency_s if backlog else latency_s,
        first_latency_s=first_latency_s,
        completed_rate=completed_rate,
        input_tokens=(tokens := measured.total("prompt_tokens")) and tokens / finished,
        output_tokens=(tokens := measured.total("output_tokens")) and tokens / finished,
        usd_per_request=(usd := bill.usd) and usd / finished,
        cost_unknown=bill.unknown,
        tokens_error=float(max(errors, default=0)),
        turns=int(own.sum()) / len(conversations.begun_s),
        failed=int(np.count_nonzero(table.failed & ~was_cut)),
        cancelled=int(np.count_nonzero(was_cut)),
        evidence=evidence,
        judged_s=(start_s, end_s) if is_steady else (0.0, stopped_s),
        first_tpot_ms=float(np.median(tpot_ms)) if len(tpot_ms) else None,
    )


def _flows(measured: Measurement, was_cut: Mask, own: Collection[str]) -> tuple[_Flow, dict[str, _Requests]]:
    """The conversations that make up the searched load, and every tenant's requests."""
    table = measured.requests
    names, conversation = np.unique(table["conversation"], return_inverse=True)
    ended_s = np.where(was_cut, np.inf, table["ended_s"])
    first_s, last_s = np.full(len(names), np.inf), np.zeros(len(names))
    np.fmin.at(first_s, conversation, table["scheduled_s"])
    np.fmax.at(last_s, conversation, ended_s)
    counted = np.unique(conversation[rows] if (rows := table.has("tenant", *own)).any() else conversation)
    counted = counted[np.argsort(first_s[counted], kind="stable")]

    # A turn that was never sent, because an earlier one failed, has no times of its own.
    begun_s = np.where(np.isnan(table["scheduled_s"]), last_s[conversation], table["scheduled_s"])
    ended_s = np.fmax(ended_s, begun_s)
    waited_s = np.fmin(table["sent_s"] + table["ttft_ms"] / 1000, ended_s) - begun_s
    order, tenants = np.argsort(begun_s, kind="stable"), {}
    missed = measured.bad | measured.unjudged | table.failed
    counts = ~table.has("status", "gave_up") | missed
    for name in measured.slos.tenants or [""]:
        if len(own_rows := order[(counts & (table.has("tenant", name) if name else True))[order]]):
            tenants[name] = _Requests(
                begun_s[own_rows], ended_s[own_rows], waited_s[own_rows], missed[own_rows]
            )
    return _Flow(first_s[counted], last_s[counted]), tenants


def _backlog(requests: _Requests, end_s: float, stopped_s: float) -> tuple[float, float] | None:
    """From when to when the server had a queue, if that queue grew until the last request was sent."""
    first_waits_s, latency_s = np.sort(requests.waited_s[:FIRST_FEW]), requests.mean_time_s(FIRST_FEW)
    had_no_queue = requests.waited_s < first_waits_s[len(first_waits_s) // 4] + latency_s / 2
    in_time = requests.begun_s <= end_s
    since_s = float(requests.begun_s[had_no_queue & in_time].max(initial=0))
    last_start_s = float((requests.begun_s + requests.waited_s)[in_time].max(initial=0))
    until_s, arrived = max(min(last_start_s - latency_s, stopped_s), end_s), requests.arrived(since_s, end_s)
    is_lasting = (
        until_s - since_s >= BACKLOG_LATENCIES * latency_s and end_s - since_s >= BACKLOG_SHARE * end_s
    )
    has_grown = arrived - requests.completed(since_s, end_s) > 2 + MIN_BACKLOG_GROWTH * arrived
    return (max(since_s, latency_s), until_s) if is_lasting and has_grown else None


def _stretches(
    load: float,
    searched: SearchedLoad,
    measured: Measurement,
    conversations: _Flow,
    start_s: float,
    end_s: float,
) -> Iterator[Stretch]:
    begun_s, tpot_ms = measured.requests["scheduled_s"], measured.latency_ms("tpot")
    for since_s, until_s in pairwise(np.linspace(start_s, end_s, STRETCHES + 1).tolist()):
        known_ms = tpot_ms[(begun_s > since_s) & (begun_s <= until_s) & (tpot_ms > 0)]
        if len(known_ms) and (arrived := conversations.arrived(since_s, until_s)):
            rate_per_load = searched.rate_per_load
            offered = arrived / (until_s - since_s) / rate_per_load if rate_per_load else load
            yield Stretch(len(known_ms), round(offered, 4), round(float(np.median(known_ms)), 4))


def _misses(requests: _Requests, start_s: float, end_s: float, attainment: float) -> Misses:
    rows = requests.finished_of(start_s, end_s)
    begun_s, missed = requests.begun_s[rows], requests.missed[rows]
    counts, edges = np.histogram(begun_s, STRETCHES)
    surplus = np.histogram(begun_s[missed], edges)[0] - counts * (missed.mean() if len(missed) else 0)
    scatter = float(surplus @ surplus) * STRETCHES / (STRETCHES - 1)
    return Misses(len(missed), int(missed.sum()), round(1 - attainment, 12), scatter)


def _is_met(misses: dict[str, Misses]) -> bool:
    judged = [each for each in misses.values() if each.requests]
    return bool(judged) and all(each.missed / each.requests <= each.allowed_share for each in judged)


def _loads(
    load: float, searched: SearchedLoad, conversations: _Flow, start_s: float, end_s: float
) -> tuple[float, float, float]:
    """The load that was offered, and the least and the most that the probe can stand for."""
    arrived = conversations.arrived(start_s, end_s)
    if (rate := searched.rate_at(load)) is None or not arrived:
        return load, 0.0 if searched.trace else load, load
    least = most = offered = load * arrived / (end_s - start_s) / rate
    if searched.trace and (lap_s := searched.lap_s(load)):
        of_busiest, of_usual = searched.trace.compare_start(end_s / lap_s * searched.trace.span_s)
        least, most = load * min(of_busiest, 1), load * max(of_usual, 1)
    elif arrived < FEW_ARRIVALS:
        least, most = sorted((offered, load))
    # While a server is still filling up, it behaves as it would at the lower rate that it completes.
    return offered, least * min(conversations.completed(start_s, end_s) / arrived, 1), most


def _of_trace(evidence: ProbeEvidence, load: float, laps: float) -> ProbeEvidence:
    """A replay that was cut short counts as whole, if it already has too many misses for the whole trace."""
    if laps >= 1:
        return replace(evidence, least_load=load, most_load=load, is_whole_trace=True)
    at_best = {
        name: replace(each, requests=round(each.requests / laps)) for name, each in evidence.misses.items()
    }
    if _is_met(at_best):
        return evidence
    return replace(evidence, misses=at_best, least_load=0.0, most_load=load, is_whole_trace=True)


def _overloaded(
    evidence: ProbeEvidence, searched: SearchedLoad, conversations: _Flow, since_s: float, until_s: float
) -> ProbeEvidence:
    """A probe whose queue grew would have missed more often had it gone on, and its completions cap the capacity."""
    if (rate_per_load := searched.rate_per_load) is None:
        return replace(evidence, least_load=0.0)
    completed, busy_s = conversations.completed(since_s, until_s), until_s - since_s
    in_waves = conversations.mean_time_s(FIRST_FEW) / busy_s / 2  # requests of one length end together
    ceiling = max(completed, 1) / busy_s / rate_per_load
    return replace(
        evidence,
        least_load=0.0,
        ceiling=max(ceiling, math.sqrt(ceiling * evidence.most_load / TRUSTED_OVERLOAD)),
        ceiling_error=math.hypot(0.5 / math.sqrt(max(completed, 1)), in_waves),
    )
