"""The page of a sweep whose jobs a sweeper plugin chose. Its first trial is no baseline, so the trials are ranked."""

from pathlib import Path

from llmbench.comparison.trials import Trial, Trials
from llmbench.report.grid import ABSENT, Grid, counted, listed
from llmbench.report.page import Page, Section
from llmbench.report.setup_view import command_of, page_about, read_runs
from llmbench.results import RunResult, TrialsResult

MAX_SHOWN = 20


def trials_page(result: TrialsResult) -> Page:
    trials, folder = result.trials, result.path
    runs = read_runs(
        each.path if isinstance(each, RunResult) else each.path / "0" for each in result.children
    )
    failures = [(f"Trial {each.number}", each.error or "") for each in trials.trials if not each.values]
    page = page_about(runs, f"Tuning for {listed(list(trials.maximized))}", commands=[command_of(folder)])
    page.answer, page.checks = _answer(trials), result.checks
    page.sections = [
        Section("Trials", [_grid(trials, folder)] if trials.ranked() else []),
        Section("Trials that failed", facts=failures[:MAX_SHOWN], is_private=True),
    ]
    return page


def _answer(trials: Trials) -> list[str]:
    def named(trial: Trial) -> str:
        values = ", ".join(f"{name} {value:.5g}" for name, value in trial.values.items())
        return f"{trial.overrides} ({values}; trial {trial.number})"

    best, ranked = trials.best(), trials.ranked()
    if not best:
        return ["No trial gave a value."]
    if len(best) == 1:
        answer = [f"The best of {counted(len(ranked), 'trial')} is {named(best[0])}."]
    else:
        answer = [f"Of {len(ranked)} trials, no other trial beats these on all objectives at once:"]
        answer += map(named, best)
    answer.append(
        "The best of many noisy measurements tends to look better than it is. Before you rely on it, compare it "
        "with your present setting in a new sweep."
    )
    if failed := len(trials.trials) - len(ranked):
        answer.append(f"{failed} more failed. trials.json gives the reason for each.")
    return answer


def _grid(trials: Trials, folder: Path) -> Grid:
    shown = trials.ranked()[:MAX_SHOWN]
    rows = [
        [
            each.overrides or ABSENT,
            *(f"{each.values[name]:.5g}" for name in trials.maximized),
            str(each.number),
        ]
        for each in shown
    ]
    note = "The best is first." + " trials.json has the others." * (len(shown) < len(trials.ranked()))
    links = [folder / str(each.number) for each in shown]
    return Grid("Trials", ["", *trials.maximized, "trial"], rows, note, links)
