"""Changes the page of a result that is predicted: it says so, gives the ranges, and names the run that confirms it."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from llmbench.capacity.choice import Choice
from llmbench.capacity.result import Capacity
from llmbench.comparison.comparison import Comparison
from llmbench.comparison.predictions import CONFIRMED_METRICS, PredictionError
from llmbench.core.checks import Check
from llmbench.core.records import Metrics
from llmbench.core.run_folder import RunFolder
from llmbench.measure.metrics import METRICS, SHARE
from llmbench.measure.summary import Analysis
from llmbench.report.capacity_view import capacity_answer, dollars, with_interval
from llmbench.report.grid import ABSENT, Grid, counted, joined, listed, number, percent
from llmbench.report.page import Page, Section
from llmbench.report.run_answer import slo_in_words
from llmbench.report.setup_view import command_line, read_runs

LEAD = "Predicted, not measured."
MAIN_METRICS = ("median_ttft_ms", "median_tpot_ms", "median_e2el_ms", "output_throughput", "slo_attainment")
EXPECTED_OF_A_CONFIRMATION = ("server", "hardware", "open_loop")
RANGE_NOTE = (
    "A range runs from the fastest to the slowest server that the profile allows, so it widens near capacity."
)


def as_prediction(page: Page, result: object) -> Page:
    """`result` is what the page shows: a run, a capacity with its folder, a choice or a comparison."""
    if all(each.name != "predicted" for each in page.checks):
        return page
    page.title = f"Predicted: {page.title[0].lower()}{page.title[1:]}"
    match result:
        case Analysis():
            _of_run(page, result)
        case (Capacity() as capacity, Path() as folder):
            _of_search(page, capacity, folder)
        case Choice():
            _of_choice(page, result)
        case Comparison():
            _of_comparison(page, result)
    return page


def _of_run(page: Page, run: Analysis) -> None:
    summary = run.summary
    if beyond := _beyond(page.checks):
        page.answer, page.headlines, page.sections = [beyond], [], page.sections[-1:]
        return
    ranges, errors_pct = summary["prediction_range"], summary["prediction_error_pct"]
    phrases = [
        f"{_range(key, summary)} in {METRICS[key].label_in_sentence}" for key in MAIN_METRICS if key in ranges
    ]
    is_close = len(set(ranges.get("slo_met", ()))) > 1
    doubt = (
        " The SLO is too close to call: it is met at one end of the range, and missed at the other."
        * is_close
    )
    page.answer[0] = f"{LEAD} {page.answer[0]}{doubt}"
    page.answer += [f"The ranges are {listed(phrases)}."] * bool(phrases) + _confirming(run.folder)
    rows = [
        [
            METRICS[key].title,
            *(_figure(key, each) for each in (summary[key], *ranges[key])),
            f"{errors_pct[key]:.1f}%" if key in errors_pct else ABSENT,
        ]
        for key in (*CONFIRMED_METRICS, "p99_ttft_ms", "usd_per_million_output_tokens")
        if key in ranges
    ]
    note = f"{RANGE_NOTE} The last column is the profile's mean error on loads that it was not fitted to."
    grid = Grid("Uncertainty", ["", "predicted", "from", "to", "profile's error"], rows, note)
    page.sections.insert(0, Section("Uncertainty", [grid] * bool(rows)))


def _of_search(page: Page, result: Capacity, folder: Path) -> None:
    if beyond := _beyond(result.caveats):
        page.answer = [beyond]
        return
    answer = _replicas_answer(result) if result.search == "replicas" else capacity_answer(result)
    page.answer = [f"{LEAD} {answer[0]}", *answer[1:], RANGE_NOTE]
    page.answer += _confirming(RunFolder(folder / "0")) if result.probes[0].passed else []


def _replicas_answer(result: Capacity) -> list[str]:
    slos = [f"for {name}, {slo_in_words(slo)}" for name, slo in result.tenant_slos.items() if slo.limits_ms]
    slo = f"The SLO is {'; '.join(slos) or slo_in_words(result.slo)}."
    if result.replicas is None:
        reason = next(
            each for each in result.caveats if each.consequence.stops_sizing or each.name == "no_lower_end"
        )
        return [f"The search gives no number of replicas. {reason.message}", slo]
    costs = [
        f"{with_interval(result, figure, dollars)} {unit}"
        for figure, unit in (
            ("usd_per_hour", "an hour"),
            ("usd_per_million_output_tokens", "per million output tokens"),
        )
        if getattr(result, figure)
    ]
    gpus = f" That is {result.gpus:,g} GPU{'s' * (result.gpus != 1)}." if result.gpus else ""
    cost = f"It costs {', or '.join(costs)}." if costs else result.cost_unknown
    fewest = f"The fewest replicas that keep the SLO over the whole workload: {_replicas(result)}.{gpus}"
    return list(filter(None, [fewest, cost, slo]))


def _replicas(result: Capacity) -> str:
    count, low, high = result.interval("replicas")
    if high is None:
        return f"{count:,} (range {low:,} and up, since the slowest server misses the SLO with any number)"
    return f"{count:,} (range {low:,} to {high:,})" if low != high else f"{count:,} (throughout the range)"


def _of_choice(page: Page, choice: Choice) -> None:
    results = [(each.label, each.result) for each in choice.candidates if each.result]
    if choice.best and all(result.search == "replicas" for _, result in results):
        claim = "is the cheapest" if choice.basis == "usd_per_hour" else "needs the fewest replicas"
        doubt = f", but its range overlaps that of {listed(choice.rivals)}" if choice.rivals else ""
        page.answer = [f"{choice.best} {claim}{doubt}."]
        for label, result in results:
            cost = result.usd_per_hour and f"{with_interval(result, 'usd_per_hour', dollars)} an hour"
            figures = (
                joined(f"the replicas are {_replicas(result)}", cost, separator=", at ")
                if result.replicas
                else ""
            )
            page.answer.append(f"With {label}, {figures or 'there is no answer'}.")
    page.answer[0] = f"{LEAD} {page.answer[0]}"
    page.answer.append(f"{RANGE_NOTE} Each search's own report gives the run that confirms it.")


def _of_comparison(page: Page, comparison: Comparison) -> None:
    gate = [each for each in page.answer[:1] if each.startswith("The gate")]
    if errors := comparison.prediction_errors:
        page.title, page.method = "A prediction against its measurement", ""
        page.answer = [*gate, *_error_sentences(errors)]
        page.checks = [each for each in page.checks if each.name not in EXPECTED_OF_A_CONFIRMATION]
        page.sections = [Section("The prediction's error", [_errors_grid(errors)])]
        return
    runs = read_runs(each.runs[0] for each in comparison.variants)
    keys = [
        key for key in MAIN_METRICS if any(key in run.summary.get("prediction_range", ()) for run in runs)
    ]
    rows = [
        [variant.label, *(_with_range(key, run.summary) for key in keys)]
        for variant, run in zip(comparison.variants, runs, strict=False)
    ]
    header = ["", *(METRICS[key].title for key in keys)]
    grid = Grid("Predictions with their ranges", header, rows, RANGE_NOTE, [run.path for run in runs])
    page.sections.insert(0, Section("Predictions with their ranges", [grid] * bool(keys)))
    if page.method:  # a table of changes, whose sentences would only say that nothing is decided
        page.answer, page.method = [*gate, *_change_sentences(comparison)], ""
    page.answer[:1] = [joined(LEAD, *page.answer[:1], separator=" ")]
    page.answer.append("Each run's own report gives the real run that confirms it.")


def _change_sentences(comparison: Comparison) -> list[str]:
    changes = [
        each for each in comparison.comparisons if each.metric in comparison.deciding and each.change_pct
    ]
    return [
        f"With {each.variant}, {METRICS[each.metric].label_in_sentence} changes by {each.change_pct:+.1f}%"
        + (f" (range {each.low_pct:+.1f}% to {each.high_pct:+.1f}%)" if each.high_pct is not None else "")
        + f" from {each.baseline_variant}."
        for each in changes
        if each.metric in METRICS
    ]


def _error_sentences(errors: Sequence[PredictionError]) -> list[str]:
    sentences = []
    for pair in dict.fromkeys((each.prediction, each.measurement) for each in errors):
        own = [each for each in errors if (each.prediction, each.measurement) == pair]
        phrases = [
            f"{each.error_pct:+.1f}% in {METRICS[each.metric].label_in_sentence}"
            for each in own
            if each.metric in MAIN_METRICS
        ]
        within = sum(each.is_within for each in own)
        sentences.append(
            f"The prediction's error is {listed(phrases)}. Its ranges hold {within} of the "
            f"{counted(len(own), 'measured figure')}."
        )
    return sentences


def _errors_grid(errors: Sequence[PredictionError]) -> Grid:
    is_one_pair = len({(each.prediction, each.measurement) for each in errors}) == 1
    rows = [
        [
            METRICS[each.metric].title
            + f" ({each.prediction} against {each.measurement})" * (not is_one_pair),
            *(_figure(each.metric, value) for value in (each.predicted, each.low, each.high, each.measured)),
            f"{each.error_pct:+.1f}%",
            "yes" if each.is_within else "no",
        ]
        for each in errors
    ]
    header = ["", "predicted", "from", "to", "measured", "error", "in range"]
    return Grid(
        "The prediction's error", header, rows, "A positive error means that the prediction was too high."
    )


def _beyond(checks: Sequence[Check]) -> str | None:
    return next(
        (f"There is no prediction. {each.message}" for each in checks if each.name == "beyond_profile"), None
    )


def _confirming(folder: RunFolder) -> list[str]:
    if not (prediction := folder.holds_run() and folder.read_provenance().prediction):
        return []
    compare = f"llmbench compare {shlex.quote(str(folder.path))} THAT_RUN"
    return [
        f"To confirm it, run: {command_line(prediction.confirm)}",
        f"Then this gives the prediction's error: {compare}",
    ]


def _figure(key: str, value: float) -> str:
    return percent(value) if METRICS[key].unit == SHARE else number(value)


def _range(key: str, summary: Metrics) -> str:
    ends = " to ".join(dict.fromkeys(_figure(key, each) for each in summary["prediction_range"][key]))
    return f"{ends} {METRICS[key].unit.replace(SHARE, '')}".strip()


def _with_range(key: str, summary: Metrics) -> str:
    if not (ends := summary.get("prediction_range", {}).get(key)):
        return ABSENT if summary.get(key) is None else _figure(key, summary[key])
    return f"{_figure(key, summary[key])} ({' to '.join(_figure(key, each) for each in ends)})"
