"""Logs to a tracking server over MLflow's REST API, where MLflow itself is not installed.

Even mlflow-skinny would take `llmbench-client` from under 300 MB to 400 MB.
"""

import configparser
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

import requests

from llmbench.core.errors import UserError
from llmbench.tracking.client import Dataset, Experiment, Point, StoredRun

BATCH_LIMITS = {"metrics": 1000, "params": 100, "tags": 100}
CHUNK_BYTES = 1 << 20
PART_BYTES = 64 << 20
CREDENTIALS_FILE = "~/.mlflow/credentials"
NEEDS_LIBRARY = "needs MLflow's own client: run `pip install mlflow-skinny`"
PLUGIN_VARIABLES = ("MLFLOW_TRACKING_AUTH", "MLFLOW_TRACKING_AWS_SIGV4", "MLFLOW_WORKSPACE")


class RestClient:
    def __init__(self, uri: str) -> None:
        if name := next((each for each in PLUGIN_VARIABLES if os.environ.get(each)), None):
            raise UserError(f"{name} {NEEDS_LIBRARY}")
        setting = os.environ.get
        self._api = f"{uri.rstrip('/')}/api/2.0"
        self._timeout_s = float(os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"])
        self._session = requests.Session()
        self._session.cert = setting("MLFLOW_TRACKING_CLIENT_CERT_PATH")
        is_insecure = setting("MLFLOW_TRACKING_INSECURE_TLS", "").lower() in ("true", "1")
        self._verify: bool | str = not is_insecure and (setting("MLFLOW_TRACKING_SERVER_CERT_PATH") or True)
        saved = configparser.ConfigParser()
        saved.read(Path(CREDENTIALS_FILE).expanduser())
        user, password = (
            setting(name) or saved.get("mlflow", name, fallback=None)
            for name in ("MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD")
        )
        if user and password:
            self._session.auth = (user, password)
        elif token := setting("MLFLOW_TRACKING_TOKEN"):
            self._session.headers["Authorization"] = f"Bearer {token}"

    def find_experiment(self, name: str) -> Experiment | None:
        reply = self._request("GET", "mlflow/experiments/get-by-name", params={"experiment_name": name})
        if "RESOURCE_DOES_NOT_EXIST" in reply.text and not reply.ok:
            return None
        found = _checked(reply).json()["experiment"]
        return Experiment(found["experiment_id"], found["artifact_location"])

    def create_experiment(self, name: str, artifact_location: str | None) -> str:
        return str(self._post("experiments/create", name=name)["experiment_id"])

    def create_run(self, experiment_id: str, name: str, started_ms: int, tags: Mapping[str, str]) -> str:
        run = self._post(
            "runs/create",
            experiment_id=experiment_id,
            run_name=name,
            start_time=started_ms,
            tags=_pairs(tags),
        )
        return _stored(run["run"]).id

    def get_run(self, run_id: str) -> StoredRun:
        return _stored(self._run(run_id))

    def search_runs(self, experiment_id: str, condition: str) -> Iterator[StoredRun]:
        token = None
        while True:
            page = self._post(
                "runs/search", experiment_ids=[experiment_id], filter=condition, page_token=token
            )
            yield from map(_stored, page.get("runs", []))
            if not (token := page.get("next_page_token")):
                return

    def delete_run(self, run_id: str) -> None:
        self._post("runs/delete", run_id=run_id)

    def set_status(self, run_id: str, status: str, ended_ms: int | None) -> None:
        self._post("runs/update", run_id=run_id, status=status, end_time=ended_ms)

    def log(
        self, run_id: str, points: Sequence[Point], params: Mapping[str, str], tags: Mapping[str, str]
    ) -> None:
        entries = {
            "metrics": [each._asdict() for each in points],
            "params": _pairs(params),
            "tags": _pairs(tags),
        }
        for kind, limit in BATCH_LIMITS.items():
            for start in range(0, len(entries[kind]), limit):
                self._post("runs/log-batch", run_id=run_id, **{kind: entries[kind][start : start + limit]})

    def log_dataset(self, run_id: str, dataset: Dataset) -> None:
        self._post("runs/log-inputs", run_id=run_id, datasets=[{"dataset": dataset._asdict()}])

    def upload(self, run_id: str, file: Path) -> None:
        path = self._artifact_path(run_id)
        with file.open("rb") as content:
            route = f"mlflow-artifacts/artifacts/{path}/{quote(file.name)}"
            reply = self._request("PUT", route, data=content if file.stat().st_size else b"")
        if _wants_presigned(reply):
            self._upload_to_storage(path, file)
        else:
            _checked(reply)

    def _upload_to_storage(self, path: str, file: Path) -> None:
        """The addresses are signed, so the storage gets none of the tracking server's credentials."""
        asked = {"path": file.name, "num_parts": max(-(-file.stat().st_size // PART_BYTES), 1)}
        upload = _checked(self._request("POST", f"mlflow-artifacts/mpu/create/{path}", json=asked)).json()
        parts = []
        with file.open("rb") as content:
            for each in upload["credentials"]:
                data, headers = content.read(PART_BYTES), each.get("headers")
                reply = _checked(requests.put(each["url"], data, headers=headers, timeout=self._timeout_s))
                parts.append(
                    {
                        "part_number": each["part_number"],
                        "etag": reply.headers.get("ETag", ""),
                        "url": each["url"],
                    }
                )
        done = {"path": file.name, "upload_id": upload.get("upload_id"), "parts": parts}
        _checked(self._request("POST", f"mlflow-artifacts/mpu/complete/{path}", json=done))

    def download(self, run_id: str, into: Path, only: Collection[str] | None = None) -> None:
        path = self._artifact_path(run_id)
        listing = _checked(self._request("GET", "mlflow-artifacts/artifacts", params={"path": path})).json()
        for name in (Path(each["path"]).name for each in listing.get("files", []) if not each.get("is_dir")):
            if only is not None and name not in only:
                continue
            reply = self._request("GET", f"mlflow-artifacts/artifacts/{path}/{quote(name)}", stream=True)
            if _wants_presigned(reply):
                signed = _checked(
                    self._request("GET", f"mlflow-artifacts/presigned/{path}/{quote(name)}")
                ).json()
                headers = signed.get("headers")
                reply = requests.get(signed["url"], headers=headers, stream=True, timeout=self._timeout_s)
            with _checked(reply), (into / name).open("wb") as file:
                file.writelines(reply.iter_content(CHUNK_BYTES))

    def _artifact_path(self, run_id: str) -> str:
        location = urlsplit(self._run(run_id)["info"]["artifact_uri"])
        if location.scheme != "mlflow-artifacts" or location.netloc:
            raise UserError(
                f"This experiment keeps its artifacts outside the tracking server, which {NEEDS_LIBRARY}"
            )
        return str(location.path).strip("/")

    def _run(self, run_id: str) -> Any:
        return _checked(self._request("GET", "mlflow/runs/get", params={"run_id": run_id})).json()["run"]

    def _post(self, route: str, **body: Any) -> Any:
        given = {key: value for key, value in body.items() if value is not None}
        return _checked(self._request("POST", f"mlflow/{route}", json=given)).json()

    def _request(self, method: str, route: str, **options: Any) -> requests.Response:
        url = f"{self._api}/{route}"
        return self._session.request(method, url, timeout=self._timeout_s, verify=self._verify, **options)


def _wants_presigned(reply: requests.Response) -> bool:
    """This is how a server with `--artifacts-presigned-only` refuses to pass a file on."""
    return reply.status_code == requests.codes.forbidden and "presigned" in reply.text


def _checked(reply: requests.Response) -> requests.Response:
    if not reply.ok:
        raise requests.HTTPError(f"HTTP {reply.status_code}: {reply.text}")
    return reply


def _pairs(values: Mapping[str, str]) -> list[dict[str, Any]]:
    return [{"key": key, "value": value} for key, value in values.items()]


def _stored(run: Any) -> StoredRun:
    info, tags = run["info"], {each["key"]: each.get("value", "") for each in run["data"].get("tags", [])}
    return StoredRun(
        info["run_id"], info["experiment_id"], info["status"], int(info.get("start_time", 0)), tags
    )
