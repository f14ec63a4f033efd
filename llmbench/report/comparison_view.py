"""The sentences and tables of a comparison, which the terminal, HTML and Markdown all use."""

from collections import Counter
from collections.abc import Iterator

from llmbench.comparison.changes import Change
from llmbench.comparison.comparison import Comparison, Estimate
from llmbench.comparison.gate import GateStatus, gate_status, gated_changes
from llmbench.comparison.variants import OPTION_KEYS
from llmbench.measure.metrics import find_metric
from llmbench.report.grid import ABSENT, Grid, counted, number, percent

MAX_SENTENCES = 6
METHODS = {
    "interleaved": "The repeats took turns, so they are compared in pairs.",
    "nights": "The intervals come from how much the earlier results differ from each other.",
}
COLUMNS_NOTE = (
    "The verdict says whether a metric changed at all, and the decision whether by more than the margin."
)
GATE_WORDS = {
    GateStatus.PASSED: "The gate passed: every metric is shown to be no worse than its margin.",
    GateStatus.REGRESSION: "The gate failed: there is a regression.",
    GateStatus.NOTHING_TO_COMPARE: "The gate has nothing to compare.",
    GateStatus.CANNOT_TELL: "The gate can't tell: no regression is shown, but one is not ruled out.",
}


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
    lines += [_sentence(change) for change in changes]
    failing = [] if any(change.fails_more for change in changes) else comparison.failing
    overruling = [
        text
        for text in (*comparison.lost_slos, *comparison.barred)
        if not any(
            change.reason and text.endswith(change.reason.removeprefix("It can't pass."))
            for change in changes
        )
    ]
    return list(dict.fromkeys([*lines, *failing, *overruling, *uncompared]))


def method(comparison: Comparison) -> str:
    """What the answer rests on, how to read the table, and what would settle an undecided answer."""
    changes, rounds = comparison.comparisons, comparison.rounds
    is_undecided = any(each.decision == "undecided" for each in gated_changes(comparison))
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
            f"verdict.budget_s above {rounds.budget_s:g}."
        )
    else:
        lines = [METHODS[each] for each in dict.fromkeys(each.design for each in changes) if each in METHODS]
        if has_intervals and len(changes) > 1:
            lines.append(
                f"The {len(changes)} intervals are widened so that all of them hold together at 95%."
            )
        advice = "A sweep with verdict=paired cancels the machine's drift, and runs until it can decide."
    return " ".join([*lines, *[COLUMNS_NOTE] * has_intervals, *[advice] * is_undecided])


def progress_line(comparison: Comparison) -> str:
    """The line that a paired sweep prints as it runs. It shows the undecided change with the widest interval."""
    changes, rounds = gated_changes(comparison), comparison.rounds
    lead = f"Round {rounds.count}, {rounds.load_s:.0f} of {rounds.budget_s:g} s" if rounds else "Round 1"
    if not changes:
        return f"{lead}: {' '.join(comparison.uncompared)}"
    undecided = [each for each in changes if each.decision == "undecided"]
    change = max(undecided or changes, key=lambda each: (each.high_pct or float("inf")) - (each.low_pct or 0))
    others = f"; {len(changes) - len(undecided)} of {len(changes)} decided" if len(changes) > 1 else ""
    interval = "no interval yet" if change.low_pct is None else _interval(change)
    return f"{lead}: {change.metric} {signed(change.change_pct)} ({interval}) at {change.variant}{others}"


def comparison_grids(comparison: Comparison) -> Iterator[Grid]:
    for baseline, variant in dict.fromkeys(
        (each.baseline_variant, each.variant) for each in comparison.comparisons
    ):
        changes = [change for change in comparison.comparisons if change.variant == variant]
        caveats = [f"* {text[0].upper()}{text[1:]}." for text in {each.caveat: 0 for each in changes} if text]
        header = ["", "change", "95% interval", "verdict", "decision"]
        yield Grid(
            f"{variant} against {baseline}", header, [_row(each) for each in changes], " ".join(caveats)
        )
    if comparison.speedups:
        yield from _speedup_grids(comparison)
    labels, axes = [each.label for each in comparison.variants], comparison.variants[0].axes
    if comparison.differing.keys() - {OPTION_KEYS.get(axis, axis) for axis in axes}:
        rows = [list(row) for row in zip(labels, *comparison.differing.values(), strict=True)]
        yield Grid("Config keys that differ", ["", *comparison.differing], rows)


def means_grid(comparison: Comparison) -> Grid:
    keys = shown_metrics(comparison)
    rows = [
        [variant.label, str(len(variant.runs)), *(_estimate(variant.metrics.get(key)) for key in keys)]
        for variant in comparison.variants
    ]
    note = (
        "Means over the runs, ± their 95% interval." if any("±" in "".join(row[2:]) for row in rows) else ""
    )
    return Grid("Variants", ["", "runs", *(find_metric(key).title for key in keys)], rows, note)


