"""The few operations that llmbench needs of an MLflow store, and their implementation by MLflow's own client."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from mlflow.entities import Run


class Point(NamedTuple):
    key: str
    value: float
    timestamp: int
    step: int = 0


class Dataset(NamedTuple):
    name: str
    digest: str
    source_type: str
    source: str


@dataclass(frozen=True)
class Experiment:
    id: str
    artifact_location: str


@dataclass(frozen=True)
class StoredRun:
    id: str
    experiment_id: str
    status: str
    started_ms: int
    tags: Mapping[str, str]


class Client(Protocol):
    def find_experiment(self, name: str) -> Experiment | None: ...
    def create_experiment(self, name: str, artifact_location: str | None) -> str: ...
    def create_run(self, experiment_id: str, name: str, started_ms: int, tags: Mapping[str, str]) -> str: ...
    def get_run(self, run_id: str) -> StoredRun: ...
    def search_runs(self, experiment_id: str, condition: str) -> Iterator[StoredRun]: ...
    def delete_run(self, run_id: str) -> None: ...
    def set_status(self, run_id: str, status: str, ended_ms: int | None) -> None: ...
    def log(
        self, run_id: str, points: Sequence[Point], params: Mapping[str, str], tags: Mapping[str, str]
    ) -> None: ...
    def log_dataset(self, run_id: str, dataset: Dataset) -> None: ...
    def upload(self, run_id: str, file: Path) -> None: ...
    def download(self, run_id: str, into: Path, only: Collection[str] | None = None) -> None:
        """With `only`, just those of these files that the run has."""


class LibraryClient:
    """Reaches every kind of store, with MLflow's own authentication and artifact plugins."""

    def __init__(self, uri: str) -> None:
        from mlflow import MlflowClient, entities

        self._client, self._entities = MlflowClient(uri), entities

    def find_experiment(self, name: str) -> Experiment | None:
        found = self._client.get_experiment_by_name(name)
        return None if found is None else Experiment(found.experiment_id, str(found.artifact_location))

    def create_experiment(self, name: str, artifact_location: str | None) -> str:
        return self._client.create_experiment(name, artifact_location)

    def create_run(self, experiment_id: str, name: str, started_ms: int, tags: Mapping[str, str]) -> str:
        return str(self._client.create_run(experiment_id, started_ms, dict(tags), name).info.run_id)

    def get_run(self, run_id: str) -> StoredRun:
        return _stored(self._client.get_run(run_id))

    def search_runs(self, experiment_id: str, condition: str) -> Iterator[StoredRun]:
        token = None
        while True:
            page = self._client.search_runs([experiment_id], condition, page_token=token)
            yield from map(_stored, page)
            if not (token := page.token):
                return

    def delete_run(self, run_id: str) -> None:
        self._client.delete_run(run_id)

    def set_status(self, run_id: str, status: str, ended_ms: int | None) -> None:
        if status == "RUNNING":
            self._client.update_run(run_id, status)
        else:
            self._client.set_terminated(run_id, status, ended_ms)

    def log(
        self, run_id: str, points: Sequence[Point], params: Mapping[str, str], tags: Mapping[str, str]
    ) -> None:
        self._client.log_batch(
            run_id,
            [self._entities.Metric(*each) for each in points],
            [self._entities.Param(*each) for each in params.items()],
            [self._entities.RunTag(*each) for each in tags.items()],
            synchronous=True,
        )

    def log_dataset(self, run_id: str, dataset: Dataset) -> None:
        self._client.log_inputs(run_id, [self._entities.DatasetInput(self._entities.Dataset(*dataset))])

    def upload(self, run_id: str, file: Path) -> None:
        self._client.log_artifact(run_id, str(file))

    def download(self, run_id: str, into: Path, only: Collection[str] | None = None) -> None:
        paths = (
            [""]
            if only is None
            else [it.path for it in self._client.list_artifacts(run_id) if it.path in only]
        )
        for path in paths:
            self._client.download_artifacts(run_id, path, str(into))


def _stored(run: "Run") -> StoredRun:
    return StoredRun(
        run.info.run_id, run.info.experiment_id, run.info.status, run.info.start_time, run.data.tags
    )
