import os
from unittest import mock

import pytest

from llmbench.config.run import MlflowConfig
from llmbench.tracking import forget_failed_stores
from llmbench.tracking.store import Store
from tests.commands import new_mlflow_store


@pytest.fixture(autouse=True)
def own_environment():
    forget_failed_stores()
    with mock.patch.dict(os.environ):
        os.environ.pop("MLFLOW_TRACKING_URI", None)
        yield


@pytest.fixture
def config(tmp_path, monkeypatch):
    """The default store, under a new working directory."""
    monkeypatch.chdir(tmp_path)
    new_mlflow_store(tmp_path / "outputs")
    return MlflowConfig()


@pytest.fixture
def client(config):
    from mlflow import MlflowClient

    return MlflowClient(Store.of(config).uri)
