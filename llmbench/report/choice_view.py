"""The page that ranks several capacity searches."""

from pathlib import Path

from llmbench.capacity.choice import Choice
from llmbench.capacity.result import Capacity
from llmbench.core.checks import Check
from llmbench.core.sweep_folder import sweep_of
from llmbench.report import charts
from llmbench.report.capacity_view import capacity_answer, dollars, searched_load, with_interval
from llmbench.report.charts import Chart
from llmbench.report.grid import ABSENT, Grid, listed, number
from llmbench.report.page import Page, Section
from llmbench.report.run_answer import slo_in_words
from llmbench.report.setup_view import command_of, load_figure, page_about, read_runs

# Each figure's heading, how it is written, and what follows it in a sentence.
FIGURES = {
    "capacity": ("capacity", load_figure, ""),
    "request_rate": ("capacity (req/s)", load_figure, "req/s"),
    "usd_per_1000_requests": ("cost per 1,000 requests", dollars, "per 1,000 requests"),
    "usd_per_million_output_tokens": ("cost per million output tokens", dollars, "per million output tokens"),
    "replicas": ("replicas", number, ""),
    "usd_per_hour": ("cost per hour", dollars, "an hour"),
}


def choice_page(choice: Choice) -> Page:
    folders = [Path(each.folder) for each in choice.candidates]
    runs = read_runs(each / "0" for each in folders)
    origins = dict.fromkeys(sweep.path if (sweep := sweep_of(each)) else each for each in folders)
    page = page_about(
        runs,
        f"Capacity and cost of {len(folders)} configurations",
        commands=map(command_of, origins),
        load=searched_load([each.result for each in choice.candidates if each.result]),
    )
    page.answer, page.checks = choice_answer(choice), _warnings(choice)
    page.sections = [Section("Capacity and cost", [_grid(choice)], charts=lambda: _charts(choice))]
    return page


def choice_answer(choice: Choice) -> list[str]:
    best, *others = choice.candidates
    old = [
        (each.label, each.result)
        for each in choice.candidates
        if each.result and not each.result.has_interval
    ]
    if old:
        opening = "These searches can't be ranked, because an earlier llmbench saved some with no interval."
        return [opening, *(f"{label}: {capacity_answer(result)[0]}" for label, result in old)]
    if choice.best is None or best.result is None:
        reasons = [each.message for each in choice.warnings if each.name == "workloads_differ"]
        reasons += [each.message for each in choice.warnings if each.consequence.stops_sizing]
        return reasons[:1] or ["No search found a load at which its server meets the SLO."]
    _, shown, unit = FIGURES[choice.basis]
    is_cost, result = choice.basis != "request_rate", best.result

    def figure(result: Capacity | None) -> str:
        known = result and getattr(result, choice.basis) is not None
        return f"{with_interval(result, choice.basis, shown)} {unit}" if result and known else "no figure yet"

    target = f" for {result.target_rate:,g} req/s" if choice.basis == "usd_per_hour" else ""
    if choice.is_clear:
        claim = f"is the cheapest that meets the SLO{target}" if is_cost else "has the highest capacity"
        answer = [f"{best.label} {claim}: {figure(result)}."]
        ranked = [each for each in others if each.result and each.result.request_rate]
        answer += [f"Next is {each.label}: {figure(each.result)}." for each in ranked[:1]]
    else:
        tied = [best, *(each for each in others if each.label in choice.rivals)]
        aspect = f"in cost{target}" if is_cost else "in capacity"
        answer = [
            f"{listed([each.label for each in tied])} can't be told apart {aspect}.",
            "; ".join(f"{each.label}: {figure(each.result)}" for each in tied)
            + ". Searches with a larger search.budget_s and a smaller search.precision give narrower intervals.",
        ]
    if target:
        answer.append("The replica counts assume that the traffic is split evenly.")
    if not is_cost and result.usd_per_1000_requests is None:
        answer.append("To rank them by cost, set engine.usd_per_hour.")
    if not result.tenant_slos and all(each.name != "slo_differs" for each in choice.warnings):
        answer.append(f"The SLO is {slo_in_words(result.slo)}.")
    return answer


def _warnings(choice: Choice) -> list[Check]:
    """A caveat that several searches share is said once."""
    labels: dict[Check, list[str]] = {}
    for each in choice.candidates:
        for caveat in each.result.caveats if each.result else ():
            labels.setdefault(caveat, []).append(each.label)
    names = {each.name for each in labels}
    shared = [Check(each.name, f"{listed(own)}: {each.message}") for each, own in labels.items()]
    return [each for each in choice.warnings if each.name not in names] + shared


def _grid(choice: Choice) -> Grid:
    results = [each.result for each in choice.candidates if each.result]
    figures = [name for name in FIGURES if any(getattr(each, name) is not None for each in results)]
    figures.sort(key=lambda name: (name != choice.basis, name != "replicas"))  # the answer comes first
    searched = {each.search for each in results}
    if "capacity" in figures and (searched == {"rate"} or len(searched) > 1):
        figures.remove("capacity")
    header = [
        "",
        *(f"capacity ({min(searched)})" if name == "capacity" else FIGURES[name][0] for name in figures),
    ]
    rows = [
        [
            each.label,
            *(
                with_interval(each.result, name, FIGURES[name][1]) if each.result else ABSENT
                for name in figures
            ),
        ]
        for each in choice.candidates
    ]
    note = "The best is first. The figures in brackets are 95% intervals."
    if any(ABSENT in row for row in rows):
        note += " A dash means that the search found no capacity, or had no price."
    links = [Path(each.folder) if each.result else None for each in choice.candidates]
    return Grid("Capacity and cost", header, rows, note, links)


def _charts(choice: Choice) -> list[Chart]:
    found: list[Chart] = []
    for name in ("request_rate", "usd_per_1000_requests", "usd_per_hour"):
        intervals = [(each.label, *each.result.interval(name)) for each in choice.candidates if each.result]
        rows = [(label, value, low, high) for label, value, low, high in intervals if value and low and high]
        if not rows:
            continue
        title = FIGURES[name][0].capitalize()
        x_label = "req/s" if name == "request_rate" else "USD"
        with charts.chart(found, title, x_label, "", height_in=charts.rows_height_in(len(rows))) as axes:
            labels, values, lows, highs = zip(*rows, strict=True)
            axes.barh(range(len(rows)), values, charts.BAR_HEIGHT)
            axes.hlines(range(len(rows)), lows, highs, color="black")
            charts.name_rows(axes, labels)
    return found
