"""Keeps one engine up for consecutive jobs that want the same one, and gives each job its part of the log."""

import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from llmbench.config.job import Job
from llmbench.core.redaction import Secrets
from llmbench.engines.engine import Engine, configured_for, open_engine
from llmbench.report.progress import say


def engine_identity(job: Job, endpoints: Collection[str]) -> object:
    """Jobs can share an engine when this is equal for them."""
    client = job.config.client
    return configured_for(job.config.engine, endpoints), client.headers, client.ca_file, job.env


class EngineHost:
    def __init__(self, scratch: Path) -> None:
        self._live_log = scratch / "engine.log"  # a server may print a secret, so a run gets a masked copy
        self._copied_bytes = 0
        self._stack = ExitStack()
        self.engine: Engine | None = None
        self._opened_for: object = None

    @contextmanager
    def lend(self, job: Job, log_path: Path, endpoints: Collection[str] = ()) -> Iterator[Engine]:
        """Yields an engine for the job. Some engines need a launch flag to serve `endpoints` such as embeddings."""
        try:
            engine = self._engine_for(job, endpoints)
            self._copy_log(log_path, job.secrets())
            yield engine
        finally:
            self._copy_log(log_path, job.secrets())

    def close(self) -> None:
        """Stops the engine, so that the next job gets a new one."""
        self.engine = None
        self._stack.close()

    def _engine_for(self, job: Job, endpoints: Collection[str]) -> Engine:
        config, client = configured_for(job.config.engine, endpoints), job.config.client
        wanted = engine_identity(job, endpoints)
        if self.engine is None or wanted != self._opened_for or self.engine.exit_report():
            self.close()
            self._live_log.unlink(missing_ok=True)
            self._copied_bytes = 0
            if config.url is None:
                say(f"Starting engine={config.name} with {config.model}")
            self.engine = self._stack.enter_context(open_engine(config, client, self._live_log))
            self._opened_for = wanted
        return self.engine

    def _copy_log(self, log_path: Path, secrets: Secrets) -> None:
        if not self._live_log.exists():
            return
        with self._live_log.open("rb") as live, log_path.open("a", encoding="utf-8") as copy:
            live.seek(self._copied_bytes)
            copy.writelines(secrets.mask(line.decode(errors="replace")) for line in live)
            self._copied_bytes = live.tell()


@contextmanager
def open_host() -> Iterator[EngineHost]:
    with tempfile.TemporaryDirectory(prefix="llmbench-") as scratch:
        host = EngineHost(Path(scratch))
        try:
            yield host
        finally:
            host.close()
