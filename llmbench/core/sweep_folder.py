"""Reads and writes a sweep or a search on disk. Its jobs are in the numbered folders 0, 1, 2 and so on."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec import Struct

from llmbench.core.records import State
from llmbench.core.run_folder import RunFolder, read_json, write_json


class Recipe(Struct, omit_defaults=True):
    """What composes a study's jobs again, for `resume` and `rerun`. Secrets are masked."""

    overrides: list[str] = []
    config_dir: str | None = None
    config_name: str = "config"
    saved_config: dict[str, Any] | None = None
    """If it is set, the overrides start from this config, which `saved_command` had composed."""
    saved_command: list[str] = []


class Listing(Struct, omit_defaults=True):
    """`sweep.json`. An earlier release saved only the first two fields: see `results/upgrade.py`."""

    swept: list[str]
    """The keys and groups that vary."""
    jobs: list[str] = []
    """Each job's name. A search has none, since it chooses its probes as it goes."""
    kind: str | None = None
    """The kind of study, which is a key of `results.KINDS`."""
    state: State | None = None
    failures: list[str] = []
    """A sentence for each job that could not be measured, and for what ended the study early."""
    command: list[str] = []
    """The arguments after `llmbench` that repeat the study, with secrets masked."""
    recipe: Recipe | None = None


@dataclass(frozen=True)
class SweepFolder:
    path: Path

    @property
    def listing_path(self) -> Path:
        return self.path / "sweep.json"

    @property
    def comparison_path(self) -> Path:
        return self.path / "comparison.json"

    @property
    def capacity_path(self) -> Path:
        return self.path / "capacity.json"

    @property
    def choice_path(self) -> Path:
        return self.path / "choice.json"

    @property
    def report_path(self) -> Path:
        return self.path / "report.html"

    def holds_sweep(self) -> bool:
        return self.listing_path.is_file()

    def write_listing(self, listing: Listing) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        write_json(self.listing_path, listing)

    def read_listing(self) -> Listing:
        return read_json(self.listing_path, Listing) if self.holds_sweep() else Listing([])

    def job(self, number: int) -> RunFolder:
        return RunFolder(self.path / str(number))

    def jobs(self) -> list[RunFolder]:
        """Every numbered folder, including those of jobs that failed before they saved a run."""
        numbered = [each for each in self.path.glob("[0-9]*") if each.name.isdecimal() and each.is_dir()]
        return [RunFolder(each) for each in sorted(numbered, key=lambda each: int(each.name))]

    def runs(self) -> list[RunFolder]:
        return [job for job in self.jobs() if job.holds_run()]

    def lost_jobs(self) -> list[RunFolder]:
        """The jobs that left no run and no study, whether they failed or never began."""
        listed = map(self.job, range(len(self.read_listing().jobs)))
        return [
            job
            for job in dict.fromkeys([*listed, *self.jobs()])
            if not job.holds_run() and not SweepFolder(job.path).holds_sweep()
        ]

    def job_name(self, job_path: Path) -> str | None:
        return dict(enumerate(self.read_listing().jobs)).get(int(job_path.name))

    def set_aside(self, number: int) -> None:
        """Keeps what an unfinished job measured, under a name that comparisons pass over."""
        self.job(number).path.rename(self.path / f".{number}-unfinished-{time.time_ns()}")


def sweep_of(path: Path) -> SweepFolder | None:
    """The sweep of which this folder is a job. A folder that is named after a date, such as 20261219, is none."""
    parent = SweepFolder(path.parent)
    return parent if path.name.isdecimal() and (parent.holds_sweep() or parent.job(0).path.is_dir()) else None
