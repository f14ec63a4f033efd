"""What a capacity search found, as `capacity.json` stores it, and what that capacity costs."""

import math

from msgspec import Struct

from llmbench.config.slo import SloConfig
from llmbench.core.checks import Check
from llmbench.core.run_folder import FORMAT
from llmbench.measure.cost import HOUR_S, MILLION, Prices


class Misses(Struct, frozen=True):
    """How one tenant's requests fared in the steady part of a probe."""

    requests: int
    missed: int
    allowed_share: float
    scatter: float = 0.0
    """The variance of `missed`, estimated from how unevenly the misses fell into stretches of time."""


class Stretch(Struct, frozen=True):
    """How fast the server decoded during one part of a long probe."""

    requests: int
    load: float
    """The load that arrived during the stretch, in the search's unit."""
    tpot_ms: float
    """The median of those requests' times per output token."""


class ProbeEvidence(Struct, frozen=True, kw_only=True):
    """What one probe tells about the capacity. Loads are in the search's unit."""

    misses: dict[str, Misses]
    """The misses of each tenant. A workload without tenants has one entry, under the empty name."""
    least_load: float
    most_load: float
    """A long run at some load between these two would miss as often as the probe did."""
    in_flight: float
    """The mean number of requests in flight, which is how many are expected to miss together."""
    ceiling: float | None = None
    """The load that the server completed while its queue grew, which is an upper bound on its capacity."""
    ceiling_error: float = 0.0
    """The standard error of the ceiling's logarithm."""
    stretches: list[Stretch] = []
    """They show whether the server's speed wanders. A scout has none."""
    is_whole_trace: bool = False
    """Whether the probe replayed all of a trace. If so, its arrivals have no sampling error."""


class Probe(Struct, frozen=True):
    load: float
    """The load that was asked for."""
    slo_met: bool
    requests: int
    attainment: float | None = None
    goodput: float | None = None
    max_in_flight: int | None = None
    partial: bool = False
    client_limit: bool = False
    queue_growing: bool = False
    offered_load: float | None = None
    """The load that really arrived, in the unit of `load`. Random arrivals differ from what was asked for."""
    duration_s: float = 0.0
    """How long the probe sent requests for."""
    took_s: float = 0.0
    """The time that the probe took from the budget, including the wait for an idle server and the saving."""
    is_scout: bool = False
    """A scout is a short probe that only finds the capacity's order of magnitude."""
    latency_s: float | None = None
    """A conversation's mean time (in a mix, the slowest tenant's). If the queue grew, only the first few count."""
    first_latency_s: float | None = None
    """The same for the first few conversations, which met no queue."""
    completed_rate: float | None = None
    """The conversations of the searched load that ended each second."""
    input_tokens: float | None = None
    output_tokens: float | None = None
    """The mean tokens for each request of the searched load. In a mix, the other tenants' tokens are included."""
    usd_per_request: float | None = None
    cost_unknown: str | None = None
    """At prices per token, what a request cost, or why that is unknown."""
    tokens_error: float = 0.0
    """Half the 95% interval of those means, as a share of them."""
    turns: float = 1.0
    """The mean number of requests in a conversation."""
    failed: int = 0
    error: str | None = None
    """The most frequent error of the requests that failed."""
    cancelled: int = 0
    """The requests that were in flight when the search cut the probe short. They do not count as failed."""
    fault: Check | None = None
    """Why the search cannot go on after this probe."""
    evidence: ProbeEvidence | None = None
    judged_s: tuple[float, float] | None = None
    """The scheduled times of the requests that `attainment` counts, and the probe's own summary too."""
    first_tpot_ms: float | None = None
    """The median TPOT of the first few requests, which shows the server's speed before any load builds up."""
    is_recheck: bool = False
    """It was sent last, below the capacity, to show that earlier failures came from overload alone."""
    checks: list[Check] = []

    @property
    def has_too_many_failures(self) -> bool:
        return any(each.name == "too_many_failures" for each in self.checks)

    @property
    def passed(self) -> bool:
        return self.slo_met and not self.partial and not self.queue_growing


