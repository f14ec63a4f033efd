"""Prints and saves the answer of a sweep or a search, from what its folder holds."""

from pathlib import Path

from llmbench.analysis.comparison import compare
from llmbench.analysis.curves import find_curves
from llmbench.report import terminal
from llmbench.report.comparison_report import print_comparison, write_comparison_report
from llmbench.report.curve_view import print_curves, write_curve_report
from llmbench.run_folder import RunFolder, write_json
from llmbench.runner.jobs import rebuild
from llmbench.runner.search_conclusion import conclude_search, is_search
from llmbench.sweep_folder import SweepFolder, find_runs


def report_folder(path: Path, *, print_output: bool = False) -> None:
    """Rebuilds the summaries and reports of a saved run or sweep from the records, and prints its answer."""
    for run in find_runs([path]):
        analysis = rebuild(run)
        if print_output:
            terminal.print_outputs(run.read_records())
    if RunFolder(path).holds_run():
        terminal.print_run(analysis)
    else:
        conclude_sweep(SweepFolder(path))


def conclude_sweep(folder: SweepFolder) -> None:
    if is_search(folder):
        conclude_search(folder)
        return
    comparison = compare(folder.runs())
    write_json(folder.comparison_path, comparison)
    if curves := find_curves(comparison):
        print_curves(curves, comparison)
        write_curve_report(folder.report_path, curves, comparison)
    else:
        print_comparison(comparison)
        write_comparison_report(folder.report_path, comparison)
