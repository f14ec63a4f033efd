"""Prints and saves the answer of a sweep or a search, from what its folder holds."""

from pathlib import Path

from llmbench.analysis.capacity import Capacity
from llmbench.analysis.comparison import compare
from llmbench.report import terminal
from llmbench.run_folder import RunFolder, read_json, write_json
from llmbench.runner.jobs import rebuild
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
    from llmbench.report.html import write_sweep_report

    comparison, capacity = compare(folder.runs()), None
    if folder.capacity_path.exists():
        capacity = read_json(folder.capacity_path, Capacity)
        terminal.print_capacity(capacity)
    else:
        terminal.print_comparison(comparison)
    write_json(folder.comparison_path, comparison)
    write_sweep_report(folder.report_path, comparison, capacity)
