"""What keeps a comparison with an imported run from passing, or from blaming the server."""

from collections.abc import Iterator
from statistics import fmean

from llmbench.comparison.changes import Bar
from llmbench.comparison.matchups import Matchup
from llmbench.comparison.variants import SavedRun
from llmbench.comparison.work import SERVED_SHARE
from llmbench.core.checks import Check
from llmbench.measure.metrics import find_metric


def work_keys(*runs: SavedRun) -> dict[str, float]:
    """The figures that show equal work, each with the least share of another run's that a run may have.

    Where a file does not count the failures, only the completed requests can show them.
    """
    lengths = dict.fromkeys(("mean_input_tokens", "mean_output_tokens"), SERVED_SHARE)
    return lengths | ({"completed": 1.0} if any(run.summary["failed"] is None for run in runs) else {})


def unlike_imports(matchup: Matchup) -> Iterator[Bar]:
    """Other tools' files don't say what was asked of the server, so equal mean lengths must stand for equal work."""
    baseline, variant = matchup.baseline, matchup.variant
    if not matchup.has_one_tool:
        message = (
            f"One side was measured by {baseline.runs[0].tool} and the other by {variant.runs[0].tool}. Tools differ "
            "in their prompts, their pacing and their own delays, so a difference says nothing about the server. "
            "Measure both sides with one tool."
        )
        yield Bar(Check("different_tools", message), is_baselines=True)
    elif baseline.runs[0].provenance.imported:
        for key, least_share in work_keys(baseline.runs[0], variant.runs[0]).items():
            metric = find_metric(key)
            means = [fmean(values) for side in (baseline, variant) if (values := side.values(metric.key))]
            if len(means) == 2 and min(means) < least_share * max(means):
                message = (
                    f"The two sides did different work: {metric.key} is {means[0]:,.0f} in {baseline.label}, and "
                    f"{means[1]:,.0f} in {variant.label}."
                )
                yield Bar(Check("different_work", message), is_baselines=True)
