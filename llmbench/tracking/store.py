"""Where MLflow keeps its runs, and how to reach it within seconds and without showing a secret."""

import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from filelock import FileLock

from llmbench.config.run import MlflowConfig
from llmbench.errors import UserError
from llmbench.redaction import Secrets, mask_patterns

if TYPE_CHECKING:
    from mlflow import MlflowClient

SQLITE = "sqlite:///"
DEFAULT_URI = f"{SQLITE}outputs/mlflow.db"
UI_PORT = 5000
LOCK_TIMEOUT_S = 120
MAX_CAUSE_CHARS = 400
OFFLINE = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
# MLflow's own defaults wait four minutes for a closed port. The user's environment wins over these.
DEFAULTS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "8",
    "PGCONNECT_TIMEOUT": "8",
    "MLFLOW_LOGGING_LEVEL": "CRITICAL",  # its log lines can hold the URI
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}


@dataclass(frozen=True)
class Store:
    uri: str

    @classmethod
    def of(cls, config: MlflowConfig) -> "Store":
        uri = config.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI") or DEFAULT_URI
        database = cls(uri).database
        return cls(f"{SQLITE}{database.expanduser().resolve()}" if database else uri)

    @property
    def name(self) -> str:
        return mask_patterns(self.uri)

    @property
    def database(self) -> Path | None:
        return Path(self.uri.removeprefix(SQLITE)) if self.uri.startswith(SQLITE) else None

    @property
    def is_server(self) -> bool:
        return self.uri.startswith(("http://", "https://"))

    def ui_address(self, port: int = UI_PORT) -> str:
        if not self.is_server:
            return f"http://127.0.0.1:{port}"
        parts = urlsplit(self.uri)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"

    def ui_command(self) -> str | None:
        """None for a tracking server, which has its own UI."""
        option = "" if self == Store.of(MlflowConfig()) else f" --tracking-uri {shlex.quote(self.name)}"
        return None if self.is_server else f"python -m llmbench ui{option}"

    def require_existing(self) -> None:
        if self.database and not self.database.is_file():
            raise UserError(
                f"There is no MLflow store at {self.database}. Run this where you ran the benchmark, or name "
                "the store with --tracking-uri or MLFLOW_TRACKING_URI"
            )

    def masked(self, text: str) -> str:
        secrets = Secrets.of_config({"engine": {}, "mlflow": {"tracking_uri": self.uri}})
        return mask_patterns(secrets.mask(text))

    @contextmanager
    def connect(self) -> Iterator["MlflowClient"]:
        """Whatever goes wrong inside becomes a UserError that is safe to print."""
        os.environ.update(DEFAULTS | dict(os.environ) | OFFLINE)
        from mlflow import MlflowClient
        from mlflow.store.db import utils as databases

        databases.MAX_RETRY_COUNT = 1  # else it sleeps for 100 s over a database that it can't open
        try:
            with self._lock():
                client = MlflowClient(self.uri)
            yield client
        except UserError:
            raise
        except Exception as fault:  # each backend and artifact store has exceptions of its own
            cause = self.masked(str(fault) or type(fault).__name__)[:MAX_CAUSE_CHARS]
            raise UserError(f"MLflow at {self.name} failed: {cause!r}") from None

    def experiment_id(self, client: "MlflowClient", name: str) -> str:
        from mlflow.exceptions import MlflowException

        artifacts = (self.database.parent / "mlartifacts").as_uri() if self.database else None
        with self._lock():
            if (experiment := client.get_experiment_by_name(name)) is None:
                try:
                    return str(client.create_experiment(name, artifacts))
                except MlflowException:  # another host may have been first
                    if (experiment := client.get_experiment_by_name(name)) is None:
                        raise
        location = str(experiment.artifact_location)
        if artifacts and location.endswith("/mlartifacts") and location != artifacts:
            warn(
                f"The MLflow store has moved, and experiment {name!r} still keeps artifacts in {location}. "
                "Set mlflow.experiment to a new name to keep them beside the store."
            )
        return str(experiment.experiment_id)

    def _lock(self) -> AbstractContextManager[Any]:
        """Two processes that create one database at once break each other's migrations."""
        return FileLock(f"{self.database}.lock", timeout=LOCK_TIMEOUT_S) if self.database else nullcontext()


def warn(message: str) -> None:
    print(f"WARNING {message}", file=sys.stderr)
