"""One variant of a paired sweep: it sends blocks, and adds their records to an ordinary run folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from msgspec import structs

from llmbench.comparison.blocks import OpenBlock, cut_block
from llmbench.comparison.schedule import Round
from llmbench.config.job import Job
from llmbench.core.checks import Check
from llmbench.core.errors import UserError
from llmbench.core.plan import Plan
from llmbench.core.records import Block, Provenance, Sample, WorkerStats
from llmbench.core.run_folder import RunFolder, append_lines, drop_torn_line
from llmbench.engines.counters import acceptance_between, add_acceptance
from llmbench.engines.engine import Engine
from llmbench.runner.engine_host import EngineHost
from llmbench.runner.interrupts import Interrupts
from llmbench.runner.jobs import secrets_masked
from llmbench.runner.measure import ReadyJob
from llmbench.runner.preparation import JobPlanner, PreparedPlan
from llmbench.workloads.blocks import block_variation
from llmbench.workloads.scaling import lasting

# Generated arrivals cover this long, so that a few chance gaps don't shape every block.
ARRIVALS_FOR_S = 120.0
DRAIN_WAIT_S = 10.0
SHORT_PROMPT_CHARS = 500
NEVER_IDLE = Check(
    "never_idle",
    f"The server still had requests {DRAIN_WAIT_S:g} s after a block ended. Either other clients use it, or it goes "
    "on with cancelled requests. That work shares a batch with the next variant, which can hide a difference.",
)


class StoppedError(Exception):
    """A block could not be finished. The message says why."""


class PairedVariant:
    def __init__(self, job: Job, folder: RunFolder, planner: JobPlanner, interrupts: Interrupts) -> None:
        self.job, self.folder, self._planner, self._interrupts = job, folder, planner, interrupts
        self.endpoints = planner.plan(job.config).endpoints
        self.host: EngineHost | None = None
        self._prepared: PreparedPlan | None = None
        self._engine: Engine | None = None
        self._provenance: Provenance | None = folder.read_provenance() if folder.holds_run() else None
        self._unsaved_load_s, self._is_new_launch = 0.0, False
        if self._provenance is not None:
            folder.write_config(job.saved_config())  # the margin or the budget may be new
            drop_torn_line(folder.requests_path)
            drop_torn_line(folder.samples_path)
            folder.summary_path.unlink(missing_ok=True)

    @property
    def blocks(self) -> list[Block]:
        return self._provenance.blocks if self._provenance else []

    @property
    def load_s(self) -> float:
        return sum(block.load_s for block in self.blocks)

    @property
    def started_unix_s(self) -> float:
        return self.folder.read_provenance().started_unix_s

    @property
    def plan(self) -> Plan:
        return self._started[1].plan

    @property
    def shares_prefixes(self) -> bool:
        """Whether a block must warm the cache first. Short texts that merely start alike have little to warm."""
        is_long = len(str(self.plan.conversations[0].turns[0].prompt)) > SHORT_PROMPT_CHARS
        return self._started[0].prefix_sharing and (is_long or bool(self.plan.source.ideal_prefix_reuse))

    def start(self, host: EngineHost, started_unix_s: float) -> None:
        """Starts the variant's engine, runs the preflight and warms up."""
        self.host, saved = host, self._provenance if self.blocks else None
        self.folder.path.mkdir(parents=True, exist_ok=True)
        with self._ready() as ready:
            checks = ready.engine.fresh_cache(ready.prepared.plan.endpoints, may_restart=False)
            if any(check.name == "drafter_memory" for check in checks):
                raise UserError(
                    "The server's drafter remembers earlier answers, and paired rounds repeat the prompts, so the "
                    "speed-up would be inflated. Compare whole runs instead, with repeat=0,1,2,3,4 as the first key"
                )
            if saved is None:
                self.folder.requests_path.unlink(missing_ok=True)
                provenance = ready.begin(
                    self.folder, [each for each in checks if each.name != "prefix_cache"]
                )
                provenance.started_unix_s = started_unix_s
                provenance.planned_requests, provenance.launches = None, 0
                self._provenance = provenance
            else:
                self._refuse_other_server(saved, ready.engine)
            self._started[0].state = "running"

    def send_block(self, chosen: Round) -> OpenBlock:
        provenance, samples = self._started[0], list[Sample]()
        with self._ready() as ready:
            engine, plan = ready.engine, ready.prepared.plan
            if engine is not self._engine:
                self._engine, self._is_new_launch = engine, engine.process is not None or not self.blocks
                ready.warm_up()
            uncleared = {check.name for check in engine.fresh_cache(plan.endpoints, may_restart=False)}
            needs_salt = "prefix_cache" in uncleared or any(
                turn.images for turn in plan.conversations[0].turns
            )
            block = cut_block(plan, chosen.shape, chosen.number, block_variation(is_salted=needs_salt))
            counters_before, workers = engine.read_acceptance(), list[WorkerStats]()
            if block.plan.conversations:
                result = ready.send(block.plan, lambda _: None, samples.append, block).result
                if reason := result.stop_reason or self._interrupts.reason:
                    raise StoppedError(engine.exit_report() or reason)
                workers = result.workers
            if NEVER_IDLE not in provenance.checks and engine.wait_until_drained(DRAIN_WAIT_S) is False:
                provenance.checks.append(NEVER_IDLE)
            counted = acceptance_between(counters_before, engine.read_acceptance())
        self._unsaved_load_s += block.load_s  # a pilot's load counts against the budget with the next block's
        if not chosen.is_pilot:
            # The server's counters can't tell the padding from the measured requests.
            known = [provenance.counter_acceptance, counted] if self.blocks else [counted]
            provenance.counter_acceptance = None if block.is_padded else add_acceptance(known)
            provenance.workers = _merged_workers(provenance.workers, workers)
            self._save(chosen, block, samples, needs_salt)
        return block

    def finish(self, stop_reason: str | None) -> None:
        provenance = self._started[0]
        provenance.state, provenance.stop_reason = "finished", stop_reason
        if stop_reason is not None:
            provenance.state = "killed" if self._interrupts.received else "aborted"
        self.folder.write_provenance(provenance)

    @property
    def _started(self) -> tuple[Provenance, PreparedPlan]:
        assert self._provenance is not None
        assert self._prepared is not None
        return self._provenance, self._prepared

    @contextmanager
    def _ready(self) -> Iterator[ReadyJob]:
        assert self.host is not None
        job = self.job
        with (
            secrets_masked(job),
            job.environment(),
            self.host.lend(job, self.folder.engine_log_path, self.endpoints) as engine,
        ):
            if self._prepared is None:
                config = replace(job.config, workload=lasting(job.config.workload, ARRIVALS_FOR_S))
                self._prepared = self._planner.prepare(config, engine)
            yield ReadyJob(job, self._prepared, engine, self._interrupts)

    def _refuse_other_server(self, saved: Provenance, engine: Engine) -> None:
        for key in ("model", "version"):
            if (before := saved.engine.get(key)) != (now := engine.describe().get(key)):
                raise UserError(
                    f"The server's {key} was {before} when {self.folder.path} was measured, and is now {now}. "
                    "Choose a new folder"
                )

    def _save(self, chosen: Round, block: OpenBlock, samples: list[Sample], is_salted: bool) -> None:
        """A variant's blocks lie end to end on its timeline, without the time that the other variants took."""
        provenance, started_s = self._started[0], self.load_s
        provenance.launches, self._is_new_launch = provenance.launches + self._is_new_launch, False
        saved, records = block.placed(chosen.number, started_s)
        saved.launch, saved.load_s, self._unsaved_load_s = provenance.launches - 1, self._unsaved_load_s, 0.0
        saved.salted = is_salted
        provenance.blocks.append(saved)
        append_lines(self.folder.requests_path, records)
        self.folder.write_provenance(provenance)  # last, since records count only once their block is listed
        append_lines(
            self.folder.samples_path,
            [
                Sample(round(started_s + min(max(each.at_s, 0), block.load_s), 3), each.values)
                for each in samples
            ],
        )


def _merged_workers(earlier: list[WorkerStats], latest: list[WorkerStats]) -> list[WorkerStats]:
    """Times add up, and shares and percentiles are averaged by time."""
    merged = []
    for one, other in zip(earlier, latest, strict=False):
        weight = other.wall_s / (one.wall_s + other.wall_s)
        values = {"max_loop_delay_ms": max(one.max_loop_delay_ms, other.max_loop_delay_ms)}
        for name in ("cpu_s", "wall_s", "cpu_wait_s", "p99_loop_delay_ms", "host_cpu_share"):
            before, after = getattr(one, name), getattr(other, name)
            if before is not None and after is not None:
                values[name] = before + after if name.endswith("_s") else before + weight * (after - before)
        merged.append(structs.replace(other, **values))
    return [*merged, *earlier[len(merged) :], *latest[len(merged) :]]
