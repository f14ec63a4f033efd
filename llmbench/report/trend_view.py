"""The page of a trend."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from functools import partial

from llmbench.comparison.gate import GateStatus
from llmbench.comparison.trend import Course, FollowedSeries, Trend, TrendChange
from llmbench.comparison.trend.fit import MIN_RUNS
from llmbench.comparison.trend.standing import Standing, trend_status
from llmbench.comparison.variants import SavedRun
from llmbench.measure.metrics import find_metric
from llmbench.report import charts
from llmbench.report.grid import ABSENT, Grid, counted, listed, number
from llmbench.report.junit import Case
from llmbench.report.page import Page, Section
from llmbench.report.setup_view import page_about

MAX_SENTENCES = 6
MAX_COINCIDENCES = 4
MAX_LEFT_OUT = 20
MAX_CHARTED_SERIES = 12
CHART_NOTE = (
    "A dot is a run, and the grey line is the fitted level. A dashed line marks a change, and a band a creep."
)
DAY_S = 86_400
GATE_WORDS = {
    GateStatus.PASSED: "The gate passed: no metric is worse than its best level by more than its margin.",
    GateStatus.REGRESSION: "The gate failed: a regression has been neither mended nor accepted.",
    GateStatus.NOTHING_TO_COMPARE: "The gate has nothing to compare.",
    GateStatus.CANNOT_TELL: "The gate can't tell: no regression is shown, but one is not ruled out.",
}
METHOD = (
    "Each series is fitted as a level with steps and creeps. A change is reported only if noise that is new each night "
    "would explain it in fewer than 1 of 20 series. What else changed there is a lead, and no proof of a cause."
)


def trend_page(trend: Trend, latest: Sequence[SavedRun], command: Sequence[str]) -> Page:
    """`latest` are the runs of the last night."""
    points = [point for series in trend.series for point in series.runs]
    first, last = (_date(pick(each.started_unix_s for each in points)) for pick in (min, max))
    page = page_about(latest, f"Trend of {counted(len(points), 'run')}", commands=[command])
    page.setup = [
        ("Runs", f"{len(points):,} from {first} to {last}"),
        *(("Last run" if label == "Date" else label, text) for label, text in page.setup),
    ]
    left_out = [("", each) for each in trend.left_out[:MAX_LEFT_OUT]]
    sections = [
        Section(
            _title(each), [_levels_grid(each)], charts=partial(_charts, each, trend.changes), note=CHART_NOTE
        )
        for each in [each for each in trend.series if each.metrics][:MAX_CHARTED_SERIES]
    ]
    page.answer, page.method = [*_gate_answer(trend.gate), *_answer(trend)], METHOD
    page.sections = [
        Section("Changes", [_changes_grid(trend)] if trend.changes else []),
        *sections,
        Section("Left out", facts=left_out),
    ]
    return page


def trend_cases(trend: Trend) -> list[Case]:
    return [
        Case(each.series or "trend", each.metric, each.status, _standing(each)) for each in trend.gate or ()
    ]


def _gate_answer(gate: list[Standing] | None) -> list[str]:
    if gate is None:
        return []
    unpassed = sorted(
        (each for each in gate if each.status != "passed"), key=lambda it: it.status != "regression"
    )
    return [GATE_WORDS[trend_status(gate)], *dict.fromkeys(map(_standing, unpassed[:MAX_SENTENCES]))]


def _standing(standing: Standing) -> str:
    sentences = []
    if standing.change_pct is not None:
        unit = " points" if find_metric(standing.metric).own_key == "score" else "%"
        sentences.append(
            f"Since {standing.since_run}, {find_metric(standing.metric).label_in_sentence} has changed by "
            f"{standing.change_pct:+.1f}{unit} (95% interval: {standing.low_pct:+.1f}{unit} to "
            f"{standing.high_pct:+.1f}{unit}), and its margin is {standing.margin_pct:g}{unit}."
        )
    if standing.reason:
        sentences.append(standing.reason)
    if standing.status == "regression":
        sentences.append(f"If that is intended, add --accept {standing.run_to_accept}.")
    text = " ".join(sentences) or f"No regression of {standing.metric} is shown."
    return f"{standing.series}: {text}" if standing.series else text


def _answer(trend: Trend) -> Iterator[str]:
    fitted = [each for each in trend.series if any(it.noise_pct is not None for it in each.metrics.values())]
    runs = counted(sum(len(each.runs) for each in fitted), "run")
    places: dict[tuple[str, str, str], list[TrendChange]] = {}
    for change in trend.changes:
        places.setdefault((change.series, change.first_run, change.last_run), []).append(change)
    if not fitted:
        yield f"Can't tell: a trend needs at least {MIN_RUNS} runs of one workload that have a value."
    elif not places:
        yield f"No metric stepped or crept in {runs}, beyond what their noise explains."
    # Regressions come first, and the latest first among them.
    times = {point.name: point.started_unix_s for series in trend.series for point in series.runs}
    ordered = sorted(
        places.values(), key=lambda own: (not any(it.is_worse for it in own), -times[own[0].first_run])
    )
    yield from map(_sentence, ordered[:MAX_SENTENCES])
    if len(ordered) > MAX_SENTENCES:
        yield f"The table has the changes at {len(ordered) - MAX_SENTENCES} more runs."
    if len(trend.series) > 1:
        short = len(trend.series) - len(fitted)
        yield (
            f"The runs differ in their workload, tool or set-up, so they are followed as {len(trend.series)} series."
            + f" Of these, {short} can't show a change with fewer than {MIN_RUNS} runs."
            * bool(fitted and short)
        )
    if trend.left_out:
        yield f"The trend leaves out {counted(len(trend.left_out), 'result')}."


def _sentence(changes: list[TrendChange]) -> str:
    """The changes are those of one series at one run."""
    first = changes[0]
    where = (
        f"From {first.first_run} to {first.last_run}" if first.kind == "creep" else f"At {first.first_run}"
    )
    moved = listed(
        [
            f"{find_metric(each.metric).label_in_sentence} by {each.change_pct:+,.1f}%"
            + f" (95% interval: {_interval(each)})" * (each is first)
            for each in changes
        ]
    )
    also = [
        f"{each.what} from {each.before} to {each.after}"
        + f" (at {each.run})" * (each.run != first.first_run)
        for each in first.also_changed[:MAX_COINCIDENCES]
    ]
    kind = "a regression" if any(each.is_worse for each in changes) else "an improvement"
    kind = "a change" if first.is_worse is None else kind
    verb = "crept in, and changed" if first.kind == "creep" else "changed"
    lead = f"{first.series}: " if first.series else ""
    rest = (
        f"What else changed there: {'; '.join(also)}."
        if also
        else "Nothing else that is recorded changed there."
    )
    return f"{lead}{where}, {kind} {verb} {moved}. {rest}"


def _changes_grid(trend: Trend) -> Grid:
    rows = [
        [
            " ".join(filter(None, [each.series, find_metric(each.metric).label])),
            {True: "regression", False: "improvement", None: "change"}[each.is_worse],
            each.first_run if each.kind == "step" else f"creep from {each.first_run} to {each.last_run}",
            f"{each.change_pct:+,.1f}%",
            _interval(each),
        ]
        for each in trend.changes
    ]
    return Grid("Changes", ["", "result", "first run", "change", "95% interval"], rows)


def _levels_grid(series: FollowedSeries) -> Grid:
    rows = []
    for key, course in series.metrics.items():
        noise = ABSENT if course.noise_pct is None else f"{course.noise_pct:.1f}%"
        figures = (course.levels[0], course.levels[-1], course.values[-1])
        rows.append([find_metric(key).title, str(len(course.runs)), *map(number, figures), noise])
    outliers = dict.fromkeys(
        run
        for course in series.metrics.values()
        for run, level in zip(course.runs, course.levels, strict=True)
        if level is None and course.noise_pct is not None
    )
    note = "The noise is the standard deviation of a run around its level."
    if outliers:
        note += f" A run that stands out alone is no change, and the fit leaves it out: {listed(list(outliers)[:10])}."
    return Grid(_title(series), ["", "runs", "first level", "level now", "last run", "noise"], rows, note)


def _charts(series: FollowedSeries, changes: Sequence[TrendChange]) -> list[charts.Chart]:
    drawn: list[charts.Chart] = []
    origin_s = series.runs[0].started_unix_s
    days = {each.name: (each.started_unix_s - origin_s) / DAY_S for each in series.runs}
    for key, course in series.metrics.items():
        metric, own = find_metric(key), [it for it in changes if (it.series, it.metric) == (series.name, key)]
        with charts.chart(
            drawn, metric.label, f"Days from {_date(origin_s)}", metric.title, "medium"
        ) as axes:
            axes.plot(
                [days[each] for each in course.runs], course.values, "o", color=charts.BLUE, markersize=3
            )
            axes.plot(*_level_line(course, days), color=charts.GREY)
            for change in own:
                colour = charts.RED if change.is_worse else charts.COLOURS[2]
                label = charts.label(
                    f"{change.change_pct:+,.1f}% {'at' if change.kind == 'step' else 'from'} {change.first_run}"
                )
                axes.axvline(
                    days[change.first_run],
                    color=colour,
                    linestyle="--",
                    label=label if len(own) <= MAX_SENTENCES else None,
                )
                axes.axvspan(
                    days[change.first_run], days[change.last_run], color=colour, alpha=0.1, linewidth=0
                )
    return drawn


def _level_line(course: Course, days: dict[str, float]) -> tuple[list[float], list[float]]:
    fitted = [
        (days[run], level) for run, level in zip(course.runs, course.levels, strict=True) if level is not None
    ]
    return [day for day, _ in fitted], [level for _, level in fitted]


def _title(series: FollowedSeries) -> str:
    return f"Series {series.name}" if series.name else "Metrics"


def _interval(change: TrendChange) -> str:
    return f"{change.low_pct:+,.1f}% to {change.high_pct:+,.1f}%"


def _date(unix_s: float) -> str:
    return f"{datetime.fromtimestamp(unix_s, UTC):%Y-%m-%d}"
