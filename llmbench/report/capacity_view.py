"""The page of a capacity search, and its lines of progress."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

from llmbench.capacity.probe_plan import ProbePlan
from llmbench.capacity.result import Capacity, Probe
from llmbench.report import charts
from llmbench.report.charts import Chart
from llmbench.report.grid import ABSENT, Grid, counted, listed, number, percent
from llmbench.report.page import Page, Section
from llmbench.report.run_answer import slo_in_words
from llmbench.report.setup_view import (
    LOAD_UNITS,
    command_of,
    job_label,
    load_figure,
    load_in_words,
    page_about,
    read_runs,
)

WIDE_INTERVAL = 2  # an interval is wide if its upper end is over this many times its lower end


def search_page(result: Capacity, folder: Path) -> Page:
    probes = [folder / str(number) for number in range(len(result.probes))]
    label = job_label(folder)
    title = f"{f'{label}: capacity' if label else 'Capacity'} search over {result.search}"
    page = page_about(read_runs(probes), title, commands=[command_of(folder)], load=searched_load([result]))
    page.answer, page.checks = capacity_answer(result), result.caveats
    page.sections = [
        Section("Probes", [_probes_grid(result, probes)], charts=lambda: _charts(result, probes))
    ]
    return page


def searched_load(results: Sequence[Capacity]) -> str:
    """The range of loads that the searches tried. It is empty if they searched different keys."""
    probes, names = [probe for each in results for probe in each.probes], {each.search for each in results}
    if not probes or len(names) > 1:
        return ""
    loads, unit = sorted(each.load for each in probes), _unit(names.pop(), probes)
    lowest = f"{load_figure(loads[0])} to " if loads[0] < loads[-1] else ""
    loop = "a closed loop" if unit == "concurrency" else "an open loop"
    return f"{loop}, in {counted(len(probes), 'probe')} at {lowest}{load_in_words(loads[-1], unit)}"


def capacity_answer(result: Capacity) -> list[str]:
    slos = [f"for {name}, {slo_in_words(slo)}" for name, slo in result.tenant_slos.items() if slo.limits_ms]
    slo = f"The SLOs are: {'; '.join(slos)}." if slos else f"The SLO is {slo_in_words(result.slo)}."
    if result.obstacles and (result.capacity or not result.faults):
        reason = result.obstacles[0].message
        return [f"The search gives no sizing. {reason}", f"As measured: {_finding(result)}", slo]
    unknown = result.cost_unknown and f"The cost is unknown. {result.cost_unknown}"
    return list(filter(None, [_finding(result), _replicas(result), _cost(result), unknown, slo]))


def planned_line(plan: ProbePlan, name: str, earlier: Sequence[Probe]) -> str:
    length = "as a short scout" if plan.length_s is None else f"for about {plan.length_s:,.0f} s"
    return f"{load_in_words(plan.load, _unit(name, earlier))}, {length}"


def progress_line(result: Capacity) -> str:
    probe, so_far = result.probes[-1], ""
    if result.capacity_low or result.capacity_high:
        so_far = f" The capacity so far: {span(result.capacity_low, result.capacity_high, load_figure)}."
    outcome = (
        "The queue kept growing"
        if probe.queue_growing
        else f"{percent(probe.attainment)} of requests were within the SLO"
    )
    return f"{outcome} ({probe.requests:,} sent).{so_far}"


def span(low: float | None, high: float | None, shown: Callable[[float], str]) -> str:
    """An interval in words. An end that is missing or zero is no bound."""
    if low and high:
        return shown(low) if low == high else f"{shown(low)} to {shown(high)}"
    return f"at least {shown(low)}" if low else f"at most {shown(high)}" if high else "unknown"


def with_interval(result: Capacity, figure: str, shown: Callable[[float], str]) -> str:
    value, low, high = result.interval(figure)
    if value is None:
        return ABSENT
    if not (low and high):
        return span(low, high, shown)
    return shown(value) if low == high else f"{shown(value)} ({span(low, high, shown)})"


def dollars(usd: float) -> str:
    """In cents, or below ten cents to three significant digits."""
    return f"${usd:,.{2 - math.floor(math.log10(usd)) if 0 < usd < 0.1 else 2}f}"


def _probes_grid(result: Capacity, folders: Sequence[Path]) -> Grid:
    rows = [
        [
            str(place + 1),
            f"{probe.load:g}",
            ABSENT if probe.partial or probe.attainment is None else "met" if probe.passed else "missed",
            percent(probe.attainment),
            number(probe.offered_load),
            number(probe.duration_s or None),
            number(probe.requests),
            ", ".join(_remarks(probe)),
        ]
        for place, probe in enumerate(result.probes)
    ]
    header = [
        "probe",
        LOAD_UNITS[_unit(result.search, result.probes)],
        "SLO",
        "within SLO",
        "offered",
        "seconds",
        "requests",
        "notes",
    ]
    note = (
        "Offered is the load that the probe's arrivals really came to. A scout is a short probe that finds the "
        "order of magnitude. Probe 1 is saved in the folder 0, and so on."
    )
    return Grid("Probes", header, rows, note, folders)


def _unit(name: str, probes: Sequence[Probe]) -> str:
    """A rate counts conversations, which are requests unless they have several turns."""
    return "conversation_rate" if name == "rate" and any(each.turns > 1 for each in probes) else name


def _remarks(probe: Probe) -> list[str]:
    remarks = {
        "scout": probe.is_scout,
        "queue grew": probe.queue_growing,
        f"{probe.failed:,} failed": probe.failed,
        "client limit": probe.client_limit,
        "stopped": probe.partial,
    }
    return [text for text, applies in remarks.items() if applies]


def _finding(result: Capacity) -> str:
    capacity, low, high = result.interval("capacity")
    caveats = {each.name: each.message for each in result.caveats}
    whose = f" of {result.tenant}" if result.tenant else ""

    def load(value: float) -> str:
        return load_in_words(value, _unit(result.search, result.probes)) + whose

    if low is None:  # see Capacity.has_interval
        met, missed = (
            load(each) if each else "no probe" for each in (result.highest_met, result.lowest_missed)
        )
        return (
            f"The SLO was met at {met} and missed at {missed}. An earlier llmbench saved this search, with probes "
            "that may have been too short for a queue to build, so the capacity may be much lower."
        )
    if not capacity:
        if "requests_failed" in caveats:
            return "No capacity was found, because requests failed even at the lowest load."
        if "no_lower_end" in caveats and result.lowest_missed:
            return (
                f"The server meets the SLO at no load that was tried, down to {load(result.lowest_missed)}."
            )
        return "The search ended before it found the capacity." + (
            f" It is at most {load(high)}." if high else ""
        )
    if high is None:
        return f"The capacity is at least {load(low)}. The search found no upper bound."
    if not _is_known(result):
        ends = f"between {load_figure(low)} and {load(high)}" if low else f"at most {load(high)}"
        would_help = not (result.predicted or result.obstacles)
        advice = " A search with a larger search.budget_s would narrow that down." * would_help
        return f"The capacity is {ends}.{advice}"
    kind = "range" if result.predicted else "95% interval"
    interval = f" ({kind} {span(low, high, load_figure)})" if low < high else ""
    doubt = " The client fell behind, so the server may sustain more." if "client_limit" in caveats else ""
    return f"Capacity: {load(capacity)}{interval} is the highest load that the server sustains within the SLO.{doubt}"


def _is_known(result: Capacity) -> bool:
    """Whether the interval is narrow enough for a single figure to stand for it."""
    return (result.capacity_high or math.inf) <= WIDE_INTERVAL * (result.capacity_low or 0)


def _replicas(result: Capacity) -> str:
    if result.target_rate is None or result.replicas is None:
        return ""
    count = with_interval(result, "replicas", number)
    count += " replica" if count in ("1", "at most 1") else " replicas"
    gpus = f" with {result.gpus:,g} GPU{'s' * (result.gpus != 1)} in all" if result.gpus else ""
    cost = f", at {with_interval(result, 'usd_per_hour', dollars)} an hour" * (
        result.usd_per_hour is not None
    )
    also = ", and that no replica is given more users at once" if result.search == "concurrency" else ""
    also += ", and that each also carries the other tenants' load" if result.tenant else ""
    return (
        f"Serving {result.target_rate:,g} req/s takes {count}{gpus}{cost}. "
        f"This assumes that the traffic is split evenly among them{also}."
    ) + " That target is below the rate of the window that was measured." * any(
        each.name == "target_below_window" for each in result.caveats
    )


def _cost(result: Capacity) -> str:
    done = []
    if _unit(result.search, result.probes) != "rate" and result.request_rate:
        done.append(f"{number(result.request_rate)} req/s")
    if result.search == "rate" and result.speedup:
        done.append(f"the trace at {load_in_words(result.speedup, 'speedup')}")
    if result.output_throughput:
        per_gpu = f" ({number(each)} for each GPU)" if (each := result.output_throughput_per_gpu) else ""
        done.append(f"{number(result.output_throughput)} output tok/s{per_gpu}")
    units = {
        "usd_per_million_output_tokens": "million output tokens",
        "usd_per_1000_requests": "1,000 requests",
    }
    costs = [
        f"{with_interval(result, figure, dollars)} per {unit}"
        for figure, unit in units.items()
        if getattr(result, figure) is not None
    ]
    clauses = [
        f"{verb} {listed(parts)}"
        for verb, parts in (("serves", done * _is_known(result)), ("costs", costs))
        if parts
    ]
    return f"At its capacity, the server {', and '.join(clauses)}." if clauses else ""


def _charts(result: Capacity, folders: Sequence[Path]) -> list[Chart]:
    found: list[Chart] = []
    x_label = f"Load ({LOAD_UNITS[_unit(result.search, result.probes)]})"
    with charts.chart(
        found,
        "Requests within the SLO at each probe",
        x_label,
        "Within the SLO (%)",
        width="medium",
        height_in=3,
    ) as axes:
        places = [(each.load, 100 * (each.attainment or 0)) for each in result.probes]
        styles = {True: ("o", charts.BLUE, "met"), False: ("X", charts.RED, "missed")}
        for job, (probe, place) in enumerate(zip(result.probes, places, strict=True)):
            marker, colour, legend = styles[probe.passed]
            is_first = all(each.passed != probe.passed for each in result.probes[:job])
            size, legend = 5 if probe.is_scout else 8, legend if is_first else ""
            axes.plot(
                *place, marker, color=colour, markersize=size, label=legend, url=charts.link_to(folders[job])
            )
        if result.capacity_low and result.capacity_high:
            ends = result.capacity_low, result.capacity_high
            axes.axvspan(*ends, color=charts.BLUE, alpha=0.12, label="capacity")
        if not result.tenant_slos:
            axes.axhline(100 * result.slo.attainment, color=charts.GREY, linestyle=":", label="required")
        axes.set_ylim(-5, 105)
        charts.scale_to_fit(axes, "x", [load for load, _ in places])
    return found
