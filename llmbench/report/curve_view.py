"""The page of a sweep over the load."""

import math
from itertools import cycle
from typing import TYPE_CHECKING

from llmbench.comparison.comparison import Comparison
from llmbench.comparison.curves import Curve, Curves
from llmbench.core.checks import Check
from llmbench.measure.measurement import PERCENTILES
from llmbench.measure.metrics import LIMITS, METRICS, SHARE
from llmbench.measure.slo import JUDGED_LATENCY
from llmbench.report import charts
from llmbench.report.answers_view import answers_line, examples_section
from llmbench.report.charts import Chart
from llmbench.report.comparison_view import study_page
from llmbench.report.grid import ABSENT, Grid, listed, number, percent
from llmbench.report.page import Page, Section
from llmbench.report.run_answer import slo_in_words
from llmbench.report.setup_view import LOAD_UNITS, has_follow_ups, load_in_words

if TYPE_CHECKING:
    from matplotlib.axes import Axes

OUTCOMES = {True: "met", False: "missed", None: ABSENT}
KNEE_NOTE = "A ring marks the knee, past which latency rises faster than throughput."
TRADEOFF_NOTE = (
    "The numbers are the loads. More load moves a point up and to the left, and a line that lies further up and "
    "to the right is better."
)


def curves_page(curves: Curves, comparison: Comparison) -> Page:
    page = study_page(comparison, f"Load curve over {curves.axis}")
    page.answer, page.checks = curves_answer(curves), _warnings(curves, comparison)
    page.answer += answers_line(comparison)
    page.sections = [
        Section("Latency against load", charts=lambda: _load_charts(curves), note=KNEE_NOTE),
        Section(
            "Speed for each user against throughput",
            charts=lambda: _tradeoff_charts(curves),
            note=TRADEOFF_NOTE,
        ),
        Section("Load curve", [_grid(curves, each) for each in curves.lines]),
        examples_section(comparison),
    ]
    return page


def curves_answer(curves: Curves) -> list[str]:
    answer, unit = [], _unit(curves)
    for line in curves.lines:
        sentences = " ".join(filter(None, [_slo_sentence(line, unit), _knee_sentence(line, unit)]))
        answer.append(
            f"With {line.label}, {sentences[0].lower()}{sentences[1:]}" if line.label else sentences
        )
    if any(each.slos.is_set for each in curves.points):
        slo = f"The SLO is {slo_in_words(curves.slo)}. " if curves.slo else ""
        answer.append(
            f"{slo}A short run can meet an SLO at a load that the server can't sustain, so use "
            f"search={curves.load_name} to find the capacity."
        )
    return answer


def _unit(curves: Curves) -> str:
    """A key of `LOAD_UNITS`."""
    has_turns = any(has_follow_ups(summary) for point in curves.points for summary in point.summaries)
    return "conversation_rate" if curves.load_name == "rate" and has_turns else curves.load_name


def _slo_sentence(line: Curve, name: str) -> str:
    met, missed = ([each.load for each in line.points if each.holds is outcome] for outcome in (True, False))
    if met and missed and max(met) > min(missed):
        met_at, missed_at = (listed([f"{load:g}" for load in loads]) for loads in (met, missed))
        return f"The SLO is met at {met_at} {LOAD_UNITS[name]}, but missed at {missed_at}."
    if met and missed:
        return f"The SLO is met up to {load_in_words(met[-1], name)}, and missed from {load_in_words(missed[0], name)}."
    if met:
        return f"The SLO is met up to {load_in_words(met[-1], name)}, and no run missed it."
    return f"The SLO is missed from {load_in_words(missed[0], name)}, and no run met it." if missed else ""


def _knee_sentence(line: Curve, name: str) -> str:
    first, last = line.points[0], line.points[-1]
    if knee := line.knee:
        return f"The knee is near {load_in_words(knee.load, name)}: past it, latency rises faster than throughput."
    if first is last or not any(each.power for each in line.points):
        return "Too few runs completed requests to show a knee."
    if last.power > first.power:
        return f"There is no knee up to {load_in_words(last.load, name)}: throughput still rises faster than latency."
    return (
        f"The knee is at or below {load_in_words(first.load, name)}: latency outgrows throughput from there."
    )


def _warnings(curves: Curves, comparison: Comparison) -> list[Check]:
    """A growing queue is what the curve is there to show, so the table notes it instead."""
    raised: dict[str, dict[str, str]] = {}
    for line in curves.lines:
        for point in line.points:
            place = f"{line.label} {curves.load_name}={point.load:g}".strip()
            for name in point.checks.keys() - {"queue_growing"}:
                raised.setdefault(name, {})[place] = point.checks[name]
    own = []
    for name, messages in sorted(raised.items()):
        first, *others = messages
        also = f" The same warning applies at {listed(others)}." if others else ""
        own.append(Check(name, f"At {first}: {messages[first].rstrip('.')}.{also}"))
    return own + [each for each in comparison.warnings if each.name == "lost_jobs"]


def _latency_keys(curves: Curves) -> dict[str, str]:
    """For each limit, the metric at the percentile that is nearest to what the SLO asks for."""
    wanted = 100 * curves.slo.attainment if curves.slo else 95
    statistic = min(PERCENTILES, key=lambda name: abs(PERCENTILES[name] - wanted))
    keys = {name: f"{statistic}_{judged}_ms" for name, judged in JUDGED_LATENCY.items()}
    return {name: key for name, key in keys.items() if _is_known(curves, key)}


