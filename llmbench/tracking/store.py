"""Where MLflow keeps its runs, and how to reach it within seconds and without showing a secret."""

import importlib.util
import logging
import os
import re
import shlex
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from filelock import FileLock

from llmbench.config.job import environment
from llmbench.config.run import MlflowConfig
from llmbench.core.errors import UserError
from llmbench.core.redaction import Secrets, mask_patterns
from llmbench.report.progress import say
from llmbench.tracking.client import Client, LibraryClient

SQLITE = "sqlite:///"
DEFAULT_URI = f"{SQLITE}outputs/mlflow.db"
SQL_SCHEMES = ("sqlite", "postgresql", "mysql", "mssql")
UI_PORT = 5000
LOCK_TIMEOUT_S = 120
MAX_CAUSE_CHARS = 400
OFFLINE = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
# MLflow's own defaults wait four minutes for a closed port. The user's environment wins over these.
DEFAULTS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "8",
    "PGCONNECT_TIMEOUT": "8",
    "MLFLOW_CONFIGURE_LOGGING": "false",  # or importing it would reset the log handlers of the calling program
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
    def scheme(self) -> str:
        """`databricks` is a whole URI, and a folder's path has no scheme."""
        found = re.match(r"databricks(-uc)?$|[a-z][a-z0-9-]*(?=[+:])", self.uri)
        return found[0] if found else "file"

    @property
    def is_server(self) -> bool:
        return self.scheme in ("http", "https")

    @property
    def needs_local_ui(self) -> bool:
        return self.scheme in ("file", *SQL_SCHEMES)

    def ui_address(self, port: int = UI_PORT) -> str | None:
        """None for a managed store, such as Databricks, whose URI does not give its web address."""
        if not self.is_server:
            return f"http://127.0.0.1:{port}" if self.needs_local_ui else None
        parts = urlsplit(self.uri)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"

    def ui_command(self) -> str | None:
        option = "" if self == Store.of(MlflowConfig()) else f" --tracking-uri {shlex.quote(self.name)}"
        return f"python -m llmbench ui{option}" if self.needs_local_ui else None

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
    def connect(self) -> Iterator[Client]:
        """Whatever goes wrong inside the block becomes a UserError that is safe to print."""
        if not self.is_server and importlib.util.find_spec("mlflow") is None:
            raise UserError(
                "Without MLflow installed, only a tracking server can be used: set mlflow.tracking_uri to its "
                "address, or run `pip install mlflow`"
            )
        try:
            with environment(settings()), _logging_off():
                with self._lock():
                    client = self._client()
                yield client
        except UserError:
            raise
        except Exception as fault:  # each backend and artifact store has exceptions of its own
            cause = self.masked(str(fault) or type(fault).__name__)[:MAX_CAUSE_CHARS]
            raise UserError(f"MLflow at {self.name} failed: {cause!r}") from None

    def experiment_id(self, client: Client, name: str) -> str:
        artifacts = (self.database.parent / "mlartifacts").as_uri() if self.database else None
        with self._lock():
            if (experiment := client.find_experiment(name)) is None:
                try:
                    return client.create_experiment(name, artifacts)
                except Exception:  # another host may have created it first
                    if (experiment := client.find_experiment(name)) is None:
                        raise
        location = experiment.artifact_location
        if artifacts and location.endswith("/mlartifacts") and location != artifacts:
            say(
                f"The MLflow store has moved, and experiment {name!r} still keeps artifacts in {location}. "
                "Set mlflow.experiment to a new name to keep them beside the store.",
                is_warning=True,
            )
        return experiment.id

    def _client(self) -> Client:
        if self.is_server and importlib.util.find_spec("mlflow") is None:
            from llmbench.tracking.rest import RestClient

            return RestClient(self.uri)
        if self.scheme in SQL_SCHEMES:
            import sqlalchemy

            # MLflow would retry for 100 s on a database that cannot be opened.
            sqlalchemy.create_engine(self.uri, poolclass=sqlalchemy.NullPool).connect().close()
        return LibraryClient(self.uri)

    def _lock(self) -> AbstractContextManager[Any]:
        """Two processes that create one database at once break each other's migrations."""
        return FileLock(f"{self.database}.lock", timeout=LOCK_TIMEOUT_S) if self.database else nullcontext()


def settings() -> dict[str, str]:
    """The environment variables under which MLflow runs."""
    return {name: os.environ.get(name, value) for name, value in DEFAULTS.items()} | OFFLINE


@contextmanager
def _logging_off() -> Iterator[None]:
    """MLflow's log lines can hold the store's URI, password included."""
    before = logging.root.manager.disable
    logging.disable()
    try:
        yield
    finally:
        logging.disable(before)
