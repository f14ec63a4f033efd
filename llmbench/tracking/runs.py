"""Logs saved runs and sweeps, and fetches them back. A store that fails costs a warning, never a run."""

import json
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from llmbench.analysis.summary import Analysis
from llmbench.config.run import MlflowConfig
from llmbench.errors import UserError
from llmbench.run_folder import RunFolder, read_json, write_json
from llmbench.tracking import entries
from llmbench.tracking.store import Store, warn

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

NOTE_NAME = "mlflow.json"  # in a logged folder: its run id in each store
PARENT_TAG = "mlflow.parentRunId"
JOB_TAG = "job"
DIGEST_CHARS = 32  # MLflow takes at most 36

_failed_stores: set[Store] = set()  # so that a sweep waits for a dead store once, not once for each job


@dataclass(frozen=True)
class Logged:
    run_id: str
    experiment_id: str
    link: str
    ui_command: str | None
    """What makes the link work. None for a tracking server."""


def log_run(
    analysis: Analysis, config: MlflowConfig, name: str | None = None, parent_id: str | None = None
) -> Logged | None:
    """Logging a folder again to the same store and experiment gives the same run."""
    path, started_ms = analysis.folder.path, round(1000 * analysis.provenance.started_unix_s)

    def log(store: Store, client: "MlflowClient", experiment_id: str) -> str:
        run = _noted_run(store, client, path, experiment_id)
        is_this_run = run is not None and run.info.start_time == started_ms  # a folder can be used again
        if run and is_this_run and run.info.status != "RUNNING":
            run_id = run.info.run_id
        else:
            if run and is_this_run:
                client.delete_run(run.info.run_id)  # it was cut off half logged
            tags = entries.tags(analysis)
            run_id = client.create_run(experiment_id, started_ms, tags, name or _name(analysis)).info.run_id
            _note(store, path, run_id)
            _fill(client, run_id, analysis, started_ms)
        if parent_id:
            client.set_tag(run_id, PARENT_TAG, parent_id)
            client.set_tag(run_id, JOB_TAG, path.name)
        return str(run_id)

    return _attempt(path, config, log)


def open_parent(sweep_path: Path, config: MlflowConfig, name: str) -> Logged | None:
    """A resumed sweep gets the parent that it had."""

    def find_or_create(store: Store, client: "MlflowClient", experiment_id: str) -> str:
        if run := _noted_run(store, client, sweep_path, experiment_id):
            client.update_run(run.info.run_id, "RUNNING")
            return str(run.info.run_id)
        first_job = RunFolder(sweep_path / "0")
        started_ms = (
            round(1000 * first_job.read_provenance().started_unix_s) if first_job.holds_run() else None
        )
        run = client.create_run(experiment_id, started_ms, {"folder": str(sweep_path.resolve())}, name)
        _note(store, sweep_path, run.info.run_id)
        return str(run.info.run_id)

    return _attempt(sweep_path, config, find_or_create)


def close_parent(sweep_path: Path, config: MlflowConfig, status: str) -> Logged | None:
    """The sweep folder's own files become the artifacts. `status` is FINISHED, FAILED or KILLED."""
    if Store.of(config).name not in _notes(sweep_path):
        return None  # open_parent has warned

    def close(store: Store, client: "MlflowClient", _: str) -> str:
        run_id = _notes(sweep_path)[store.name]
        _log_files(client, run_id, sweep_path)
        client.set_terminated(run_id, status)
        return run_id

    return _attempt(sweep_path, config, close)


