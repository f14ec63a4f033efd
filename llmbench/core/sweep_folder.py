"""Reads and writes a sweep or a search on disk. Its jobs are in the numbered folders 0, 1, 2 and so on."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct

from llmbench.core.errors import UserError
from llmbench.core.run_folder import RunFolder, read_json, write_json


class Listing(Struct, omit_defaults=True):
    swept: list[str]
    """The keys and groups that vary."""
    jobs: list[str] = []
    """Each job's name. A search has none, since it chooses its probes as it goes."""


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

    def create(self, listing: Listing) -> None:
        if RunFolder(self.path).holds_run():
            raise UserError(f"{self.path} holds a single run: choose a new folder")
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

    def searches(self) -> list["SweepFolder"]:
        """In a sweep over searches, each job is a search with probes of its own."""
        return [search for job in self.jobs() if (search := SweepFolder(job.path)).holds_sweep()]

    def job_name(self, job_path: Path) -> str | None:
        return dict(enumerate(self.read_listing().jobs)).get(int(job_path.name))

    def set_aside(self, number: int) -> None:
        """Keeps what an unfinished job measured, under a name that comparisons pass over."""
        self.job(number).path.rename(self.path / f".{number}-unfinished-{time.time_ns()}")


def find_runs(paths: Iterable[Path]) -> list[RunFolder]:
    """Each path is a run's folder or a sweep's. In a sweep of searches, the runs are the probes."""
    runs = []
    for path in paths:
        sweep = SweepFolder(path)
        probes = [run for search in sweep.searches() for run in search.runs()]
        found = [RunFolder(path)] if RunFolder(path).holds_run() else sweep.runs() + probes
        if not found:
            raise UserError(
                f"{path} holds no run: name a run's folder, or a sweep's with jobs in 0, 1, 2, ..."
            )
        runs += [RunFolder.open(each.path) for each in found]
    return runs
