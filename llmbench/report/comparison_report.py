"""A comparison in the terminal and as a page."""

from pathlib import Path

from llmbench.analysis.comparison import Comparison
from llmbench.report import comparison_view, terminal
from llmbench.report.grid import one_line


def print_comparison(comparison: Comparison, *, as_gate: bool = False) -> None:
    console = terminal.open_console()
    terminal.print_answer(console, comparison_view.answer(comparison, as_gate=as_gate))
    terminal.print_warnings(console, [f"({each.name}) {each.message}" for each in comparison.warnings])
    terminal.print_grids(
        console, [*comparison_view.comparison_grids(comparison), comparison_view.means_grid(comparison)]
    )
    if method := comparison_view.method(comparison):
        console.print("\n" + one_line(" ".join(method)), soft_wrap=not console.is_terminal)


def write_comparison_report(path: Path, comparison: Comparison, *, as_gate: bool = False) -> None:
    from llmbench.report import sweep_charts
    from llmbench.report.html import write_page

    write_page(
        path,
        "comparison.html",
        axes=[axis for axis in comparison.variants[0].axes if axis != "side"],
        subject=comparison.subject,
        answer=comparison_view.answer(comparison, as_gate=as_gate),
        method=" ".join(comparison_view.method(comparison)),
        warnings=comparison.warnings,
        grids=list(comparison_view.comparison_grids(comparison)),
        change_charts=sweep_charts.change_charts(comparison),
        means_grid=comparison_view.means_grid(comparison),
        metric_charts=sweep_charts.metric_charts(comparison),
        tradeoff_charts=sweep_charts.tradeoff_charts(comparison),
    )
