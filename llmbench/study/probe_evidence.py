"""Reads from a probe's records what it offered, whether its queue grew, and how often it missed the SLO."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from llmbench.analysis.capacity import Evidence, Misses, Probe
from llmbench.analysis.measurement import Measurement
from llmbench.analysis.table import Floats, Mask
from llmbench.study.probe_plan import STRETCHES, ProbePlan

LEAD_IN_LATENCIES = 2  # the server starts empty, so the first requests are served faster than any later one
LEAD_IN_SHARE = 0.1
FEW_ARRIVALS = 30
FIRST_FEW = 8
BACKLOG_LATENCIES = 2
BACKLOG_SHARE = 1 / 3  # of the probe. A stable queue also grows for a while, now and then
MIN_BACKLOG_GROWTH = 0.02  # as a share of the arrivals
TRUSTED_OVERLOAD = 1.5  # past this, a server may thrash and complete less than it could sustain


@dataclass(frozen=True)
class Trace:
    """One lap of a recorded workload, at its own pace."""

    span_s: float
    at_s: Floats
    work: tuple[Floats, ...]
    """Ways to weigh each conversation: as one, by its input and by its output."""

    @property
    def rate(self) -> float:
        return len(self.at_s) / self.span_s

    def compare_start(self, length_s: float) -> tuple[float, float]:
        """The work in its first `length_s`, as a multiple of that in its busiest and of that in the mean part."""
        busiest, usual = [], []
        for work in self.work:
            totals = np.concatenate([[0], np.cumsum(work)])
            for window_s in (length_s, length_s / STRETCHES):
                sums = totals[np.searchsorted(self.at_s, self.at_s + window_s)] - totals[:-1]
                busiest.append(sums[self.at_s <= length_s - window_s].max() / sums.max())
                usual.append(
                    sums[self.at_s <= length_s - window_s].max() / (totals[-1] * window_s / self.span_s)
                )
        return float(min(busiest)), float(max(usual))


@dataclass(frozen=True)
class SearchedLoad:
    """How the number that a search varies relates to the requests that are sent."""

    rate_per_load: float | None
    """Conversations a second for each unit of it. None in a closed loop, where the server sets the rate."""
    tenants: Collection[str] = ()
    """In a mix, the tenants whose requests make up that number."""
    trace: Trace | None = None
    skip_s: float = 0.0
    draw_arrivals: Callable[[int, float, int], Floats] | None = None
    """The first so many arrival times at a rate, for a seed. None unless the arrivals are random."""
    other_traces: Collection[str] = ()
    """The tenants of a mix that replay a trace, unless it is `trace`."""

    def rate_at(self, load: float) -> float | None:
        return self.rate_per_load and load * self.rate_per_load

    def lap_s(self, load: float) -> float | None:
        """How long one replay of the trace takes."""
        return len(self.trace.at_s) / rate if self.trace and (rate := self.rate_at(load)) else None

    def lead_in_s(self, length_s: float, latency_s: float) -> float:
        """The start of a probe, which is not judged."""
        return min(max(LEAD_IN_LATENCIES * latency_s, LEAD_IN_SHARE * length_s, self.skip_s), length_s / 2)


@dataclass(frozen=True)
class _Flow:
    """Requests, or whole conversations, in order of arrival."""

    begun_s: Floats
    ended_s: Floats
    """Infinite for one that the search cancelled."""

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
    """Until the first token, or until the end of a reply that has none."""
    missed: Mask


def judge_probe(plan: ProbePlan, searched: SearchedLoad, measured: Measurement) -> Probe:
    table = measured.requests
    was_cut = table.has("status", "cancelled") & np.isfinite(table["ended_s"])
    probe = Probe(plan.load, False, len(table), is_scout=plan.length_s is None)
    if was_cut.all():
        return probe
    conversations, tenants = _flows(measured, was_cut, searched.tenants)
    end_s, latency_s = float(conversations.begun_s[-1]), conversations.mean_time_s()
    start_s = searched.lead_in_s(end_s, latency_s)
    first_latency_s = conversations.mean_time_s(FIRST_FEW)
    growing = [_growing_since(each, end_s, first_latency_s) for each in tenants.values()]
    since_s = min((each for each in growing if each is not None), default=None)

    laps = len(conversations.begun_s) / len(searched.trace.at_s) if searched.trace else 0
    is_whole_trace = plan.is_whole_trace and laps >= 1
    window_s = (0.0, math.inf) if plan.is_whole_trace or since_s is not None else (start_s, end_s)
    if not conversations.finished_of(*window_s).any():
        window_s = (0.0, math.inf)
    slos = {name: measured.slos.for_tenant(name or None) for name in tenants}
    misses = {name: _misses(each, *window_s, slos[name].attainment) for name, each in tenants.items()}
    offered, least, most = _loads(plan.load, searched, conversations, start_s, end_s)
    if is_whole_trace:
        offered = least = most = plan.load
    elif plan.is_whole_trace:
        at_best = {name: replace(each, requests=round(each.requests / laps)) for name, each in misses.items()}
        if not _is_met(at_best):  # even if every request that was never sent had kept the limits
            misses, least, most, is_whole_trace = at_best, 0.0, plan.load, True
    in_flight = len(conversations.begun_s) * min(latency_s / (end_s or latency_s or 1), 1)
    evidence = Evidence(
        misses=misses, least_load=least, most_load=most, in_flight=in_flight, is_whole_trace=is_whole_trace
    )
    if since_s is not None:
        evidence = _overloaded(evidence, searched, conversations, max(since_s, first_latency_s), end_s)

    judged = sum(each.requests for each in misses.values())
    finished = max(conversations.completed(-math.inf, float(np.nanmax(table["ended_s"]))), 1)
    return replace(
        probe,
        slo_met=_is_met(misses),
        attainment=1 - sum(each.missed for each in misses.values()) / judged if judged else None,
        queue_growing=since_s is not None,
        offered_load=offered,
        duration_s=end_s,
        latency_s=latency_s if since_s is None else first_latency_s,
        completed_rate=conversations.completed(start_s, end_s) / (end_s - start_s) if end_s else None,
        input_tokens=(tokens := measured.total("prompt_tokens")) and tokens / finished,
        output_tokens=(tokens := measured.total("output_tokens")) and tokens / finished,
        failed=int(np.count_nonzero(table.failed & ~was_cut)),
        cancelled=int(np.count_nonzero(was_cut)),
        evidence=evidence,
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
    order, missed, tenants = np.argsort(begun_s, kind="stable"), measured.bad | measured.unjudged, {}
    counts = ~table.has("status", "gave_up") | missed
    for name in measured.slos.tenants or [""]:
        if len(own_rows := order[(counts & (table.has("tenant", name) if name else True))[order]]):
            tenants[name] = _Requests(
                begun_s[own_rows], ended_s[own_rows], waited_s[own_rows], missed[own_rows]
            )
    return _Flow(first_s[counted], last_s[counted]), tenants


def _growing_since(requests: _Requests, end_s: float, latency_s: float) -> float | None:
    """From when every request had to queue, if that lasted to the end and more arrived than were completed."""
    waited_s = requests.waited_s[requests.begun_s <= end_s]
    if not len(waited_s):
        return None
    unqueued_s = np.sort(waited_s[:FIRST_FEW])[len(waited_s[:FIRST_FEW]) // 4]
    last_unqueued = np.flatnonzero(waited_s <= unqueued_s + latency_s / 2)[-1]
    since_s = float(requests.begun_s[last_unqueued])
    if end_s - since_s < max(BACKLOG_LATENCIES * latency_s, BACKLOG_SHARE * end_s):
        return None
    arrived = requests.arrived(since_s, end_s)
    return (
        since_s if arrived - requests.completed(since_s, end_s) > 2 + MIN_BACKLOG_GROWTH * arrived else None
    )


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
        return load, load if rate is None or not searched.trace else 0.0, load
    least = most = offered = load * arrived / (end_s - start_s) / rate
    if searched.trace:
        of_busiest, of_usual = searched.trace.compare_start(end_s * rate / searched.trace.rate)
        least, most = load * min(of_busiest, 1), load * max(of_usual, 1)
    elif arrived < FEW_ARRIVALS:
        least, most = sorted((offered, load))
    # While a server is still filling up, it behaves as it would at the lower rate that it completes.
    return offered, least * min(conversations.completed(start_s, end_s) / arrived, 1), most


def _overloaded(
    evidence: Evidence, searched: SearchedLoad, conversations: _Flow, since_s: float, end_s: float
) -> Evidence:
    """A longer probe would have missed more often, and what the server completed meanwhile is all it can do."""
    if (rate_per_load := searched.rate_per_load) is None or since_s >= end_s:
        return replace(evidence, least_load=0.0)
    completed, busy_s = conversations.completed(since_s, end_s), end_s - since_s
    in_waves = conversations.mean_time_s(FIRST_FEW) / busy_s / 2  # requests of one length end together
    ceiling = max(completed, 1) / busy_s / rate_per_load
    return replace(
        evidence,
        least_load=0.0,
        ceiling=max(ceiling, math.sqrt(ceiling * evidence.most_load / TRUSTED_OVERLOAD)),
        ceiling_error=math.hypot(0.5 / math.sqrt(max(completed, 1)), in_waves),
    )
