"""The result of each kind of study. A study answers for all its jobs: their status and their checks are its own."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from llmbench.comparison.variants import flatten
from llmbench.config.study import searched_key
from llmbench.core.checks import Check
from llmbench.core.errors import UserError
from llmbench.core.records import Outcome
from llmbench.core.run_folder import RunFolder, read_json, write_json
from llmbench.core.sweep_folder import Listing, SweepFolder, sweep_of
from llmbench.measure.result import RunResult
from llmbench.results.upgrade import upgraded_listing

if TYPE_CHECKING:  # a single run needs none of these, and would wait for their import
    from llmbench.capacity.choice import Candidate, Choice
    from llmbench.capacity.result import Capacity
    from llmbench.comparison.comparison import Comparison
    from llmbench.comparison.curves import Curves
    from llmbench.comparison.trials import Trials

# The workload keys that set what requests hold. The others set the load, which a search varies.
CONTENT_KEY = re.compile(
    r".*(_len|_scale|prefixes|category|images|image_size|steps|branches|max_turns|batch_size)"
)


@dataclass(frozen=True)
class StudyResult:
    folder: SweepFolder
    listing: Listing

    @property
    def path(self) -> Path:
        return self.folder.path

    @cached_property
    def children(self) -> list[Result]:
        """The jobs that left a result, in order."""
        return [open_result(job.path) for job in self.folder.jobs() if holds_result(job.path)]

    @property
    def runs(self) -> list[RunResult]:
        return [each for each in self.children if isinstance(each, RunResult)]

    def name_of(self, child: Result) -> str | None:
        return dict(enumerate(self.listing.jobs)).get(int(child.path.name))

    @property
    def status(self) -> Outcome:
        if self.listing.state in ("killed", "running"):
            return "interrupted"
        return "failed" if self.listing.state == "aborted" or self.failures else "ok"

    @property
    def failures(self) -> list[str]:
        """Why the status is not `ok`."""
        found = list(self.listing.failures)
        ended_together = self.listing.kind == "paired" and bool(
            found
        )  # then that one cause is every variant's
        for child in self.children:
            if child.status != "ok" and not (
                ended_together and isinstance(child, RunResult) and child.summary["partial"]
            ):
                name = f"Job {int(child.path.name) + 1} ({self.name_of(child)})"
                found.append(f"{name} failed. {' '.join(child.failures)}".strip())
        return found or [f"{job.path} holds no result." for job in self.folder.lost_jobs()]

    @property
    def has_answer(self) -> bool:
        return any(each.has_answer for each in self.children)

    @property
    def checks(self) -> list[Check]:
        raise NotImplementedError

    def save(self) -> None:
        """Writes the answer as JSON."""
        raise NotImplementedError


class SweepResult(StudyResult):
    """A grid of whole runs, or paired rounds."""

    @cached_property
    def comparison(self) -> Comparison:
        from llmbench.comparison.comparison import compare

        return compare(self.folder.runs())

    @cached_property
    def curves(self) -> Curves | None:
        """Set for a sweep over the load, which is shown as curves and not as changes."""
        from llmbench.comparison.curves import find_curves

        return find_curves(self.comparison)

    @property
    def checks(self) -> list[Check]:
        return self.comparison.warnings if self.has_answer else []

    def save(self) -> None:
        write_json(self.folder.comparison_path, self.comparison)


class SearchResult(SweepResult):
    """Its runs are its probes. The search itself writes `capacity.json`, after each of them."""

    @cached_property
    def capacity(self) -> Capacity:
        from llmbench.capacity.result import Capacity

        return read_json(self.folder.capacity_path, Capacity)

    @property
    def has_answer(self) -> bool:
        return self.folder.capacity_path.is_file() and bool(self.runs)

    @property
    def failures(self) -> list[str]:
        """A probe may fail, since the search overloads the server on purpose."""
        if not self.has_answer:
            return self.listing.failures or ["The search has no probe."]
        return [*self.listing.failures, *(each.message for each in self.capacity.faults)]

    @property
    def checks(self) -> list[Check]:
        return self.capacity.caveats if self.has_answer else []

    def name_of(self, child: Result) -> str | None:
        probes = dict(enumerate(self.capacity.probes if self.has_answer else []))
        probe = probes.get(int(child.path.name))
        return f"{searched_key(self.capacity.search)}={probe.load}" if probe else None

    def as_candidate(self, label: str) -> Candidate:
        from llmbench.capacity.choice import Candidate

        if not self.has_answer:
            return Candidate(label, str(self.path), None)
        run = self.runs[0]
        keys = [
            f"{key}={value}"
            for key, value in flatten(run.config["workload"])
            if CONTENT_KEY.fullmatch(key) and value is not None
        ]
        data = f"{run.summary['data']} {(run.summary['data_digest'] or '')[:8]}".strip()
        return Candidate(label, str(self.path), self.capacity, [data, *sorted(keys)])


class ChoiceResult(StudyResult):
    """A sweep whose jobs are searches."""

    @property
    def searches(self) -> list[SearchResult]:
        return [each for each in self.children if isinstance(each, SearchResult)]

    def candidates(self, prefix: str = "") -> list[Candidate]:
        from llmbench.capacity.choice import Candidate

        found = {each.path: each for each in self.searches}
        candidates = []
        for number, name in enumerate(self.listing.jobs):
            path, label = self.folder.job(number).path, prefix + (name or f"job {number}")
            candidates.append(
                found[path].as_candidate(label) if path in found else Candidate(label, str(path), None)
            )
        return candidates

    @cached_property
    def choice(self) -> Choice:
        from llmbench.capacity.choice import choose

        return choose(self.candidates())

    @property
    def checks(self) -> list[Check]:
        return self.choice.warnings

    def save(self) -> None:
        write_json(self.folder.choice_path, self.choice)


class TrialsResult(StudyResult):
    """The jobs that a sweeper plugin chose. Its own `max_failure_rate` says how many of them may fail."""

    @cached_property
    def trials(self) -> Trials:
        from llmbench.comparison.trials import Trials, read_trials

        return read_trials(self.path) or Trials({})

    @cached_property
    def as_sweep(self) -> SweepResult | ChoiceResult:
        """The same jobs, compared with each other."""
        return (SweepResult if self.runs else ChoiceResult)(self.folder, self.listing)

    @property
    def failures(self) -> list[str]:
        return self.listing.failures or ([] if self.has_answer else ["No trial gave a value."])

    @property
    def has_answer(self) -> bool:
        return bool(self.trials.ranked())

    @property
    def checks(self) -> list[Check]:
        return self.as_sweep.checks

    def save(self) -> None:
        self.as_sweep.save()


Result = RunResult | StudyResult
KINDS: dict[str, type[StudyResult]] = {
    "grid": SweepResult,
    "paired": SweepResult,
    "trials": TrialsResult,
    "search": SearchResult,
    "searches": ChoiceResult,
}


def holds_result(path: Path) -> bool:
    return RunFolder(path).holds_run() or upgraded_listing(SweepFolder(path)) is not None


def open_result(path: Path) -> Result:
    if RunFolder(path).holds_run():
        return RunResult(RunFolder.open(path))
    if (listing := upgraded_listing(folder := SweepFolder(path))) is None:
        raise _no_run(path)
    if listing.kind not in KINDS:
        raise UserError(f"{path} holds a kind of study that this llmbench does not know: upgrade llmbench")
    return KINDS[listing.kind](folder, listing)


def runs_in(result: Result) -> list[RunResult]:
    """The run itself, or every run of a study and of the studies in it. There is at least one."""

    def walk(each: Result) -> list[RunResult]:
        return (
            [each] if isinstance(each, RunResult) else [run for child in each.children for run in walk(child)]
        )

    if not (runs := walk(result)):
        raise _no_run(result.path, result.failures)
    return runs


def is_of_searches(result: Result) -> bool:
    return isinstance(
        result.as_sweep if isinstance(result, TrialsResult) else result, SearchResult | ChoiceResult
    )


def choose_among(results: Sequence[Result]) -> Choice | None:
    """Ranks the searches in these results. None unless they hold searches only, and more than one."""
    from llmbench.capacity.choice import choose

    distinct = list({each.path: each for each in results}.values())
    if not all(map(is_of_searches, distinct)):
        return None
    candidates = []
    for result in (each.as_sweep if isinstance(each, TrialsResult) else each for each in distinct):
        if isinstance(result, SearchResult):
            name = (sweep := sweep_of(result.path)) and sweep.job_name(result.path)
            candidates.append(result.as_candidate(f"{result.path} {name or ''}".strip()))
        elif isinstance(result, ChoiceResult):
            candidates += result.candidates(f"{result.path} " if len(distinct) > 1 else "")
    return choose(candidates) if len(candidates) > 1 else None


def _no_run(path: Path, failures: list[str] | None = None) -> UserError:
    advice = "name a run's folder, or a sweep's with jobs in 0, 1, 2, ..."
    return UserError(f"{path} holds no run: {failures[0] if failures else advice}")
