"""What the probes of a capacity search show so far, and whether that is enough."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Literal

from llmbench.capacity.estimate import LEAST_ALLOWED_SHARE, CapacityEstimate, estimate_capacity
from llmbench.capacity.probe_plan import MIN_SCOUT_S, SCOUT_LATENCIES
from llmbench.capacity.result import Probe
from llmbench.capacity.searched_load import SearchedLoad
from llmbench.config.slo import Slos
from llmbench.config.study import SearchConfig

DEFAULT_BUDGET_S = 260.0
# Slow requests get a budget of this many latencies. A server whose requests take a second when it is idle may take
# two or three in every probe, so requests count as slow only beyond that.
DEFAULT_BUDGET_LATENCIES = 150
SLOW_REQUEST_S = 3.0
DEFAULT_BUDGET_LAPS = 8
ALPHA = 0.05
RECOVERY_REQUESTS = 30
MIN_FAILURES = 3

Ending = Literal["fault", "no_upper_end", "no_lower_end", "precise", "max_probes", "budget"]


@dataclass(frozen=True)
class SearchState:
    config: SearchConfig
    slos: Slos
    searched: SearchedLoad
    probes: tuple[Probe, ...] = ()

    @cached_property
    def passed(self) -> list[Probe]:
        """The probes that passed, in order of load."""
        return sorted(
            (each for each in self.probes if each.passed), key=lambda each: (each.load, each.duration_s)
        )

    @cached_property
    def estimates(self) -> list[CapacityEstimate]:
        """One estimate for each tenant. The capacity is the lowest of them."""
        if not (evidence := [each.evidence for each in self.probes if each.evidence]):
            return []
        return list(estimate_capacity(evidence, is_trace=self.searched.trace is not None).values())

    @cached_property
    def _in_unit(self) -> list[CapacityEstimate]:
        return [each.in_whole_numbers() if self.counts_users else each for each in self.estimates]

    @cached_property
    def low(self) -> float:
        """The interval's lower end.

        So that it never rests on the fitted curve alone, it is at most the highest load at which a probe met the
        SLO, or had no more than twice the misses that it allows.
        """
        near = [
            probe.evidence.least_load
            for probe in self.probes
            if probe.evidence
            and all(
                each.missed <= 2 * each.allowed_share * each.requests
                for each in probe.evidence.misses.values()
            )
        ]
        held = max(near, default=0.0) if self.passed else 0.0
        return min([held, *(each.interval()[0] for each in self._in_unit)])

    @cached_property
    def high(self) -> float:
        return min((each.interval()[1] for each in self._in_unit), default=math.inf)

    @property
    def capacity(self) -> float | None:
        if not self.passed:
            return None
        if self.high == math.inf:
            return self.low or None
        middle = min(each.quantile(0.5) for each in self._in_unit)
        if self.counts_users and self.highest_met and self.is_bracketed:
            middle = self.highest_met.load
        elif self.counts_users and self.lowest_missed:
            # A closed loop has no unlucky arrivals to excuse a miss.
            middle = min(middle, self.lowest_missed.load - 1)
        return min(max(middle, self.low), self.high) or None

    @cached_property
    def highest_met(self) -> Probe | None:
        """The highest probe that passed. A probe above the interval passed by luck, and does not count."""
        plausible = [each for each in self.passed if each.load <= self.high] or self.passed[:1]
        return plausible[-1] if plausible else None

    @cached_property
    def lowest_missed(self) -> Probe | None:
        floor = self.highest_met.load if self.highest_met else 0
        missed = [each for each in self.probes if each.evidence and not (each.passed or each.partial)]
        return min((each for each in missed if each.load > floor), key=lambda each: each.load, default=None)

    @property
    def is_bracketed(self) -> bool:
        met, missed = self.highest_met, self.lowest_missed
        if not (met and missed):
            return False
        return self.is_narrow(met.load, missed.load) or (self.counts_users and missed.load == met.load + 1)

    def is_narrow(self, low: float, high: float) -> bool:
        return high <= low * (1 + self.config.precision)

    @cached_property
    def failed_without_overload(self) -> Probe | None:
        """A probe with too many failures, though it kept the SLO or had half of a load that the server sustains."""
        light = max((each.load / 2 for each in self.passed), default=0)
        failing = (each for each in self.probes if each.has_too_many_failures and each.failed >= MIN_FAILURES)
        return next((each for each in failing if each.passed or each.load <= light), None)

    @cached_property
    def has_recovered(self) -> bool:
        """Failures are a sign of overload only if later probes, at lower loads, are free of them."""
        since = list(takewhile(lambda each: not each.has_too_many_failures, reversed(self.probes)))
        completed = sum(each.requests - each.failed - each.cancelled for each in since)
        return len(since) == len(self.probes) or completed >= RECOVERY_REQUESTS

    @property
    def needs_recheck(self) -> bool:
        is_open = bool(self.passed) and self.ending != "fault" and not self.probes[-1].is_recheck
        return is_open and not self.has_recovered

    @property
    def ending(self) -> Ending | None:
        """Why the search is over, or None while it goes on."""
        met, missed = self.highest_met, self.lowest_missed
        shortest_s = max((SCOUT_LATENCIES + 2) * (self.latency_s or 0), 2 * MIN_SCOUT_S)
        if self.probes and (self.probes[-1].fault or self.failed_without_overload):
            return "fault"
        if met and met.load == self.allowed(self.config.max) and self.is_narrow(self.low, met.load):
            return "no_upper_end"
        if not met and missed and missed.load == self.allowed(0) and self.is_narrow(missed.load, self.high):
            return "no_lower_end"
        if (
            self.is_bracketed
            and self.is_narrow(self.low, self.high)
            and self.met_requests >= self.needed_requests
        ):
            return "precise"
        if len(self.probes) >= self.config.max_probes:
            return "max_probes"
        return "budget" if self.probes and self.left_s < shortest_s else None

    @property
    def counts_users(self) -> bool:
        return self.config.name == "concurrency"

    def allowed(self, load: float) -> float:
        """The nearest load that a probe can have."""
        if self.counts_users:
            return max(min(round(load), math.floor(self.config.max)), math.ceil(self.config.min))
        return max(min(rounded(load), self.config.max), self.config.min)

    @cached_property
    def latency_s(self) -> float | None:
        """How long a conversation took at the highest load that passed. Probes' lengths are multiples of it."""
        if self.passed:
            return self.passed[-1].latency_s
        return min(
            (each.latency_s for each in self.probes if each.latency_s and not each.cancelled), default=None
        )

    @property
    def attainment(self) -> float:
        strictest = max(each.attainment for each in self.slos.tenants.values() or [self.slos.run])
        return min(strictest, 1 - LEAST_ALLOWED_SHARE)

    @property
    def needed_requests(self) -> int:
        """How many requests without a miss show, at 95% confidence, that the attainment is reached."""
        return math.ceil(math.log(ALPHA) / math.log(self.attainment))

    @property
    def met_requests(self) -> int:
        """How many requests were sent by the probes that passed within `search.precision` of `highest_met`."""
        met = self.highest_met
        return sum(each.requests for each in self.passed if met and self.is_narrow(each.load, met.load))

    @cached_property
    def budget_s(self) -> float:
        quickest_s = min((each.first_latency_s for each in self.probes if each.first_latency_s), default=0.0)
        for_requests_s = DEFAULT_BUDGET_LATENCIES * quickest_s if quickest_s > SLOW_REQUEST_S else 0
        whole = [each.load for each in self.probes if each.evidence and each.evidence.is_whole_trace]
        lap_s = (self.searched.lap_s(min(whole)) or 0) if whole else 0
        default_s = max(DEFAULT_BUDGET_S, for_requests_s, DEFAULT_BUDGET_LAPS * lap_s)
        return self.config.budget_s or default_s

    @property
    def left_s(self) -> float:
        return self.budget_s - sum(each.took_s for each in self.probes)


def rounded(value: float) -> float:
    return float(f"{value:.4g}")
