"""Fetches what a trend needs of every run of an MLflow experiment."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from llmbench.config.run import MlflowConfig
from llmbench.core.errors import UserError
from llmbench.core.run_folder import RunFolder
from llmbench.tracking.client import Client, StoredRun
from llmbench.tracking.runs import JOB_TAG, PARENT_TAG
from llmbench.tracking.store import Store

SMALL_FILES = ("summary.json", "config.yaml", "provenance.json", "sweep.json")


@dataclass(frozen=True)
class Fetched:
    run_id: str
    folder: Path
    """Where it was saved when it was measured."""
    copy: Path
    started_unix_s: float


def fetch_experiment(config: MlflowConfig, into: Path) -> Iterator[Fetched]:
    """Each run or study that llmbench logged, without its records, which may be large."""
    store = Store.of(config)
    store.require_existing()
    with store.connect() as client:
        if (experiment := client.find_experiment(config.experiment)) is None:
            raise UserError(f"MLflow at {store.name} has no experiment called {config.experiment!r}")
        children: dict[str | None, list[StoredRun]] = {}
        for run in sorted(client.search_runs(experiment.id, ""), key=lambda each: each.started_ms):
            if "folder" in run.tags:
                children.setdefault(run.tags.get(PARENT_TAG), []).append(run)
        for run in children.get(None, []):
            _fetch(client, run, into / run.id)
            # A resumed sweep has run some jobs twice, and the later run counts.
            jobs = {each.tags.get(JOB_TAG, ""): each for each in children.get(run.id, [])}
            for job in filter(str.isdecimal, jobs):
                _fetch(client, jobs[job], into / run.id / job)
    for run in children.get(None, []):
        yield Fetched(run.id, Path(run.tags["folder"]), into / run.id, run.started_ms / 1000)


def _fetch(client: Client, run: StoredRun, path: Path) -> None:
    path.mkdir(parents=True)
    client.download(run.id, path, SMALL_FILES)
    if not (folder := RunFolder(path)).provenance_path.is_file():
        return
    if "status" in (folder.read_summary() or {}):
        folder.requests_path.touch()
    else:  # an earlier release's summary is computed again
        client.download(run.id, path, (folder.requests_path.name, folder.samples_path.name))
