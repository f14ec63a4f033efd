"""The numbered runs of a sweep or a search: one folder and one MLflow parent, and never run twice."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llmbench import tracking
from llmbench.analysis.capacity import Capacity
from llmbench.analysis.comparison import compare
from llmbench.analysis.summary import analyse
from llmbench.config.job import Job
from llmbench.config.run import MlflowConfig
from llmbench.errors import UserError
from llmbench.report import terminal
from llmbench.report.progress import print_whereabouts, say, say_brief
from llmbench.run_folder import RunFolder, read_json, write_json
from llmbench.runner.bench import Bench, went_well

CAPACITY_NAME = "capacity.json"
UNMEASURED_KEYS = ("mlflow", "print_output")


@dataclass
class Parent:
    path: Path
    name: str
    mlflow: MlflowConfig
    bench: Bench
    failed: bool = False
    logged: tracking.Logged | None = None

    def run_child(self, number: int, job: Job) -> dict[str, Any]:
        """Returns its summary. A child that finished under an earlier command is only logged."""
        folder = RunFolder(self.path / str(number))
        refuse_other_run(folder, job)
        summary = folder.read_summary()
        if summary is not None and went_well(job, summary):
            say(f"Finished already, in {folder.path}")
            analysis = analyse(folder)
        else:
            if folder.holds_run():  # what it measured is kept, out of the comparison's way
                folder.path.rename(self.path / f".{number}-unfinished-{time.time_ns()}")
            analysis = self.bench.run(job, folder.path)
            say_brief(analysis.summary)
        self.logged = self.logged or tracking.open_parent(self.path, self.mlflow, self.name)
        if self.logged is not None:
            tracking.log_run(analysis, self.mlflow, job.name or None, self.logged.run_id)
        self.bench.interrupts.raise_if_received()
        return analysis.summary


@contextmanager
def open_parent(path: Path, name: str, mlflow: MlflowConfig, bench: Bench) -> Iterator[Parent]:
    if RunFolder(path).holds_run():
        raise UserError(f"{path} holds a single run: choose a new folder")
    path.mkdir(parents=True, exist_ok=True)
    parent, status = Parent(path, name, mlflow, bench), "FAILED"
    try:
        yield parent
        status = "FAILED" if parent.failed else "FINISHED"
    except KeyboardInterrupt:
        status = "KILLED"
        raise
    finally:
        print_whereabouts(path, parent.logged and tracking.close_parent(path, mlflow, status))


def conclude_parent(path: Path, runs: list[RunFolder]) -> None:
    """Prints and saves the answer: the capacity for a search, and otherwise the comparison."""
    from llmbench.report.html import write_sweep_report

    comparison, capacity = compare(runs), None
    if (path / CAPACITY_NAME).exists():
        capacity = read_json(path / CAPACITY_NAME, Capacity)
        terminal.print_capacity(capacity)
    else:
        terminal.print_comparison(comparison)
    write_json(path / "comparison.json", comparison)
    write_sweep_report(path / "report.html", comparison, capacity)


def refuse_other_run(folder: RunFolder, job: Job) -> None:
    if not folder.holds_run():
        return
    saved, wanted = folder.read_config(), job.saved_config()
    if changed := [key for key in wanted if key not in UNMEASURED_KEYS and saved.get(key) != wanted[key]]:
        raise UserError(
            f"{folder.path} holds a run with other {' and '.join(changed)} settings. To resume, give the same "
            "command; for a new one, choose a new folder"
        )
