"""Logs saved runs and sweeps, and fetches them back. If the store fails, the user gets a warning and keeps the run."""

import json
import re
import shlex
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from llmbench.config.run import MlflowConfig
from llmbench.core.errors import UserError
from llmbench.core.run_folder import RunFolder, read_json, write_json
from llmbench.core.sweep_folder import SweepFolder, sweep_of
from llmbench.measure.summary import Analysis
from llmbench.report.html import without_links
from llmbench.report.progress import say
from llmbench.report.views import page_of
from llmbench.results import Result, RunResult, runs_in
from llmbench.tracking import entries
from llmbench.tracking.client import Client, Dataset, Point, StoredRun
from llmbench.tracking.conclusions import conclusion
from llmbench.tracking.names import job_name, run_name, study_name
from llmbench.tracking.store import Store
from llmbench.tracking.withholding import files_to_upload, tags_to_upload

RETRY_WAITS_S = (0.5, 1, 2)
BUSY_STATUS = re.compile(r"(HTTP|too many|error code) (429|50[234])\b")  # as the two clients word it
NOTE_NAME = "mlflow.json"  # in a logged folder: its run id in each store
PARENT_TAG = "mlflow.parentRunId"
JOB_TAG = "job"
RECORDS_TAG = "records_bytes"
DIGEST_CHARS = 32  # MLflow takes at most 36
MAX_NAME_CHARS = 200
STATUSES = {"ok": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}

_failed_stores: set[Store] = set()  # so that a sweep waits for a dead store once, not once for each job


@dataclass(frozen=True)
class Logged:
    run_id: str
    experiment_id: str
    link: str
    """The run's web address. Where the store's address is not known, as for Databricks, it says where to look."""
    ui_command: str | None
    """The command that starts the UI behind the link. None if the store has a UI of its own."""


def forget_failed_stores() -> None:
    """A new command in the same process tries each store again."""
    _failed_stores.clear()


def log_run(
    analysis: Analysis, config: MlflowConfig, name: str | None = None, parent_id: str | None = None
) -> Logged | None:
    """Logging an unchanged folder again to the same store and experiment gives the same MLflow run."""
    path, started_ms = analysis.folder.path, round(1000 * analysis.provenance.started_unix_s)
    records_bytes = str(analysis.folder.requests_path.stat().st_size)

    def log(store: Store, client: Client, experiment_id: str) -> str:
        run = _noted_run(store, client, path, experiment_id)
        if run and run.started_ms != started_ms:  # the folder has been used again for another run
            run = None
        # The last attempt was cut off, or a paired sweep has been resumed and has added records since.
        if run and (run.status == "RUNNING" or run.tags.get(RECORDS_TAG, records_bytes) != records_bytes):
            client.delete_run(run.id)
            run = None
        if run:
            run_id = run.id
        else:
            tags = tags_to_upload(path, entries.tags(analysis)) | {RECORDS_TAG: records_bytes}
            shown = (job_name(path, name) if parent_id else None) or name or run_name(analysis)
            run_id = client.create_run(experiment_id, shown[:MAX_NAME_CHARS], started_ms, tags)
            _note(store, path, run_id)
            _fill(client, run_id, analysis, started_ms)
        if parent_id:
            client.log(run_id, [], {}, {PARENT_TAG: parent_id, JOB_TAG: path.name})
        return run_id

    return _attempt(path, config, log)


def open_parent(sweep_path: Path, config: MlflowConfig, name: str) -> Logged | None:
    """A resumed sweep gets the parent that it had. A search that is a job of a logged sweep goes under that sweep."""

    def find_or_create(store: Store, client: Client, experiment_id: str) -> str:
        if run := _noted_run(store, client, sweep_path, experiment_id):
            client.set_status(run_id := run.id, "RUNNING", None)
        else:
            tags = {"folder": str(sweep_path.resolve())}
            shown = job_name(sweep_path, name) or study_name(SweepFolder(sweep_path).read_listing(), name)
            run_id = client.create_run(experiment_id, shown[:MAX_NAME_CHARS], _started_ms(sweep_path), tags)
            _note(store, sweep_path, run_id)
        if (sweep := sweep_of(sweep_path)) and (
            outer := _noted_run(store, client, sweep.path, experiment_id)
        ):
            client.log(run_id, [], {}, {PARENT_TAG: outer.id, JOB_TAG: sweep_path.name})
        return run_id

    return _attempt(sweep_path, config, find_or_create)


def log_result(
    result: Result,
    config: MlflowConfig,
    name: str | None = None,
    parent_id: str | None = None,
    *,
    with_children: bool = True,
) -> Logged | None:
    """Logs a run, or a study's answer and files. The executor logs a study's jobs as they end, and so not here."""
    if isinstance(result, RunResult):
        return log_run(result.analysis, config, name, parent_id)
    if not (parent := open_parent(result.path, config, name or result.path.resolve().name)):
        return None
    for child in result.children if with_children else ():
        log_result(child, config, result.name_of(child), parent.run_id)

    def close(_: Store, client: Client, __: str) -> str:
        now_ms, (metrics, tags) = round(1000 * time.time()), conclusion(result)
        if result.has_answer:
            tags = entries.users_tags(runs_in(result)[0].config) | tags
            tags[entries.DESCRIPTION_TAG] = entries.description(page_of(result))
        tags = tags_to_upload(result.path, tags)
        client.log(parent.run_id, [Point(key, value, now_ms) for key, value in metrics.items()], {}, tags)
        _upload_files(client, parent.run_id, result.path)
        client.set_status(parent.run_id, STATUSES[result.status], now_ms)
        return parent.run_id

    return _attempt(result.path, config, close)


