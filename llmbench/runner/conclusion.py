"""Prints and saves the answer of a sweep or a search, from what its folder holds."""

from llmbench.analysis.capacity import Capacity
from llmbench.analysis.comparison import compare
from llmbench.report import terminal
from llmbench.run_folder import read_json, write_json
from llmbench.sweep_folder import SweepFolder


def conclude_sweep(folder: SweepFolder) -> None:
    from llmbench.report.html import write_sweep_report

    comparison, capacity = compare(folder.runs()), None
    if folder.capacity_path.exists():
        capacity = read_json(folder.capacity_path, Capacity)
        terminal.print_capacity(capacity)
    else:
        terminal.print_comparison(comparison)
    write_json(folder.comparison_path, comparison)
    write_sweep_report(folder.report_path, comparison, capacity)