def _is_known(curves: Curves, key: str) -> bool:
    return any(each.mean(key) is not None for each in curves.points)


def _latency_title(name: str, key: str) -> str:
    return f"{key.partition('_')[0]} {LIMITS[name]}"


def _grid(curves: Curves, line: Curve) -> Grid:
    columns = {
        "slo_attainment": "within SLO",
        "offered_request_rate": "offered (req/s)",
        "request_throughput": "completed (req/s)",
        "output_throughput": "output (tok/s)",
        "inputs_per_s": "inputs/s",
        "output_throughput_per_user": "tok/s per user",
        **{key: f"{_latency_title(name, key)} (ms)" for name, key in _latency_keys(curves).items()},
    }
    columns = {key: title for key, title in columns.items() if _is_known(curves, key)}
    has_slo, rows = "slo_attainment" in columns, []
    for point in line.points:
        figures = [(percent if METRICS[key].unit == SHARE else number)(point.mean(key)) for key in columns]
        remarks = {"knee": point is line.knee, "queue grew": "queue_growing" in point.checks}
        remarks[f"{percent(point.mean('failure_rate'))} failed"] = bool(point.mean("failure_rate"))
        notes = ", ".join(text for text, applies in remarks.items() if applies)
        rows.append([f"{point.load:g}", *[OUTCOMES[point.holds]] * has_slo, *figures, notes])
    header = [LOAD_UNITS[_unit(curves)], *["SLO"] * has_slo, *columns.values(), "notes"]
    note = (
        "Each figure is the mean over the repeats." if any(len(each.runs) > 1 for each in line.points) else ""
    )
    links = [each.runs[0] for each in line.points]
    return Grid(line.label or "Load curve", header, rows, note, links)


def _load_charts(curves: Curves) -> list[Chart]:
    found: list[Chart] = []
    x_label, limits_ms = f"Load ({LOAD_UNITS[_unit(curves)]})", curves.slo.limits_ms if curves.slo else {}
    shown = {
        key: (_latency_title(name, key), limits_ms.get(name)) for name, key in _latency_keys(curves).items()
    }
    for key in ("request_throughput", "request_goodput"):
        shown |= {key: (METRICS[key].label, None)} if _is_known(curves, key) else {}
    for key, (title, limit_ms) in shown.items():
        with charts.chart(found, title, x_label, METRICS[key].unit) as axes:
            values = _draw_lines(axes, curves, None, key)
            if limit_ms:
                axes.axhline(limit_ms, color=charts.RED, linestyle=":", label="SLO limit")
            charts.scale_to_fit(axes, "x", [each.load for each in curves.points])
            charts.scale_to_fit(axes, "y", [*values, *filter(None, [limit_ms])])
            charts.start_at_zero(axes, "y")
    return found


def _tradeoff_charts(curves: Curves) -> list[Chart]:
    found: list[Chart] = []
    per_user, per_gpu = "output_throughput_per_user", "output_throughput_per_gpu"
    has_gpus = all(each.mean(per_gpu) is not None for each in curves.points if each.mean(per_user))
    total, whose = (per_gpu, "GPU") if has_gpus else ("output_throughput", "server")
    if _is_known(curves, per_user):
        title = f"Tokens a second per user against tokens a second per {whose}"
        title += "" if has_gpus else " (set engine.gpus to have it per GPU)"
        with charts.chart(
            found, title, "tok/s per user", f"tok/s per {whose}", width="medium", height_in=3.2
        ) as axes:
            _draw_lines(axes, curves, per_user, total)
            charts.start_at_zero(axes, "xy")
    return found


def _draw_lines(axes: "Axes", curves: Curves, x_key: str | None, y_key: str) -> list[float]:
    """With no `x_key`, against the load. Returns the heights that it drew."""
    heights = []
    for line, colour, marker in zip(curves.lines, cycle(charts.COLOURS), cycle(charts.MARKERS)):
        places = [(each, each.mean(x_key) if x_key else each.load, each.mean(y_key)) for each in line.points]
        known = [(point, x, y) for point, x, y in places if x is not None and y is not None]
        heights += [y for _, _, y in known]
        legend = charts.label(line.label)
        axes.plot(
            [x for _, x, _ in known], [y for _, _, y in known], color=colour, marker=marker, label=legend
        )
        for point, x, y in known:
            if point is line.knee:
                axes.plot(x, y, "o", color=colour, markersize=12, fillstyle="none")
            axes.plot(x, y, marker, color=colour, markersize=6, url=charts.link_to(point.runs[0]))
        if x_key:
            _name_points(axes, [(f"{point.load:g}", x, y) for point, x, y in known], colour)
    return heights


def _name_points(axes: "Axes", points: list[tuple[str, float, float]], colour: str) -> None:
    """Past the knee the points coincide, so a point that is close to the last named one gets no name."""
    last = None
    for name, x, y in points:
        if last is None or not all(
            math.isclose(*pair, rel_tol=0.12) for pair in zip(last, (x, y), strict=True)
        ):
            axes.annotate(name, (x, y), (7, 5), textcoords="offset points", color=colour)
            last = x, y
