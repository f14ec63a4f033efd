"""One probe of a capacity search: what it is to send, and when it has seen enough."""

import math
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import Literal

from llmbench.config.slo import Slos
from llmbench.core.records import Record

STRETCHES = 8  # a probe's planned length is judged in this many stretches of time
SCOUT_LATENCIES = 4
MIN_SCOUT_S = 1.5
HOPELESS = 3  # a probe stops once it has this many times the misses that the SLO allows in all of it
LEAST_HOPELESS_SHARE = 0.02  # under a stricter SLO, one ordinary burst would end a probe
SETTLED = 1.25  # a queue is stable if the latest stretch's latency is within this factor of the earlier ones' median
RUNAWAY = 3  # a probe stops if its latency keeps rising, and has reached this many times the first stretch's
GRACE_LATENCIES = 2  # the requests of an overloaded probe get this many latencies to finish


@dataclass(frozen=True)
class ProbePlan:
    load: float
    length_s: float | None
    """The least time that the probe lasts, unless it is overloaded. None for a scout, which lasts a few latencies."""
    duration_s: float
    """The most time that the probe sends requests for, even if its queue has not settled."""
    latency_s: float | None = None
    """How long a conversation took in the earlier probes."""
    is_whole_trace: bool = False
    is_closed_loop: bool = False
    deadline_s: float = math.inf
    """When the search's budget runs out, and requests in flight are cancelled."""
    is_recheck: bool = False
    seed: int = 0
    """Each probe has its own seed, which gives it new arrivals and prompts that no cache has seen."""


@dataclass
class _Tally:
    requests: int = 0
    late: int = 0


class ProbeWatch:
    """Ends a probe early. It only saves time: `probe_evidence` judges the probe afterwards, from all its records."""

    def __init__(self, plan: ProbePlan, slos: Slos) -> None:
        self._plan, self._slos = plan, slos
        self._latency_s = plan.latency_s
        self._tenants: dict[str | None, _Tally] = {}
        self._stretches: dict[int, list[float]] = {}  # for each, the count and the sum of latencies
        self._slowest_ttft_s = self._first_ttft_s = 0.0
        self._drain_s: float | None = None
        self._is_overloaded = False

    def note(self, record: Record) -> None:
        if record.scheduled_s is None or record.ended_s is None or record.status == "gave_up":
            return
        latency_s = record.ended_s - record.scheduled_s
        ttft_s = latency_s - ((record.e2el_ms or 0) - (record.ttft_ms or record.e2el_ms or 0)) / 1000
        if not self._tenants:
            self._latency_s, self._first_ttft_s = self._latency_s or latency_s, ttft_s
        self._slowest_ttft_s = max(self._slowest_ttft_s, ttft_s)
        gaps = (record.output_tokens or 0) - 1
        seconds = {"ttft": ttft_s, "tpot": (latency_s - ttft_s) / gaps if gaps > 0 else 0, "e2el": latency_s}
        limits_ms = self._slos.for_tenant(record.tenant).limits_ms
        tally = self._tenants.setdefault(record.tenant, _Tally())
        tally.requests += 1
        tally.late += record.status != "ok" or any(
            1000 * seconds[name] > limits_ms[name] for name in limits_ms
        )
        if length_s := self._plan.length_s:
            stretch = self._stretches.setdefault(int(STRETCHES * record.ended_s / length_s), [0, 0.0])
            stretch[0] += 1
            stretch[1] += latency_s

    def ending(self, elapsed_s: float) -> Literal["drain", "cancel"] | None:
        if elapsed_s >= self._plan.deadline_s:
            return "cancel"
        if self._latency_s is None or elapsed_s <= 0:
            return None
        if self._drain_s is None and self._has_seen_enough(elapsed_s, self._latency_s):
            self._drain_s = elapsed_s
        if self._drain_s is None:
            return None
        waited_s = elapsed_s - self._drain_s
        has_backlog = self._slowest_ttft_s - self._first_ttft_s > GRACE_LATENCIES * self._latency_s
        if self._plan.is_closed_loop:  # its queue is bounded, so only misses show that the load is too high
            has_backlog = has_backlog and self._is_hopeless(1)
        is_stuck = self._is_overloaded or (self._plan.length_s is None and has_backlog)
        return "cancel" if is_stuck and waited_s > GRACE_LATENCIES * self._latency_s else "drain"

    def _has_seen_enough(self, elapsed_s: float, latency_s: float) -> bool:
        scout_s = max(SCOUT_LATENCIES * latency_s, MIN_SCOUT_S)
        if (length_s := self._plan.length_s) is None:
            return elapsed_s >= scout_s
        self._is_overloaded = elapsed_s >= scout_s and self._is_hopeless(max(length_s / elapsed_s, 1))
        if self._is_overloaded or self._plan.is_whole_trace:  # a trace's queue may recover from a burst
            return self._is_overloaded
        now = int(STRETCHES * elapsed_s / length_s)
        means_s = [total / count for number, (count, total) in self._stretches.items() if number < now]
        if len(means_s) < STRETCHES // 2:
            return elapsed_s >= length_s
        is_rising = all(before < after for before, after in pairwise(means_s[-STRETCHES // 2 :]))
        self._is_overloaded = is_rising and means_s[-1] > RUNAWAY * means_s[0] + scout_s
        is_settled = means_s[-1] <= SETTLED * median(means_s[:-1])
        return self._is_overloaded or (elapsed_s >= length_s and is_settled)

    def _is_hopeless(self, whole_over_seen: float) -> bool:
        for tenant, tally in self._tenants.items():
            share = max(1 - self._slos.for_tenant(tenant).attainment, LEAST_HOPELESS_SHARE)
            if tally.late > HOPELESS * max(share * tally.requests * whole_over_seen, 1):
                return True
        return False
