"""Compares variants: each metric's change from the baseline, its interval, a verdict and a decision."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from msgspec import Struct

from llmbench.comparison.answers.score import score_evidence
from llmbench.comparison.answers.sides import bar_changed, compare_answers
from llmbench.comparison.answers.verdict import GATE_KEY, AnswersVerdict
from llmbench.comparison.bars import find_bars
from llmbench.comparison.changes import Bar, Change, judge
from llmbench.comparison.deciding import deciding_metrics, length_obstacle, lost_slos, throughput_keys
from llmbench.comparison.intervals import ALPHA, mean_half_width
from llmbench.comparison.labels import relabelled
from llmbench.comparison.likeness import find_unlikeness
from llmbench.comparison.matchups import DEFAULT_DRIFT_PCT, Lineup, Matchup, line_up
from llmbench.comparison.predictions import PredictionError, prediction_errors
from llmbench.comparison.speedup import Speedup, find_speedups
from llmbench.comparison.variants import Repeats, SavedRun, differing_settings, read_runs
from llmbench.core.checks import Check
from llmbench.core.errors import UserError
from llmbench.core.run_folder import FORMAT, RunFolder
from llmbench.core.sweep_folder import sweep_of
from llmbench.measure.metrics import find_metric

MAIN_METRICS = ("output_throughput", "median_ttft_ms", "median_tpot_ms", "median_e2el_ms", "request_goodput")
COST = "usd_per_million_output_tokens"


class Estimate(Struct):
    mean: float
    half_width: float | None
    """Half the width of the mean's own 95% interval."""
    values: list[float]


class Variant(Struct):
    label: str
    axes: dict[str, str]
    runs: list[str]
    metrics: dict[str, Estimate]


class Rounds(Struct):
    """What a paired comparison rests on."""

    count: int
    load_s: float
    budget_s: float
    launches: int
    """How often each variant's engine was launched. It is 0 if the variants were attached to running servers."""


class Comparison(Struct, kw_only=True):
    format: int = FORMAT
    subject: str
    """The baseline's data, model and engine."""
    variants: list[Variant]
    """The first is the baseline."""
    differing: dict[str, list[str]]
    """Each config key that differs, with its value in each variant."""
    comparisons: list[Change]
    answers: list[AnswersVerdict] = []
    """For each variant, whether its answers changed."""
    speedups: list[Speedup]
    warnings: list[Check]
    deciding: list[str] = []
    """The metrics that the answer is about. The others are shown for context."""
    rounds: Rounds | None = None
    uncompared: list[str] = []
    """For each variant or deciding metric that could not be compared, a sentence that says why."""
    failing: list[str] = []
    """For each variant that clearly fails more often than its baseline, a sentence with the counts."""
    lost_slos: list[str] = []
    """For each SLO that a baseline meets and its variant clearly misses, a sentence with the shares."""
    barred: list[str] = []
    """For each variant that a check keeps from passing, a sentence that says why."""
    is_gate: bool = False
    """It was measured as a gate, so it stopped once it knew whether the variants are no worse."""
    prediction_errors: list[PredictionError] = []
    """Set where a prediction is compared with a measurement."""


def compare(
    runs: Sequence[RunFolder],
    swept: Collection[str] | None = None,
    *,
    margins_pct: Mapping[str, float | None] | None = None,
    nights: Sequence[RunFolder] = (),
    drift_pct: float = DEFAULT_DRIFT_PCT,
    labels: Sequence[str] = (),
    is_running: bool = False,
) -> Comparison:
    """Compares each variant among `runs` with its baseline.

    `swept` names the keys that were varied on purpose, and defaults to those that the runs' sweep folders list.
    `margins_pct` names the metrics to compare, each with its own margin or None for the runs' own. `nights` are
    earlier runs of the same command, which become the baseline and show how much results drift over time.
    `is_running` gives a quick look at a sweep that goes on, with only the deciding metrics.
    """
    if not runs:
        raise UserError("There is no run to compare")
    sweeps = list(dict.fromkeys(filter(None, (sweep_of(run.path) for run in runs))))
    if swept is None:
        swept = [key for folder in sweeps for key in folder.read_listing().swept]
    swept = [key.lstrip("+~") for key in swept]
    saved, is_compared = read_runs([*nights, *runs]), {id(run) for run in runs}
    latest, earlier = (
        [run for run in saved if (id(run.folder) in is_compared) == side] for side in (True, False)
    )
    lineup = relabelled(line_up(latest, earlier, swept, drift_pct), labels)
    first = lineup.variants[0].runs[0]
    margins = deciding_metrics(latest[0], lineup.matchups, margins_pct or {})
    answers = compare_answers(lineup.matchups, margins, only_questions=is_running)
    deciding = [key for key in margins if key != GATE_KEY]
    keys = deciding if margins_pct or is_running else _shown_metrics(first, deciding)
    lost = [job.path for folder in sweeps for job in folder.lost_jobs()]
    message = f"These jobs left no run, and are not compared: {', '.join(map(str, lost))}."
    warnings = [Check("lost_jobs", message)] if lost else []
    unlikeness = find_unlikeness(lineup, swept)
    bars = [find_bars(each, swept, lost, is_running=is_running) for each in lineup.matchups]
    if not is_running:  # a variant whose answers changed still has its speed measured in full
        bars = [own + bar_changed(verdict) for own, verdict in zip(bars, answers, strict=True)]
    slos = [" ".join(lost_slos(each)) for each in lineup.matchups]
    changes = _find_changes(lineup.matchups, {key: margins.get(key) for key in keys}, deciding, bars, slos)
    raised = {each.name for each in warnings + unlikeness}
    unequal = dict.fromkeys(bar.check for each in bars for bar in each if bar.check.name not in raised)
    uncompared = _uncompared(lineup, changes, deciding)
    engine = first.provenance.engine
    return Comparison(
        subject=f"{first.summary['data']} on {engine.get('model')} ({engine.get('name')})",
        variants=[_described(variant, [*MAIN_METRICS, *keys, "score", COST]) for variant in lineup.variants],
        differing=differing_settings([variant.runs[0] for variant in lineup.variants]),
        comparisons=changes,
        answers=answers,
        speedups=[] if is_running else find_speedups(lineup.matchups),
        warnings=[*warnings, *unequal, *unlikeness],
        prediction_errors=[
            error for each in lineup.matchups for error in prediction_errors(each.baseline, each.variant)
        ],
        deciding=deciding,
        is_gate=all(run.verdict.gate for run in latest),
        rounds=_rounds(lineup.matchups),
        failing=[
            f"{each.variant.label}: {each.failures}."
            for each in lineup.matchups
            if each.failures.are_clearly_more
        ],
        uncompared=uncompared + [each.message for each in warnings],
        lost_slos=[
            f"{each.variant.label} is a regression from {each.baseline.label}. {text}"
            for each, text, own in zip(lineup.matchups, slos, bars, strict=True)
            if text and not any(bar.is_baselines for bar in own)
        ],
        barred=[
            f"{each.variant.label} can't pass. {own[0].check.message}"
            for each, own in zip(lineup.matchups, bars, strict=True)
            if own
        ],
    )


