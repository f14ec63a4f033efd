"""The page of a comparison."""

import math
from collections import Counter
from pathlib import Path

from msgspec.structs import replace

from llmbench.comparison.changes import Change
from llmbench.comparison.comparison import Comparison, Estimate
from llmbench.comparison.gate import GateStatus, can_stop, gate_status, gated_changes, is_out_of_reach
from llmbench.comparison.speedup import Speedup
from llmbench.comparison.variants import OPTION_KEYS
from llmbench.core.sweep_folder import sweep_of
from llmbench.measure.metrics import find_metric
from llmbench.report import sweep_charts
from llmbench.report.answers_view import answers_section, examples_section, with_answers
from llmbench.report.grid import ABSENT, Grid, counted, listed, number
from llmbench.report.page import Page, Section
from llmbench.report.setup_view import command_of, page_about, read_runs

MAX_SENTENCES = 6
METHODS = {
    "interleaved": "The repeats took turns, so they are compared in pairs.",
    "nights": "The intervals come from how much the earlier results differ from each other.",
}
SEPARATE_SERVERS = (
    "The variants ran on separate servers, so a lasting difference between their machines counts as a part of the "
    "change. To rule that out, swap the servers' roles."
)
MAX_PROGRESS_WIDTH_PCT = 100  # a wider interval says nothing yet
EARLY_SHARE = 0.9  # of the budget
STOPPED_EARLY = "The gate stopped early, because the time that was left was unlikely to decide it."
GATE_WORDS = {
    GateStatus.PASSED: "The gate passed: every metric is shown to be no worse than its margin.",
    GateStatus.REGRESSION: "The gate failed: there is a regression.",
    GateStatus.NOTHING_TO_COMPARE: "The gate has nothing to compare.",
    GateStatus.CANNOT_TELL: "The gate can't tell: no regression is shown, but one is not ruled out.",
}


def comparison_page(comparison: Comparison, *, as_gate: bool = False) -> Page:
    axes = [axis for axis in comparison.variants[0].axes if axis != "side"]
    page = study_page(comparison, f"Comparison over {listed(axes)}" if axes else "Comparison")
    page.answer, page.method = answer(comparison, as_gate=as_gate), method(comparison)
    page.sections = [section(comparison) for section in SECTIONS]
    return page


def study_page(comparison: Comparison, title: str) -> Page:
    """The page of compared runs, as yet with no answer and no sections."""
    runs = read_runs(each.runs[0] for each in comparison.variants)
    origins = [sweep.path if (sweep := sweep_of(run.path)) else run.path for run in runs]
    commands = {path: command_of(path) for path in dict.fromkeys(origins)}
    own = [commands[path] or run.provenance.command for path, run in zip(origins, runs, strict=True)]
    page = page_about(runs, title, commands=own)
    page.checks = comparison.warnings
    return page


def answer(comparison: Comparison, *, as_gate: bool = False) -> list[str]:
    """A sentence for each deciding metric of each variant."""
    lines = [GATE_WORDS[gate_status(comparison)]] if as_gate else []
    warned = {each.message for each in comparison.warnings}  # these follow the answer anyway
    uncompared = [each for each in comparison.uncompared if each not in warned]
    if len(comparison.variants) == 1:
        return [*lines, "All the runs have the same config, so there is nothing to compare.", *uncompared]
    changes = gated_changes(comparison)
    if len(changes) > MAX_SENTENCES:
        counts = ", ".join(
            f"{count} {name}" for name, count in Counter(each.decision for each in changes).items()
        )
        lines.append(f"The {len(changes)} comparisons came out as follows: {counts}.")
        changes = [each for each in changes if each.decision in ("regression", "improvement")][:MAX_SENTENCES]
    lines += with_answers(comparison, [(change.variant, sentence(change)) for change in changes])
    lines += [STOPPED_EARLY] * _has_given_up(comparison)
    failing = [] if any(change.fails_more for change in changes) else comparison.failing
    remedies = tuple(each.remedy for each in comparison.answers)  # a warning gives these
    overruling = [
        text
        for text in (*comparison.lost_slos, *comparison.barred)
        if not text.endswith(remedies)
        and not any(
            change.reason and text.endswith(change.reason.removeprefix("It can't pass."))
            for change in changes
        )
    ]
    return list(dict.fromkeys([*lines, *failing, *overruling, *uncompared]))


