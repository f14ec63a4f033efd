"""Prints and saves the answer of a sweep or a search, from what its folder holds."""

import io
from contextlib import redirect_stdout
from pathlib import Path

from llmbench.comparison.comparison import compare
from llmbench.comparison.trials import Trial, Trials, read_trials
from llmbench.core.run_folder import RunFolder, write_json
from llmbench.core.sweep_folder import SweepFolder, find_runs
from llmbench.report import terminal
from llmbench.report.grid import plain
from llmbench.runner.jobs import rebuild
from llmbench.runner.search_conclusion import conclude_search, is_search
from llmbench.runner.views import view_of

SHOWN_TRIALS = 10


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
    trials = read_trials(folder.path)
    if trials is None or not trials.ranked():
        _compare_jobs(folder)
        return
    # A sweeper's first trial is no baseline, so the ranking is printed in place of the comparison.
    with redirect_stdout(io.StringIO()):
        _compare_jobs(folder)
    _print_ranking(trials)


def _compare_jobs(folder: SweepFolder) -> None:
    if is_search(folder):
        conclude_search(folder)
        return
    comparison = compare(folder.runs())
    write_json(folder.comparison_path, comparison)
    view = view_of(comparison)
    view.print()
    view.write_html(folder.report_path)


def _print_ranking(trials: Trials) -> None:
    def line(trial: Trial) -> str:
        values = ", ".join(f"{name} {value:.5g}" for name, value in trial.values.items())
        return f"{trial.overrides} ({values}; trial {trial.number})"

    best, ranked = trials.best(), trials.ranked()
    if len(best) == 1:
        lines = [f"The best of {len(ranked)} trials is {line(best[0])}."]
    else:
        lines = [f"Of {len(ranked)} trials, no other trial beats these on all objectives at once:"]
        lines += [f"  {line(each)}" for each in best]
    lines.append(
        "The best of many noisy measurements tends to look better than it is. Before you rely on it, compare it "
        "with your present setting in a new sweep."
    )
    if failed := len(trials.trials) - len(ranked):
        lines.append(f"{failed} more failed. trials.json gives the reason for each.")
    if others := [each for each in ranked if each not in best][:SHOWN_TRIALS]:
        lines += ["", "The next best:", *(f"  {line(each)}" for each in others)]
    print(plain("\n".join(["", *lines])))
