"""Ranks the results of several capacity searches by cost, and says whether the first is clearly the best."""

import math
from collections.abc import Sequence

from msgspec import Struct

from llmbench.capacity.result import Capacity
from llmbench.core.checks import Check
from llmbench.core.run_folder import FORMAT

# The candidates are ranked by the first of these figures that all of them have. The hourly cost of a target rate
# counts whole replicas, so it can give another order than the cost per request.
BASES = ("usd_per_hour", "usd_per_1000_requests", "request_rate")
UNLIKE = ("workloads_differ", "slo_differs", "search_differs")


class Candidate(Struct):
    label: str
    folder: str
    result: Capacity | None
    """None for a search that failed before its first probe."""
    workload: list[str] = []
    """Its data, and the settings that say what its requests hold."""


class Choice(Struct, kw_only=True):
    format: int = FORMAT
    basis: str
    """The figure of `capacity.json` that ranks the candidates."""
    best: str | None
    """The label of the first candidate. None if none has a capacity, or if their workloads differ."""
    is_clear: bool
    rivals: list[str]
    """The candidates that the intervals cannot tell apart from the best."""
    candidates: list[Candidate]
    warnings: list[Check]


def choose(candidates: Sequence[Candidate]) -> Choice:
    found = [
        (each, result)
        for each in candidates
        if (result := each.result) and result.request_rate and not result.obstacles
    ]
    results = [result for _, result in found]
    targets = {each.target_rate for each in results}
    usable: tuple[str, ...] = BASES if len(targets) == 1 else BASES[1:]
    if results and all(each.search == "replicas" for each in results):
        usable = ("usd_per_hour", "replicas")
    basis = next(name for name in usable if all(getattr(each, name) is not None for each in results))
    found.sort(key=lambda pair: (_badness(pair[1], basis)[0], pair[1].usd_per_1000_requests or 0))
    ranked = [each for each, _ in found]
    unranked = [each for each in candidates if not any(each is other for other in ranked)]
    rivals = []
    if found:
        worst_of_best = _badness(found[0][1], basis)[2]
        rivals = [each.label for each, result in found[1:] if _badness(result, basis)[1] <= worst_of_best]
        rivals += [each.label for each in unranked if each.result and _is_open(each.result)]
    warnings = _warnings(candidates, results, basis)
    raised = {each.name for each in warnings}
    return Choice(
        basis=basis if found else BASES[-1],
        best=ranked[0].label if ranked and "workloads_differ" not in raised else None,
        is_clear=bool(ranked) and not rivals and raised.isdisjoint(UNLIKE),
        rivals=rivals,
        candidates=ranked + unranked,
        warnings=warnings,
    )


def _badness(result: Capacity, basis: str) -> tuple[float, float, float]:
    """The figure, its best case and its worst case. A capacity is negated, so that lower is always better."""
    value, low, high = result.interval(basis)
    figures = value or 0, low or 0, math.inf if high is None else high
    return (-figures[0], -figures[2], -figures[1]) if basis == "request_rate" else figures


def _is_open(result: Capacity) -> bool:
    """Whether a search without a capacity was cut short or spoilt, so that its server may still be the best."""
    return not result.faults and all(each.name != "no_lower_end" for each in result.caveats)


def _warnings(candidates: Sequence[Candidate], results: list[Capacity], basis: str) -> list[Check]:
    warnings = []
    if lost := [each.label for each in candidates if not each.result or each.result.faults]:
        warnings.append(Check("lost_jobs", f"These searches failed, or never ran: {', '.join(lost)}."))
    known = [each for each in candidates if each.workload]
    if other := next((each for each in known if each.workload != known[0].workload), None):
        own, others = (
            ", ".join(setting for setting in one.workload if setting not in another.workload)
            for one, another in ((known[0], other), (other, known[0]))
        )
        message = "The workloads differ, so the searches can't be ranked. "
        message += f"{known[0].label} had {own}, and {other.label} had {others}."
        warnings.append(Check("workloads_differ", message))
    if basis == "request_rate" and any(each.usd_per_1000_requests is not None for each in results):
        message = (
            "Some candidates have no price, so all are ranked by capacity. Set engine.usd_per_hour for each."
        )
        warnings.append(Check("unpriced", message))
    if any((each.slo, each.tenant_slos) != (results[0].slo, results[0].tenant_slos) for each in results):
        warnings.append(
            Check(
                "slo_differs",
                "The searches had different SLOs, which favours the server with the looser one.",
            )
        )
    if any(each.search == "concurrency" for each in results) and len({each.search for each in results}) > 1:
        message = (
            "A closed loop has no bursts of arrivals, so it shows a higher capacity than a search by rate."
        )
        warnings.append(Check("search_differs", message))
    for each in candidates:
        caveats = each.result.caveats if each.result else []
        warnings += [Check(check.name, f"{each.label}: {check.message}") for check in caveats]
    return warnings