def fetch_runs(run_id: str, config: MlflowConfig, into: Path) -> list[RunFolder]:
    """Downloads a run, or a parent with everything under it, to `into/RUN_ID`, laid out as it was saved."""
    store = Store.of(config)
    store.require_existing()
    with store.connect() as client:
        run = client.get_run(run_id)
        paths = _download(client, run, into / run.id)
    if not (runs := [RunFolder.open(path) for path in paths if RunFolder(path).holds_run()]):
        raise UserError(
            f"MLflow run {run_id} has no llmbench records among its artifacts: another tool logged it, "
            "or the artifacts have moved"
        )
    return runs


def _download(client: Client, run: StoredRun, path: Path) -> list[Path]:
    path.mkdir(parents=True, exist_ok=True)
    client.download(run.id, path)
    if RunFolder(path).holds_run():
        return [path]
    children = client.search_runs(run.experiment_id, f"tags.`{PARENT_TAG}` = '{run.id}'")
    by_job = {  # a resumed sweep has run some jobs twice, and the later run counts
        int(job): child
        for child in sorted(children, key=lambda child: child.started_ms)
        if (job := child.tags.get(JOB_TAG, "")).isdecimal()
    }
    return [each for job in sorted(by_job) for each in _download(client, by_job[job], path / str(job))]


def _attempt(path: Path, config: MlflowConfig, action: Callable[[Store, Client, str], str]) -> Logged | None:
    store = Store.of(config)
    if not config.enabled:
        return None
    try:
        if store in _failed_stores:
            raise UserError(f"MLflow at {store.name} failed earlier")
        for wait_s in (*RETRY_WAITS_S, None):  # every action can be repeated after it was cut off
            try:
                with store.connect() as client:
                    experiment_id = store.experiment_id(client, config.experiment)
                    run_id = action(store, client, experiment_id)
                break
            except UserError as fault:
                if wait_s is None or not BUSY_STATUS.search(str(fault)):
                    raise
                time.sleep(wait_s)
    except UserError as fault:
        _failed_stores.add(store)
        later = f"python -m llmbench log {shlex.quote(str(path))}"
        say(f"{fault}. The results are saved, and you can log them later: {later}", is_warning=True)
        return None
    if address := store.ui_address():
        link = f"{address}/#/experiments/{experiment_id}/runs/{run_id}"
    else:
        link = f"run {run_id} of the experiment {config.experiment} in {store.name}"
    return Logged(run_id, experiment_id, link, store.ui_command())


def _started_ms(sweep_path: Path) -> int:
    first = next(
        (each for each in (sweep_path / "0", sweep_path / "0/0") if RunFolder(each).holds_run()), None
    )
    return round(1000 * (RunFolder(first).read_provenance().started_unix_s if first else time.time()))


def _fill(client: Client, run_id: str, analysis: Analysis, started_ms: int) -> None:
    ended_ms = started_ms + round(1000 * np.nanmax(analysis.table["ended_s"], initial=0))
    points = [Point(key, value, ended_ms) for key, value in entries.metrics(analysis.summary).items()]
    points += [Point(key, value, started_ms + at_ms, at_ms) for key, value, at_ms in entries.series(analysis)]
    client.log(run_id, points, entries.params(analysis), {})
    data = analysis.provenance.data
    digest = (data.get("digest") or analysis.provenance.plan_hash)[:DIGEST_CHARS]
    source = json.dumps({"uri": data.get("location") or data["name"]})
    client.log_dataset(run_id, Dataset(data["name"], digest, "local", source))
    _upload_files(client, run_id, analysis.folder.path)
    client.set_status(run_id, STATUSES[analysis.summary.status], ended_ms)


def _upload_files(client: Client, run_id: str, path: Path) -> None:
    for file in files_to_upload(path):
        if file == RunFolder(path).report_path:
            with tempfile.TemporaryDirectory() as scratch:
                copy = Path(scratch, file.name)
                copy.write_text(without_links(file.read_text(encoding="utf-8")), encoding="utf-8")
                client.upload(run_id, copy)
        elif file.name != NOTE_NAME:
            client.upload(run_id, file)


def _notes(path: Path) -> dict[str, str]:
    return read_json(path / NOTE_NAME, dict[str, str]) if (path / NOTE_NAME).is_file() else {}


def _note(store: Store, path: Path, run_id: str) -> None:
    write_json(path / NOTE_NAME, _notes(path) | {store.name: run_id})


def _noted_run(store: Store, client: Client, path: Path, experiment_id: str) -> StoredRun | None:
    """The run that the folder was logged as. None if there is none, it was deleted, or the store was replaced."""
    run_id = _notes(path).get(store.name)
    return next(client.search_runs(experiment_id, f"run_id = '{run_id}'"), None) if run_id else None
