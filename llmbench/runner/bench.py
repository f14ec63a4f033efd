"""What the jobs of one command share: an engine, the plans and tokenizers, and the signal handlers."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from llmbench.config.job import Job
from llmbench.core.errors import UserError
from llmbench.core.run_folder import RunFolder
from llmbench.engines.engine import Engine
from llmbench.measure.result import RunResult
from llmbench.runner.engine_host import EngineHost
from llmbench.runner.freshness import Freshness
from llmbench.runner.interrupts import Interrupts
from llmbench.runner.measure import ReadyJob, Watch, measure
from llmbench.runner.preparation import JobPlanner
from llmbench.runner.resuming import KnownServers


@dataclass(frozen=True)
class Bench:
    host: EngineHost
    interrupts: Interrupts
    freshness: Freshness
    planner: JobPlanner = field(default_factory=JobPlanner)
    known_servers: KnownServers = field(default_factory=KnownServers)
    _known_endpoints: dict[str, list[str]] = field(default_factory=dict)

    @contextmanager
    def engine_for(self, job: Job, folder: RunFolder, host: EngineHost | None = None) -> Iterator[Engine]:
        """Starts or attaches the job's engine, unless it is up already. Its log goes to `folder`."""
        folder.path.mkdir(parents=True, exist_ok=True)
        if job.config.engine.is_predicted:
            from llmbench.runner.predicted import PredictedEngine

            self.known_servers.refuse_changed(
                job, simulated := PredictedEngine(job.config, self.planner.plan(job.config))
            )
            yield simulated
            return
        try:
            with (host or self.host).lend(job, folder.engine_log_path, self._endpoints(job)) as engine:
                self.known_servers.refuse_changed(job, engine)
                yield engine
        except UserError as fault:  # it may quote a server's reply, which may repeat an API key
            raise type(fault)(job.secrets().mask(str(fault))) from None

    def ready(self, job: Job, engine: Engine, *, marks: bool) -> ReadyJob:
        """Everything that a study sends goes through the object that this returns."""
        prepared = self.planner.prepare(job.config, engine, marks=marks)
        return ReadyJob(job, prepared, engine, self.interrupts, self.freshness, marks)

    def run(
        self, job: Job, folder: RunFolder, watch: Watch | None = None, *, marks: bool = False
    ) -> RunResult:
        """Measures one whole run, and saves its records. With `marks`, real text is marked against caches."""
        with self.engine_for(job, folder) as engine:
            if job.config.engine.is_predicted:
                from llmbench.runner.predicted import predict

                predict(job, self.planner, folder)
            else:
                measure(self.ready(job, engine, marks=marks), folder, watch)
        if folder.read_provenance().state == "aborted":
            self.host.close()  # the engine may hang, or still hold the requests
        return RunResult(folder)

    def _endpoints(self, job: Job) -> list[str]:
        """They are kept, since the variants of a paired sweep take turns and the planner keeps only one plan."""
        key = repr(job.config.workload)
        if key not in self._known_endpoints:
            self._known_endpoints[key] = self.planner.plan(job.config).endpoints
        return self._known_endpoints[key]