def method(comparison: Comparison) -> str:
    """What the answer rests on, how to read the table, and what would settle an undecided answer."""
    changes, rounds = comparison.comparisons, comparison.rounds
    is_undecided = any(
        each.decision == "undecided" and not each.stopped_by for each in gated_changes(comparison)
    )
    has_intervals = any(change.verdict != "needs_repeats" for change in changes)
    if rounds:
        lines = [
            f"This rests on {counted(rounds.count, 'paired round')} and {rounds.load_s:,.0f} s of load. The intervals "
            "stay valid although llmbench checked the result as it went."
        ]
        if rounds.launches == 1:
            lines.append(
                "It used one launch of each engine, so the intervals leave out how much launches differ."
            )
        elif rounds.launches:
            lines.append(f"It used {rounds.launches} launches of each engine.")
        advice = (
            "To measure more, use llmbench resume with this folder and, if the budget is spent, with "
            f"verdict.budget_s above {rounds.budget_s:.0f}, and a verdict.deadline_s that leaves time for it."
        )
    else:
        lines = [METHODS[each] for each in dict.fromkeys(each.design for each in changes) if each in METHODS]
        if has_intervals and len(changes) > 1:
            lines.append(
                f"The {len(changes)} intervals are widened so that all of them hold together at 95%."
            )
        advice = "A sweep with verdict=paired cancels the machine's drift, and runs until it can decide."
    return " ".join(
        [*lines, *[SEPARATE_SERVERS] * ("engine.url" in comparison.differing), *[advice] * is_undecided]
    )


def progress_line(comparison: Comparison) -> str:
    """The line that a paired sweep prints as it runs. It shows the undecided change with the widest interval."""
    changes, rounds = gated_changes(comparison), comparison.rounds
    lead = f"Round {rounds.count}, {rounds.load_s:.0f} of {rounds.budget_s:.0f} s" if rounds else "Round 1"
    if not changes:
        return f"{lead}: {' '.join(comparison.uncompared)}"
    undecided = [each for each in changes if each.decision == "undecided"]
    change = max(undecided or changes, key=lambda each: (each.high_pct or float("inf")) - (each.low_pct or 0))
    others = f"; {len(changes) - len(undecided)} of {len(changes)} decided" if len(changes) > 1 else ""
    low_pct, high_pct = change.low_pct, change.high_pct
    if low_pct is None or high_pct is None or (undecided and high_pct - low_pct > MAX_PROGRESS_WIDTH_PCT):
        return f"{lead}: too early to tell {change.metric} at {change.variant}{others}"
    return f"{lead}: {change.metric} {_amount(change)} ({_interval(change)}) at {change.variant}{others}"


def _changes(comparison: Comparison) -> Section:
    variants = dict.fromkeys(each.variant for each in comparison.comparisons)
    grids = [_change_grid(variant, comparison) for variant in variants]
    return Section("Changes from the baseline", grids, charts=lambda: sweep_charts.change_charts(comparison))


def _change_grid(variant: str, comparison: Comparison) -> Grid:
    changes = [each for each in comparison.comparisons if each.variant == variant]
    changes.sort(key=lambda each: each.metric not in comparison.deciding)
    notes, deciding = [], sum(each.metric in comparison.deciding for each in changes)
    if 0 < deciding < len(changes):
        first = "first row decides" if deciding == 1 else f"first {deciding} rows decide"
        notes.append(
            f"The {first} the answer. The others are for context, with a margin of {changes[-1].margin_pct:g}%."
        )
    for caveat in filter(None, dict.fromkeys(each.caveat for each in changes)):
        notes.append(f"* {caveat[0].upper()}{caveat[1:].rstrip('.')}.")
    header, rows = ["", "result", "change", "95% interval"], [_row(each) for each in changes]
    return Grid(f"{variant} against {changes[0].baseline_variant}", header, rows, " ".join(notes))