class Capacity(Struct, kw_only=True):
    """A figure's `_low` and `_high` are the ends of its 95% interval, where None means that there is no bound."""

    format: int = FORMAT
    search: str
    predicted: bool = False
    """The search ran on `engine=predicted`, so its intervals are the ranges that the profile allows."""
    slo: SloConfig
    tenant_slos: dict[str, SloConfig] = {}
    tenant: str | None = None
    capacity: float | None = None
    """The highest load that the server sustains within the SLO. None if the probes did not find one."""
    capacity_low: float | None = None
    """0 until some load has been shown to hold."""
    capacity_high: float | None = None
    highest_met: float | None
    lowest_missed: float | None
    """The loads of the two probes that are nearest to the capacity, one on each side."""
    speedup: float | None = None
    """For a trace, the capacity as a multiple of its recorded pace."""
    request_rate: float | None = None
    """The capacity in requests a second, whichever load was searched. Every turn counts."""
    request_rate_low: float | None = None
    request_rate_high: float | None = None
    output_throughput: float | None = None
    output_throughput_per_gpu: float | None = None
    usd_per_1000_requests: float | None = None
    usd_per_1000_requests_low: float | None = None
    usd_per_1000_requests_high: float | None = None
    usd_per_million_output_tokens: float | None = None
    usd_per_million_output_tokens_low: float | None = None
    usd_per_million_output_tokens_high: float | None = None
    target_rate: float | None = None
    replicas: int | None = None
    """How many replicas serve `target_rate`, if the traffic is split evenly among them."""
    replicas_low: int | None = None
    replicas_high: int | None = None
    gpus: float | None = None
    """The GPUs of all those replicas. `usd_per_hour` is their total too."""
    usd_per_hour: float | None = None
    usd_per_hour_low: float | None = None
    usd_per_hour_high: float | None = None
    cost_unknown: str | None = None
    """Why there is no cost, although a price is set."""
    probes: list[Probe]
    caveats: list[Check]

    def interval(self, figure: str) -> tuple[float | None, float | None, float | None]:
        return getattr(self, figure), getattr(self, f"{figure}_low"), getattr(self, f"{figure}_high")

    def set_interval(self, figure: str, value: float | None, low: float | None, high: float | None) -> None:
        for suffix, each in (("", value), ("_low", low), ("_high", high)):
            setattr(self, figure + suffix, each)

    @property
    def has_interval(self) -> bool:
        """A search that an earlier version saved has only `highest_met` and `lowest_missed`."""
        return self.capacity_low is not None

    @property
    def faults(self) -> list[Check]:
        """Why the probes could not be measured. Finding that a server is too slow for the SLO is no fault."""
        return [
            each for each in self.caveats if each.name in ("requests_failed", "server_lost", "slo_unknown")
        ]

    @property
    def obstacles(self) -> list[Check]:
        """The caveats because of which there is no sizing."""
        return [each for each in self.caveats if each.consequence.stops_sizing]


def add_costs(result: Capacity, probe: Probe, prices: Prices) -> None:
    """Fills in what follows from `result.request_rate`. `probe` is one near the capacity, for its token counts."""
    rate, low, high = result.interval("request_rate")
    if not rate:
        return
    if probe.output_tokens:
        result.output_throughput = rate * probe.output_tokens
        result.output_throughput_per_gpu = prices.total_gpus and result.output_throughput / prices.total_gpus

    result.cost_unknown = probe.cost_unknown

    def usd_per_request(at_rate: float) -> float | None:
        if prices.is_per_token:
            return probe.usd_per_request
        return prices.rent_usd(1 / at_rate if at_rate else None)

    rates = (rate, high or math.inf, low or 0)  # the highest capacity gives the lowest cost
    costs = [usd_per_request(each) for each in rates]
    if prices.is_per_token:
        shares = (1, max(1 - probe.tokens_error, 0), 1 + probe.tokens_error)
        costs = [each and each * share for each, share in zip(costs, shares, strict=True)]
    result.set_interval("usd_per_1000_requests", *_times(costs, 1000))
    if probe.output_tokens:
        result.set_interval("usd_per_million_output_tokens", *_times(costs, MILLION / probe.output_tokens))
    if (target := result.target_rate) is None:
        return
    replicas = [max(math.ceil(target * prices.replicas / each), 1) if each else None for each in rates]
    result.set_interval("replicas", *replicas)
    result.gpus = prices.gpus and prices.gpus * (result.replicas or 0)
    if prices.usd_per_hour is None:
        result.set_interval("usd_per_hour", *_times(costs, target * HOUR_S))
    else:
        result.set_interval("usd_per_hour", *_times([*replicas], prices.usd_per_hour))


def _times(values: list[float | None], factor: float) -> list[float | None]:
    return [None if each is None else each * factor for each in values]
