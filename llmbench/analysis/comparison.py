"""Compares variants with the first: each main metric's change, its interval from repeats, and a verdict."""

import math
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from msgspec import Struct

from llmbench.analysis.intervals import ALPHA, mean_half_width, ratio_interval
from llmbench.analysis.likeness import find_unlikeness
from llmbench.analysis.speedup import Speedup, find_speedups
from llmbench.analysis.variants import Repeats, SavedRun, differing_settings, sort_into_variants
from llmbench.errors import UserError
from llmbench.records import Check
from llmbench.run_folder import FORMAT, RunFolder, read_json

MAIN_METRICS = ("output_throughput", "median_ttft_ms", "median_tpot_ms", "median_e2el_ms", "request_goodput")
HIGHER_IS_BETTER = ("output_throughput", "request_goodput")
ROUNDING = 1e-9  # a ratio this near 1 is 1

Outcome = Literal["better", "worse", "no_clear_difference", "needs_repeats"]


class Estimate(Struct):
    mean: float
    half_width: float | None
    """Of the 95% interval of this mean alone."""
    values: list[float]


class Variant(Struct):
    label: str
    axes: dict[str, str]
    runs: list[str]
    metrics: dict[str, Estimate]


class Change(Struct, kw_only=True):
    variant: str
    metric: str
    baseline: float
    value: float
    change_pct: float | None
    """None from a baseline of zero."""
    low_pct: float | None = None
    high_pct: float | None = None
    """None without repeats, or where the baseline is too uncertain to bound the change."""
    verdict: Outcome = "needs_repeats"
    caveat: str | None = None
    """Why the verdict is not what the figures alone would give."""


class Comparison(Struct, kw_only=True):
    format: int = FORMAT
    subject: str
    """The baseline's data, model and engine."""
    variants: list[Variant]
    """The first is the baseline."""
    differing: dict[str, list[str]]
    """Each config key that differs, with its value in each variant."""
    comparisons: list[Change]
    speedups: list[Speedup]
    warnings: list[Check]


def find_runs(paths: Iterable[Path]) -> list[RunFolder]:
    """Each path is a run's folder or a sweep's."""
    runs = []
    for path in paths:
        found = [each for each in (RunFolder(path), *_jobs(path)) if each.holds_run()]
        if not found:
            raise UserError(
                f"{path} holds no run: name a run's folder, or a sweep's with jobs in 0, 1, 2, ..."
            )
        runs += [RunFolder.open(each.path) for each in found]
    return runs


def compare(runs: Sequence[RunFolder], swept: Collection[str] | None = None) -> Comparison:
    """`swept` defaults to what the runs' sweep folders say."""
    if not runs:
        raise UserError("There is no run to compare")
    sweeps = [
        path for path in dict.fromkeys(run.path.parent for run in runs) if (path / "sweep.json").is_file()
    ]
    if swept is None:
        swept = [key for path in sweeps for key in read_json(path / "sweep.json", dict[str, Any])["swept"]]
    swept = [key.lstrip("+~") for key in swept]
    # A run that is named twice, or by a copy, is no repeat.
    saved = {
        repr((run.provenance, run.settings, run.config["repeat"], run.summary)): run
        for run in map(SavedRun.read, runs)
    }
    variants = sort_into_variants(list(saved.values()), swept)
    baseline, *others = variants
    pairs = [
        (each, name)
        for each in others
        for name in MAIN_METRICS
        if baseline.values(name) and each.values(name)
    ]
    lost = ", ".join(str(job.path) for path in sweeps for job in _jobs(path) if not job.holds_run())
    warnings = [Check("lost_jobs", f"These jobs left no run, and are not compared: {lost}.")] if lost else []
    data, engine = baseline.runs[0].summary["data"], baseline.runs[0].provenance.engine
    return Comparison(
        subject=f"{data} on {engine.get('model')} ({engine.get('name')})",
        variants=[_described(variant) for variant in variants],
        differing=differing_settings([variant.runs[0] for variant in variants]),
        # Bonferroni: all the intervals hold together with 95% confidence.
        comparisons=[_change(baseline, variant, metric, ALPHA / len(pairs)) for variant, metric in pairs],
        speedups=find_speedups(variants),
        warnings=warnings + find_unlikeness(variants, swept),
    )


def regressions(comparison: Comparison, threshold_pct: float) -> list[Change]:
    """Changes for the worse past the threshold. One that lacks repeats counts, since nothing clears it."""
    return [
        change
        for change in comparison.comparisons
        if change.verdict in ("worse", "needs_repeats")
        and (change.change_pct or 0) * (-1 if change.metric in HIGHER_IS_BETTER else 1) > threshold_pct
    ]


def _jobs(path: Path) -> list[RunFolder]:
    numbered = [each for each in path.glob("[0-9]*") if each.name.isdecimal() and each.is_dir()]
    return [RunFolder(each) for each in sorted(numbered, key=lambda each: int(each.name))]


def _described(variant: Repeats) -> Variant:
    measured = {metric: values for metric in MAIN_METRICS if (values := variant.values(metric))}
    metrics = {name: Estimate(fmean(each), mean_half_width(each), each) for name, each in measured.items()}
    return Variant(variant.label, variant.axes, [str(run.folder.path) for run in variant.runs], metrics)


def _change(baseline: Repeats, variant: Repeats, metric: str, alpha: float) -> Change:
    before, after = baseline.values(metric), variant.values(metric)
    change = Change(
        variant=variant.label,
        metric=metric,
        baseline=fmean(before),
        value=fmean(after),
        change_pct=_pct(fmean(after) / fmean(before)) if any(before) else None,
    )
    if any(side.counted[0].summary["partial"] for side in (baseline, variant)):
        change.caveat = "one side has only partial runs"
    elif min(len(before), len(after)) > 1:
        low, high = ratio_interval(before, after, alpha)
        if any(before):
            change.low_pct, change.high_pct = _pct(low), _pct(high)
        change.verdict = "no_clear_difference"
        if low > 1 + ROUNDING or high < 1 - ROUNDING:
            change.verdict = "better" if (low > 1) == (metric in HIGHER_IS_BETTER) else "worse"
        if change.verdict == "better" and (flaw := _flaw(baseline, variant)):
            change.verdict, change.caveat = "no_clear_difference", f"not called better: {flaw}"
    return change


def _flaw(baseline: Repeats, variant: Repeats) -> str | None:
    """Whatever is shed makes the rest faster."""
    if len(variant.counted) < len(variant.runs):
        return "some of its runs did not finish"
    before, after = (fmean(side.values("failure_rate") or [1]) for side in (baseline, variant))
    return "more of its requests failed" if after > before else None


def _pct(ratio: float) -> float | None:
    return 100 * (ratio - 1) if math.isfinite(ratio) else None