def _speedups(comparison: Comparison) -> Section:
    return Section("Speed-ups", [_speedup_grid(each, comparison) for each in comparison.speedups])


def _variants(comparison: Comparison) -> Section:
    keys, variants = sweep_charts.shown_metrics(comparison), comparison.variants
    rows = [
        [variant.label, *(_estimate(variant.metrics.get(key)) for key in keys), str(len(variant.runs))]
        for variant in variants
    ]
    note = (
        "Means over the runs, ± their 95% interval." if any("±" in "".join(row[1:]) for row in rows) else ""
    )
    header = ["", *(find_metric(key).title for key in keys), "runs"]
    grids = [Grid("Variants", header, rows, note, [Path(each.runs[0]) for each in variants])]
    if comparison.differing.keys() - {OPTION_KEYS.get(axis, axis) for axis in variants[0].axes}:
        columns = [each.label for each in variants], *comparison.differing.values()
        rows = [list(row) for row in zip(*columns, strict=True)]
        grids.append(Grid("Config keys that differ", ["", *comparison.differing], rows))
    return Section("Variants", grids, charts=lambda: sweep_charts.metric_charts(comparison))


def _tradeoff(comparison: Comparison) -> Section:
    return Section(
        "Latency against throughput",
        charts=lambda: sweep_charts.tradeoff_charts(comparison),
        note="Lower and further right is better.",
    )


SECTIONS = (_changes, _speedups, answers_section, examples_section, _variants, _tradeoff)


def signed(pct: float | None, unit: str = "%") -> str:
    return ABSENT if pct is None else f"{pct:+z,.1f}{unit}"


def _amount(change: Change) -> str:
    return signed(change.change_pct, _unit(change))


def _unit(change: Change) -> str:
    return " points" if change.in_points else "%"


def sentence(change: Change) -> str:
    variant, baseline = change.variant, change.baseline_variant
    margin = f"{change.margin_pct:g}{'-point' if change.in_points else '%'}"
    if change.decision == "regression" and change.reason:
        return f"{variant} is a regression from {baseline}: {change.reason}"
    name = find_metric(change.metric).label_in_sentence
    if change.change_pct is None:
        figures = f"{name} goes from 0 to {number(change.value)}" if change.value else f"{name} stays at 0"
    else:
        figures = f"{name} changes by {_amount(change)}"
        if _is_unbounded(change):
            figures += ", but the runs vary too much to give an interval"
        elif change.low_pct is not None:
            figures += f" (95% interval: {_interval(change)})"
    if change.decision == "undecided" and change.stopped_by == "answers_changed":
        return f"{variant} is no improvement on {baseline}: {figures}."
    if change.decision == "undecided" and change.stopped_by == "partial" and change.reason:
        return f"Can't tell whether {variant} differs from {baseline}: so far, {figures}. {change.reason}"
    if change.decision == "undecided" and change.stopped_by and change.reason:
        return variant + change.reason.removeprefix("It")
    if change.decision == "equivalent":
        return f"{variant} is equivalent to {baseline}: {figures}, which is within the {margin} margin."
    if change.decision != "undecided":
        kind = "a regression from" if change.decision == "regression" else "an improvement on"
        return f"{variant} is {kind} {baseline}: {figures}, which is beyond the {margin} margin."
    if change.no_worse:
        return f"{variant} is no worse than {baseline} by the {margin} margin, and may be better: {figures}."
    margin = f"{change.margin_pct:g}{_unit(change)}"
    doubt = f"Can't tell whether {variant} differs from {baseline} by more than {margin}: {figures}."
    return f"{doubt} {_way_out(change)}".strip()