def _find_changes(
    matchups: Sequence[Matchup],
    margins_pct: Mapping[str, float | None],
    deciding: Collection[str],
    bars: Sequence[list[Bar]],
    slos: Sequence[str],
) -> list[Change]:
    """`bars` and `slos` have an entry for each matchup."""
    # Bonferroni's rule makes a family of intervals hold together. In a paired sweep, the family is the deciding
    # metrics of all variants. With whole runs, it is every interval that is shown.
    family = sum(
        key in deciding if each.pairing else bool(each.baseline.values(key) and each.variant.values(key))
        for each in matchups
        for key in margins_pct
    )
    changes = []
    for matchup, own_bars, lost_slo in zip(matchups, bars, slos, strict=True):
        variant = matchup.variant
        for key, margin_pct in margins_pct.items():
            metric, alpha = find_metric(key), ALPHA / max(family, 1)
            is_score = metric.own_key == "score"
            if (
                evidence := score_evidence(matchup, metric, alpha)
                if is_score
                else matchup.evidence(metric, alpha)
            ):
                change = judge(
                    replace(evidence, obstacle=length_obstacle(matchup, metric) or evidence.obstacle),
                    metric,
                    variant.runs[0].verdict.margin_pct if margin_pct is None else margin_pct,
                    matchup.failures,
                    names=(matchup.baseline.label, variant.label),
                    bars=[
                        each for each in own_bars if not (is_score and each.check.name == "answers_changed")
                    ],
                    lost_slo=lost_slo if key in deciding else None,
                )
                if matchup.has_partial_side:
                    change.caveat = "one side has only partial runs"
                if matchup.pairing and key in deciding:
                    matchup.pairing.add_outlook(change, metric, ALPHA / max(family, 1))
                changes.append(change)
    return changes


def _shown_metrics(run: SavedRun, deciding: Sequence[str]) -> list[str]:
    return list(dict.fromkeys([*throughput_keys(run), *MAIN_METRICS[1:], "score", *deciding]))


def _described(variant: Repeats, keys: Sequence[str]) -> Variant:
    measured = {key: values for key in keys if (values := variant.values(key))}
    metrics = {key: Estimate(fmean(each), mean_half_width(each), each) for key, each in measured.items()}
    return Variant(variant.label, variant.axes, [str(run.folder.path) for run in variant.runs], metrics)


def _uncompared(lineup: Lineup, changes: Sequence[Change], deciding: Sequence[str]) -> list[str]:
    found = [f"Only one side ran {label}, so it is not compared." for label in lineup.unmatched]
    compared = {(change.variant, change.metric) for change in changes}
    for matchup in lineup.matchups:
        for metric in (find_metric(key) for key in deciding if (matchup.variant.label, key) not in compared):
            side = matchup.baseline if matchup.variant.values(metric.key) else matchup.variant
            why = metric.why_unknown(side.counted[0].summary) or ""
            found.append(
                f"{side.label} has no value for {metric.key}, so that is not compared. {why}".strip()
            )
    return list(dict.fromkeys(found))


def _rounds(matchups: Sequence[Matchup]) -> Rounds | None:
    pairings = [each.pairing for each in matchups if each.pairing]
    if not pairings:
        return None
    runs = [each.variant.runs[0] for each in matchups]
    launches = min(0 if run.config["engine"].get("url") else run.provenance.launches for run in runs)
    return Rounds(
        min(len(each.rounds) for each in pairings), pairings[0].load_s, pairings[0].budget_s, launches
    )
