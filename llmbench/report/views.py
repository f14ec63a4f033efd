"""Shows a result in the terminal, and writes its report."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from llmbench.capacity.choice import Choice
from llmbench.comparison.comparison import Comparison
from llmbench.comparison.curves import find_curves
from llmbench.comparison.trials import Trial, Trials
from llmbench.report import terminal
from llmbench.report.grid import plain
from llmbench.report.progress import is_quiet, say
from llmbench.results import ChoiceResult, Result, RunResult, SearchResult, SweepResult, TrialsResult

SHOWN_TRIALS = 10


def show(result: Result) -> None:
    from llmbench.report import capacity_view

    if is_quiet():
        for check in result.checks:
            say(f"({check.name}) {check.message}", is_warning=True)
    elif isinstance(result, RunResult):
        terminal.print_run(result.analysis)
    elif isinstance(result, SearchResult):
        capacity_view.print_capacity(result.capacity)
    elif isinstance(result, TrialsResult):
        _print_ranking(result.trials)
    elif isinstance(result, ChoiceResult):
        view_of(result.choice).print()
    elif isinstance(result, SweepResult):
        view_of(result.comparison).print()
    for failure in result.failures if isinstance(result, SweepResult | ChoiceResult) else ():
        if not isinstance(result, SearchResult):
            say(failure.partition("\n")[0], is_warning=True)


def show_outputs(run: RunResult) -> None:
    if not is_quiet():
        terminal.print_outputs(run.folder.read_records())


def write_report(result: Result) -> None:
    from llmbench.report import capacity_view
    from llmbench.report.html import write_run_report

    if isinstance(result, RunResult):
        write_run_report(result.analysis)
    elif isinstance(result, SearchResult):
        capacity_view.write_capacity_report(
            result.folder.report_path, result.capacity, result.comparison.subject
        )
    elif isinstance(result, TrialsResult):
        write_report(result.as_sweep)
    elif isinstance(result, ChoiceResult):
        view_of(result.choice).write_html(result.folder.report_path)
    elif isinstance(result, SweepResult):
        view_of(result.comparison).write_html(result.folder.report_path)


@dataclass(frozen=True)
class View:
    print: Callable[[], None]
    write_html: Callable[[Path], None]
    write_markdown: Callable[[Path], None]
    write_csv: Callable[[Path], None]


def view_of(compared: Comparison | Choice, *, as_gate: bool = False) -> View:
    """With `as_gate`, a sweep over the load is shown as changes too."""
    from llmbench.report import choice_export, choice_view, comparison_report, curve_view, export

    if isinstance(compared, Choice):
        return View(
            partial(choice_view.print_choice, compared),
            partial(choice_view.write_choice_report, choice=compared),
            partial(choice_export.write_markdown, choice=compared),
            partial(choice_export.write_csv, choice=compared),
        )
    view = View(
        partial(comparison_report.print_comparison, compared, as_gate=as_gate),
        partial(comparison_report.write_comparison_report, comparison=compared, as_gate=as_gate),
        partial(export.write_markdown, comparison=compared, as_gate=as_gate),
        partial(export.write_csv, comparison=compared),
    )
    if as_gate or (curves := find_curves(compared)) is None:
        return view
    return replace(
        view,
        print=partial(curve_view.print_curves, curves, compared),
        write_html=partial(curve_view.write_curve_report, curves=curves, comparison=compared),
    )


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
