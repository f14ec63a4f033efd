"""The search for the highest load that meets the SLO: which load to try next, and what the probes show."""

import math
from collections.abc import Iterator, Sequence

from msgspec import Struct

from llmbench.analysis.intervals import ALPHA
from llmbench.config.run import SearchConfig
from llmbench.config.slo import SloConfig
from llmbench.records import Check, Metrics
from llmbench.run_folder import FORMAT

GROWTH = 4  # four bisections narrow such a bracket to 9%, which leaves six of ten probes to find it
MAX_CLAIMED_ATTAINMENT = 0.99  # no number of requests shows 100%


class Probe(Struct, frozen=True):
    load: float
    slo_met: bool
    requests: int
    attainment: float | None = None
    goodput: float | None = None
    max_in_flight: int | None = None
    partial: bool = False
    client_limit: bool = False
    queue_growing: bool = False

    @classmethod
    def of(cls, load: float, summary: Metrics) -> "Probe":
        checks = {check["name"] for check in summary["checks"]}
        return cls(
            load,
            summary["slo_met"],
            summary["completed"] + summary["failed"],
            summary["slo_attainment"],
            summary["request_goodput"],
            summary["max_concurrent_requests"],
            summary["partial"],
            client_limit=bool(checks & {"client_limit", "concurrency_cap"}),
            queue_growing="queue_growing" in checks,
        )

    @property
    def passed(self) -> bool:
        return self.slo_met and not self.partial


class Capacity(Struct, kw_only=True):
    format: int = FORMAT
    search: str
    slo: SloConfig
    highest_met: float | None
    lowest_missed: float | None
    """The capacity lies between the two. None where no probe found that end."""
    probes: list[Probe]
    caveats: list[Check]


def next_load(search: SearchConfig, probes: Sequence[Probe]) -> float | None:
    """None when the search is over. A concurrency is an int."""
    return _wanted_load(search, probes) if len(probes) < search.max_probes else None


def conclude(search: SearchConfig, slo: SloConfig, probes: Sequence[Probe]) -> Capacity:
    met, missed = _bracket(probes)
    caveats = [*_search_caveats(search, probes)]
    for probe in filter(None, (met, missed)):  # the claim rests on these two
        caveats += _probe_caveats(search, slo, probe)
    return Capacity(
        search=search.name,
        slo=slo,
        highest_met=met.load if met else None,
        lowest_missed=missed.load if missed else None,
        probes=list(probes),
        caveats=caveats,
    )


def _bracket(probes: Sequence[Probe]) -> tuple[Probe | None, Probe | None]:
    ordered = sorted(probes, key=lambda probe: probe.load)
    missed = next((probe for probe in ordered if not probe.passed), None)
    below = ordered[: ordered.index(missed)] if missed else ordered
    return below[-1] if below else None, missed


def _wanted_load(search: SearchConfig, probes: Sequence[Probe]) -> float | None:
    met, missed = _bracket(probes)
    if met and missed:
        if missed.load <= met.load * (1 + search.precision):
            return None
        load = math.sqrt(met.load * missed.load)
    else:
        load = met.load * GROWTH if met else missed.load / GROWTH if missed else search.start
    if search.name == "concurrency":
        load = max(min(round(load), math.floor(search.max)), math.ceil(search.min))
    else:
        load = max(min(float(f"{load:.4g}"), search.max), search.min)
    return None if any(probe.load == load for probe in probes) else load


def _search_caveats(search: SearchConfig, probes: Sequence[Probe]) -> Iterator[Check]:
    met, missed = _bracket(probes)
    if _wanted_load(search, probes) is not None:
        way_out = (
            "Raise search.max_probes, or set search.start nearer"
            if probes[search.max_probes - 1 :]
            else "It was stopped"
        )
        yield Check(
            "unfinished", f"The search ended after {len(probes)} probes, short of its precision. {way_out}."
        )
    elif not missed:
        yield Check("no_upper_end", "Even search.max met the SLO, so the capacity is higher still.")
    elif not met:
        yield Check(
            "no_lower_end", "Even the lowest load missed the SLO: see that probe's latencies and errors."
        )


def _probe_caveats(search: SearchConfig, slo: SloConfig, probe: Probe) -> Iterator[Check]:
    # With fewer, a server that falls short of the attainment would show no miss more than once in twenty.
    needed = math.ceil(math.log(ALPHA) / math.log(min(slo.attainment, MAX_CLAIMED_ATTAINMENT)))
    longer = "Raise workload.num_prompts or workload.duration_s."
    never_full = search.name == "concurrency" and (probe.max_in_flight or probe.load) < probe.load
    caveats = {
        "too_few_requests": probe.passed
        and probe.requests < needed
        and f"had {probe.requests} requests, and a claim of {slo.attainment:.1%} takes {needed}. {longer}",
        "load_not_reached": never_full and f"never had more than {probe.max_in_flight} in flight. {longer}",
        "queue_growing": probe.passed
        and probe.queue_growing
        and f"met the SLO while its queue was still growing, so a longer one would miss it. {longer}",
        "client_limit": probe.client_limit
        and "was limited by the client, not the server. Raise client.workers, or workload.concurrency if set.",
        "partial": probe.partial and "did not finish, and counts as a miss.",
    }
    for name, message in caveats.items():
        if message:
            yield Check(name, f"The probe at {search.name} {probe.load:g} {message}")
