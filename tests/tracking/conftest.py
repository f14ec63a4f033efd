import os
import shutil
from unittest import mock

import pytest

from llmbench.config.run import MlflowConfig
from llmbench.tracking.store import Store


@pytest.fixture(autouse=True)
def own_environment():
    with mock.patch.dict(os.environ):
        os.environ.pop("MLFLOW_TRACKING_URI", None)
        yield


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    """Creating one takes seconds, so the tests copy this."""
    path = tmp_path_factory.mktemp("store") / "mlflow.db"
    with Store(f"sqlite:///{path}").connect():
        return path


@pytest.fixture
def config(tmp_path, monkeypatch, empty_database):
    """The default store, under a new working directory."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "outputs").mkdir()
    shutil.copy(empty_database, tmp_path / "outputs")
    return MlflowConfig()


@pytest.fixture
def client(config):
    with Store.of(config).connect() as connected:
        pass
    return connected
