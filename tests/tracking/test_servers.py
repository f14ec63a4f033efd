"""Tracking servers that are busy, or that keep their artifacts behind presigned addresses."""

import importlib.util
import os
from base64 import b64encode

import pytest

from llmbench.config.run import MlflowConfig
from llmbench.tracking import open_parent, rest, runs
from tests.scripted import Scripted, _Handler

API = "/api/2.0"
RUN = {
    "info": {"run_id": "r", "experiment_id": "1", "status": "RUNNING", "artifact_uri": "mlflow-artifacts:/1"}
}
PRESIGNED_ONLY = (403, {"message": "Upgrade your client for presigned-only artifact support"})


class Tracking(Scripted):
    """Gives each path's replies in turn, and then repeats the last."""

    def answer(self, request):
        self.calls.append((request.route, request.headers["Authorization"], request.sent))
        replies = self.pages[request.route.removeprefix(API)]
        return replies.pop(0) if replies[1:] else replies[0]


@pytest.mark.parametrize("is_light", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_one_busy_answer_does_not_end_the_logging(tmp_path, monkeypatch, is_light):
    monkeypatch.setattr(runs, "RETRY_WAITS_S", [0])
    if is_light:
        monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    pages = {
        "/mlflow/experiments/get-by-name": [
            (200, {"experiment": {"experiment_id": "1", "artifact_location": ""}})
        ],
        "/mlflow/runs/create": [(503, "busy"), (200, {"run": RUN | {"data": {}}})],
    }
    with Tracking(pages=pages) as server:
        assert open_parent(tmp_path, MlflowConfig(tracking_uri=server.url), "a sweep").run_id == "r"


def test_the_light_client_reads_the_credentials_file_and_sends_them_to_no_storage(tmp_path, monkeypatch):
    (tmp_path / "login").write_text(
        "[mlflow]\nmlflow_tracking_username = me\nmlflow_tracking_password = pw\n"
    )
    monkeypatch.setattr(rest, "CREDENTIALS_FILE", tmp_path / "login")
    monkeypatch.setattr(rest, "PART_BYTES", 4)
    monkeypatch.setattr(_Handler, "do_PUT", _Handler.do_POST, raising=False)
    os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"] = "30"
    with Tracking() as server:
        parts = [{"url": f"{server.url}/storage", "part_number": number} for number in (1, 2)]
        server.pages |= {
            "/mlflow/runs/get": [(200, {"run": RUN})],
            "/mlflow-artifacts/artifacts": [(200, {"files": [{"path": "a.txt"}]})],
            "/mlflow-artifacts/artifacts/1/a.txt": [PRESIGNED_ONLY],
            "/mlflow-artifacts/mpu/create/1": [(200, {"upload_id": "u", "credentials": parts})],
            "/mlflow-artifacts/mpu/complete/1": [(200, {})],
            "/mlflow-artifacts/presigned/1/a.txt": [(200, {"url": f"{server.url}/storage"})],
            "/storage": [(200, "stored")],
        }
        (tmp_path / "a.txt").write_text("abcdef")
        client = rest.RestClient(server.url)
        client.upload("r", tmp_path / "a.txt")
        client.download("r", tmp_path)
    assert [call[1:] for call in server.calls if call[0] == "/storage"] == [
        (None, b"abcd"),
        (None, b"ef"),
        (None, b""),
    ]
    assert (server.calls[0][1], (tmp_path / "a.txt").read_text()) == (
        f"Basic {b64encode(b'me:pw').decode()}",
        "stored",
    )