def _has_given_up(comparison: Comparison) -> bool:
    rounds = comparison.rounds
    is_early = rounds is not None and rounds.load_s < EARLY_SHARE * rounds.budget_s
    return is_early and comparison.is_gate and is_out_of_reach(comparison) and not can_stop(comparison)


def _way_out(change: Change) -> str:
    if change.reason:
        return change.reason
    if change.resolvable_pct is not None:
        reach = f"In the time that it has, this set-up can resolve a margin of about {change.resolvable_pct:.1f}%."
        return f"{reach} {_way_out(replace(change, resolvable_pct=None))}"
    if change.more_s is not None:
        amount = f"{change.more_s:.0f} s" if change.more_s < 120 else f"{change.more_s / 60:,.0f} minutes"
        return f"Roughly {amount} more of load would decide it."
    if change.design == "paired":
        return "More load is unlikely to decide it soon. A different margin may."
    return "The two sides ran at different times, and may have drifted apart." * (change.design == "apart")


def _interval(change: Change) -> str:
    if change.low_pct is None:
        return ABSENT
    if change.high_pct is None:
        return "too noisy to tell" if _is_unbounded(change) else f"at least {signed(change.low_pct)}"
    if change.low_pct <= -100 < change.high_pct:  # no metric can fall further, so this is no bound
        return f"at most {signed(change.high_pct)}"
    return f"{signed(change.low_pct, _unit(change))} to {signed(change.high_pct, _unit(change))}"


def _is_unbounded(change: Change) -> bool:
    return change.low_pct is not None and change.low_pct <= 0 and change.high_pct is None


def result_word(change: Change) -> str:
    """The one word that people see for a change's verdict and decision."""
    if change.decision != "undecided":
        return change.decision
    return (
        "no worse"
        if change.no_worse
        else "needs repeats"
        if change.verdict == "needs_repeats" and not change.stopped_by
        else "undecided"
    )


def _row(change: Change) -> list[str]:
    label = find_metric(change.metric).label + "*" * bool(change.caveat)
    return [label, result_word(change), _amount(change), _interval(change)]


def _estimate(estimate: Estimate | None) -> str:
    if estimate is None:
        return ABSENT
    is_known = estimate.half_width and estimate.mean
    return number(estimate.mean) + (
        f" ± {(estimate.half_width or 0) / estimate.mean:.1%}" if is_known else ""
    )


def _speedup_grid(speedup: Speedup, comparison: Comparison) -> Grid:
    rows = [
        _speedup_row(name, ratio, speedup.group_intervals.get(name), speedup.group_questions.get(name))
        for name, ratio in speedup.groups.items()
    ]
    rows.append(_speedup_row("overall", speedup.overall, speedup.overall_interval, speedup.questions))
    notes = ["A speed-up is the variant's mean speed per question, divided by the baseline's."]
    if any(
        each.variant == speedup.variant and each.metric == "output_throughput"
        for each in comparison.comparisons
    ):
        notes.append(
            "Every question counts alike in it, whereas slow and long answers weigh more in output throughput, so "
            "the two can differ."
        )
    if any(row[1] == "undecided" for row in rows):
        notes.append("An undecided speed-up may be noise: it needs more repeats, or more paired rounds.")
    if speedup.acceptance_length is not None:
        notes.append(f"The acceptance length is {number(speedup.acceptance_length)}.")
    header = ["", "result", "speed-up", "95% interval", "questions"]
    return Grid(f"Speed-up of {speedup.variant}", header, rows, " ".join(notes))


def _speedup_row(
    name: str, ratio: float, interval: tuple[float, float] | None, questions: int | None
) -> list[str]:
    """A figure that is not decided stands in brackets, so that it does not read as established."""
    low, high = interval or (0, math.inf)
    result = "faster" if low > 1 else "slower" if high < 1 else "undecided"
    shown = f"({ratio:.2f}×)" if result == "undecided" else f"{ratio:.2f}×"
    span = f"{low:.2f}× to {high:.2f}×" if interval else "unknown"
    return [name, result, shown, span, number(questions or None)]