def fetch_runs(run_id: str, config: MlflowConfig, into: Path) -> list[RunFolder]:
    """Downloads a run, or a parent with its children in order, to `into/RUN_ID`, laid out as it was."""
    store = Store.of(config)
    store.require_existing()
    with store.connect() as client:
        run = client.get_run(run_id)
        query = ([run.info.experiment_id], f"tags.`{PARENT_TAG}` = '{run.info.run_id}'")
        page = client.search_runs(*query)
        children = list(page)
        while page.token:
            children += (page := client.search_runs(*query, page_token=page.token))
        # A resumed sweep has run some jobs twice, and the later run stands.
        children.sort(key=lambda child: child.info.start_time)
        by_job = {
            int(job): child for child in children if (job := child.data.tags.get(JOB_TAG, "")).isdecimal()
        }
        root = into / run.info.run_id
        jobs = {root / str(job): by_job[job] for job in sorted(by_job)}
        for path, each in ({root: run} | jobs).items():
            path.mkdir(parents=True, exist_ok=True)
            client.download_artifacts(each.info.run_id, "", str(path))
    paths = list(jobs) or [root]
    if not all(RunFolder(path).holds_run() for path in paths):
        raise UserError(
            f"MLflow run {run_id} has no llmbench records among its artifacts: another tool logged it, "
            "or the artifacts have moved"
        )
    return [RunFolder.open(path) for path in paths]


def _attempt(
    path: Path, config: MlflowConfig, action: Callable[[Store, "MlflowClient", str], str]
) -> Logged | None:
    store = Store.of(config)
    if not config.enabled:
        return None
    try:
        if store in _failed_stores:
            raise UserError(f"MLflow at {store.name} failed earlier")
        with store.connect() as client:
            experiment_id = store.experiment_id(client, config.experiment)
            run_id = action(store, client, experiment_id)
    except UserError as fault:
        _failed_stores.add(store)
        warn(
            f"{fault}. The results are saved; log them later: python -m llmbench log {shlex.quote(str(path))}"
        )
        return None
    link = f"{store.ui_address()}/#/experiments/{experiment_id}/runs/{run_id}"
    return Logged(run_id, experiment_id, link, store.ui_command())


def _name(analysis: Analysis) -> str:
    settings = [each for each in analysis.provenance.command if not each.startswith(("hydra.", "mlflow."))]
    return (" ".join(settings) or f"{analysis.provenance.engine.get('name')} {analysis.summary['data']}")[
        :200
    ]


def _fill(client: "MlflowClient", run_id: str, analysis: Analysis, started_ms: int) -> None:
    from mlflow.entities import Dataset, DatasetInput, Metric, Param

    ended_ms = started_ms + round(1000 * np.nanmax(analysis.table["ended_s"], initial=0))
    metrics = [Metric(key, value, ended_ms, 0) for key, value in entries.metrics(analysis.summary).items()]
    metrics += [
        Metric(key, value, started_ms + at_ms, at_ms) for key, value, at_ms in entries.series(analysis)
    ]
    params = [Param(key, value) for key, value in entries.params(analysis).items()]
    client.log_batch(run_id, metrics, params, synchronous=True)
    data = analysis.provenance.data
    digest = (data.get("digest") or analysis.provenance.plan_hash)[:DIGEST_CHARS]
    source = json.dumps({"uri": data.get("location") or data["name"]})
    client.log_inputs(run_id, [DatasetInput(Dataset(data["name"], digest, "local", source))])
    _log_files(client, run_id, analysis.folder.path)
    client.set_terminated(run_id, entries.status(analysis), ended_ms)


def _log_files(client: "MlflowClient", run_id: str, path: Path) -> None:
    for file in sorted(path.iterdir()):
        if file.is_file() and file.name != NOTE_NAME and not file.name.startswith("."):
            client.log_artifact(run_id, str(file))


def _notes(path: Path) -> dict[str, str]:
    return read_json(path / NOTE_NAME, dict[str, str]) if (path / NOTE_NAME).is_file() else {}


def _note(store: Store, path: Path, run_id: str) -> None:
    write_json(path / NOTE_NAME, _notes(path) | {store.name: run_id})


def _noted_run(store: Store, client: "MlflowClient", path: Path, experiment_id: str) -> "Run | None":
    """None also where the run has been deleted since, or the store replaced."""
    run_id = _notes(path).get(store.name)
    found = client.search_runs([experiment_id], f"run_id = '{run_id}'") if run_id else []
    return found[0] if found else None
