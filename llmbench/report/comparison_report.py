"""A comparison in the terminal and as a page."""

from pathlib import Path

from llmbench.comparison.comparison import Comparison
from llmbench.report import comparison_view as view
from llmbench.report.study_page import print_study, write_study


def print_comparison(comparison: Comparison, *, as_gate: bool = False) -> None:
    grids = [*view.comparison_grids(comparison), view.means_grid(comparison)]
    print_study(view.answer(comparison, as_gate=as_gate), comparison.warnings, grids, view.method(comparison))


def write_comparison_report(path: Path, comparison: Comparison, *, as_gate: bool = False) -> None:
    from llmbench.report import sweep_charts

    axes = ", ".join(axis for axis in comparison.variants[0].axes if axis != "side")
    changes = list(view.comparison_grids(comparison))
    sections = [
        ("Changes from the baseline", changes, sweep_charts.change_charts(comparison), ""),
        ("Metrics", [view.means_grid(comparison)], sweep_charts.metric_charts(comparison), ""),
        (
            "Latency against throughput",
            [],
            sweep_charts.tradeoff_charts(comparison),
            "Lower and further right is better.",
        ),
    ]
    title, answer = (
        f"Comparison over {axes}" if axes else "Comparison",
        view.answer(comparison, as_gate=as_gate),
    )
    write_study(
        path, title, comparison.subject, answer, comparison.warnings, sections, view.method(comparison)
    )