def shown_metrics(comparison: Comparison) -> list[str]:
    return list(dict.fromkeys(key for variant in comparison.variants for key in variant.metrics))


def signed(pct: float | None) -> str:
    return ABSENT if pct is None else f"{pct:+,.1f}%"


def _sentence(change: Change) -> str:
    variant, baseline, margin = change.variant, change.baseline_variant, f"{change.margin_pct:g}%"
    if change.decision == "regression" and change.reason:
        return f"{variant} is a regression from {baseline}: {change.reason}"
    name = find_metric(change.metric).label_in_sentence
    if change.change_pct is None:
        figures = f"{name} goes from 0 to {number(change.value)}" if change.value else f"{name} stays at 0"
    else:
        figures = f"{name} changes by {signed(change.change_pct)}"
        if _is_unbounded(change):
            figures += ", but the runs vary too much to give an interval"
        elif change.low_pct is not None:
            figures += f" (95% interval: {_interval(change)})"
    if change.decision == "undecided" and change.stopped_by and change.reason:
        return variant + change.reason.removeprefix("It")
    if change.decision == "equivalent":
        return f"{variant} is equivalent to {baseline}: {figures}, which is within the {margin} margin."
    if change.decision != "undecided":
        kind = "a regression from" if change.decision == "regression" else "an improvement on"
        return f"{variant} is {kind} {baseline}: {figures}, which is beyond the {margin} margin."
    if change.no_worse:
        return f"{variant} is no worse than {baseline} by the {margin} margin, and may be better: {figures}."
    sentence = f"Can't tell whether {variant} differs from {baseline} by more than {margin}: {figures}."
    return f"{sentence} {_way_out(change)}".strip()


def _way_out(change: Change) -> str:
    if change.reason:
        return change.reason
    if change.more_s is not None:
        amount = f"{change.more_s:.0f} s" if change.more_s < 120 else f"{change.more_s / 60:,.0f} minutes"
        return f"Roughly {amount} more of load would decide it."
    if change.design == "paired":
        return "More load is unlikely to decide it soon. A different verdict.margin_pct may."
    return "The two sides ran at different times, and may have drifted apart." * (change.design == "apart")


def _interval(change: Change) -> str:
    if change.low_pct is None:
        return ABSENT
    if change.high_pct is None:
        return "too noisy to tell" if _is_unbounded(change) else f"at least {signed(change.low_pct)}"
    if change.low_pct <= -100 < change.high_pct:  # no metric can fall further, so this is no bound
        return f"at most {signed(change.high_pct)}"
    return f"{signed(change.low_pct)} to {signed(change.high_pct)}"


def _is_unbounded(change: Change) -> bool:
    return change.low_pct is not None and change.low_pct <= 0 and change.high_pct is None


def _row(change: Change) -> list[str]:
    return [
        find_metric(change.metric).label,
        signed(change.change_pct),
        _interval(change),
        change.verdict.replace("_", " ") + "*" * bool(change.caveat),
        change.decision,
    ]


def _estimate(estimate: Estimate | None) -> str:
    if estimate is None:
        return ABSENT
    is_known = estimate.half_width and estimate.mean
    return number(estimate.mean) + (
        f" ± {(estimate.half_width or 0) / estimate.mean:.1%}" if is_known else ""
    )


def _speedup_grids(comparison: Comparison) -> Iterator[Grid]:
    for each in comparison.speedups:
        figures = {name: (speedup, each.group_intervals.get(name)) for name, speedup in each.groups.items()}
        rows = [
            [name, f"{speedup:.2f}×", f"{interval[0]:.2f}× to {interval[1]:.2f}×" if interval else "unknown"]
            for name, (speedup, interval) in (
                figures | {"overall": (each.overall, each.overall_interval)}
            ).items()
        ]
        notes = ["A speed-up is the variant's mean speed per question, divided by the baseline's."]
        if any(row[2] == "unknown" for row in rows):
            notes.append(
                "A speed-up without an interval may be noise: it needs more repeats, or more paired rounds."
            )
        if each.acceptance_length is not None:
            notes.append(f"The acceptance length is {number(each.acceptance_length)}.")
        if each.equal_output_share is not None:
            notes.append(f"{percent(each.equal_output_share)} of the outputs equal the baseline's.")
            if each.equal_output_share < 1:
                notes.append("In a 16-bit type, rounding alone can make them differ.")
        yield Grid(f"Speed-up of {each.variant}", ["", "speed-up", "95% interval"], rows, " ".join(notes))
