"""Applies the table of checks to a comparison: what keeps a variant from passing, whatever its figures are."""

import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from llmbench.comparison.changes import Bar
from llmbench.comparison.imports import unlike_imports
from llmbench.comparison.likeness import unequal_conditions
from llmbench.comparison.matchups import Matchup
from llmbench.comparison.work import unequal_work
from llmbench.core.checks import Check
from llmbench.core.sweep_folder import SweepFolder


def find_bars(
    matchup: Matchup, swept: Collection[str], lost_jobs: Sequence[Path], *, is_running: bool
) -> list[Bar]:
    """The most telling comes first."""
    baseline, variant = matchup.baseline, matchup.variant
    of_runs = [each for each in _of_runs(matchup) if not (is_running and each.check.name == "partial")]
    bars = [
        *unlike_imports(matchup),
        *unequal_work(baseline, variant),
        *of_runs,
        *_lost_repeats(matchup, lost_jobs),
    ]
    bars += [Bar(check, is_baselines=True) for check in unequal_conditions([baseline, variant], swept)]
    if matchup.has_more_give_ups:
        message = f"More users of {variant.label} gave up, and the latencies leave their requests out."
        bars.append(Bar(Check("more_gave_up", message)))
    return [each for each in bars if each.check.consequence.stops_pass != "never"]


def _of_runs(matchup: Matchup) -> Iterator[Bar]:
    # One bad night among the earlier results would otherwise stop every later gate.
    baseline_runs = matchup.baseline.counted if matchup.has_nights else matchup.baseline.runs
    before, after = (
        {check.name: check for run in runs for check in run.checks}
        for runs in (baseline_runs, matchup.variant.runs)
    )
    for side, own, others in ((matchup.variant, after, before), (matchup.baseline, before, after)):
        for name, check in own.items():
            if check.consequence.stops_pass == "either_side" or name not in others:
                # When both sides have the fault, as when Ctrl-C ends a sweep, a regression still stands.
                is_baselines = side is matchup.baseline and name not in after
                where = "On both sides" if name in others else f"In {side.label}"
                yield Bar(Check(name, f"{where}: {check.message}"), is_baselines)


def _lost_repeats(matchup: Matchup, lost_jobs: Sequence[Path]) -> Iterator[Bar]:
    for side in (matchup.variant, matchup.baseline):
        own = {(run.path.parent, _without_repeat(run.job_name)) for run in side.runs if run.job_name}
        for path in lost_jobs:
            if (path.parent, _without_repeat(SweepFolder(path.parent).job_name(path))) in own:
                yield Bar(Check("lost_jobs", f"A repeat of {side.label} left no run, in {path}."))


def _without_repeat(job_name: str | None) -> tuple[str, ...]:
    return tuple(re.sub(r"(^| )repeat=\S+", "", job_name or "").split())
