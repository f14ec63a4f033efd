"""One run against a ready engine: preflight, warm-up and the measured load, saved as it goes."""

import math
import shlex
import time
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import median_low
from typing import Literal, Protocol

from llmbench.config.job import Job
from llmbench.config.sampling import named_in
from llmbench.core.checks import Check
from llmbench.core.errors import UserError
from llmbench.core.plan import Plan
from llmbench.core.records import PreflightFinding, Provenance, Record, Sample
from llmbench.core.redaction import Secrets
from llmbench.core.run_folder import RunFolder, line_writer
from llmbench.engines.counters import acceptance_between
from llmbench.engines.engine import Engine
from llmbench.engines.preflight import preflight_plan, prober_for
from llmbench.engines.preflight.server import upload_bytes_per_s
from llmbench.engines.telemetry import sample_telemetry
from llmbench.load.coordinator import LoadResult, run_load
from llmbench.load.driver import LoadHooks
from llmbench.load.shard import Shard
from llmbench.measure.scoring import score_run
from llmbench.report.progress import show_progress
from llmbench.runner.bodies import RequestBodies
from llmbench.runner.freshness import MARK_NOTE, REPEATS_NOTE, Fresh, Freshness
from llmbench.runner.interrupts import Interrupts
from llmbench.runner.preparation import PreparedPlan
from llmbench.runner.privacy import without_row_secrets
from llmbench.runner.provenance import describe_run
from llmbench.sources.saved import write_trace
from llmbench.workloads.arrivals import repeats_warning
from llmbench.workloads.build import warmup_plan
from llmbench.workloads.variation import repeats_to_fill

EXIT_NOTICE_S = 0.2  # a dying server's connections close a moment before its exit shows
RESERVE_BYTES = 1 << 16
ENDED_BY_WATCH = "it had measured enough"

Ending = Literal["drain", "cancel"]


class Watch(Protocol):
    """Follows a load and may end it early. Both methods are called on the load's event loop: keep them quick."""

    def note(self, record: Record) -> None: ...

    def ending(self, elapsed_s: float) -> Ending | None:
        """`drain` sends nothing more and lets the requests in flight finish. `cancel` stops those too."""


@dataclass(frozen=True)
class SentLoad:
    result: LoadResult
    started_unix_s: float
    was_ended_by_watch: bool


@dataclass(frozen=True)
class ReadyJob:
    """A job with its plan built and its engine up."""

    job: Job
    prepared: PreparedPlan
    engine: Engine
    interrupts: Interrupts
    freshness: Freshness
    marks: bool
    """Whether real text is marked, so that no cache knows it."""
    keeps_positions: bool = False
    """Whether records keep the token probabilities that their requests ask for."""

    def freshen(self, plan: Plan, *, may_restart: bool) -> Fresh:
        """Call it before each load, and send the plan as the result changes it."""
        return self.freshness.for_next_load(
            self.job, self.engine, plan, marks=self.marks, may_restart=may_restart
        )

    def begin(self, folder: RunFolder) -> Provenance:
        """Runs the preflight, and saves the config, the provenance and the plan before any load is sent."""
        plan, (saved_plan, secrets) = self.prepared.plan, self._plan_and_secrets
        provenance = describe_run(self.job, plan, self.engine, self.prepared.sampling.logit_bias)
        provenance.checks = list(self.engine.checks)
        if any(map(repeats_to_fill, plan.lanes)) and not self.freshness.may_cache_repeats(self.engine):
            provenance.data.get("warnings", {}).pop("repeated_prompts", None)
            if not self.engine.has_no_cache:
                provenance.data["notes"] = [*provenance.data.get("notes", ()), REPEATS_NOTE]
        formats = (self.engine.request_format(self.prepared.sampling, each) for each in plan.endpoints)
        provenance.forces_length = (
            any(each.forces_length for each in formats) and not self.prepared.sampling.stop
        )
        self._shard(plan)  # a request that can't be built is refused before anything is saved
        if self.job.config.preflight:
            provenance.preflight = [
                PreflightFinding(each.setting, each.outcome, secrets.mask(each.detail))
                for each in preflight_plan(self.engine, plan, self.prepared.sampling, self.prepared.tenants)
            ]
        folder.write_config(self.job.saved_config())
        folder.write_provenance(provenance)
        write_trace(saved_plan, folder.plan_path)
        _stop_on_failed_preflight(provenance.preflight)
        return provenance

    def warm_up(self) -> None:
        if count := self.job.config.warmup * len(self.engine.targets):
            shard = self._shard(warmup_plan(self.prepared.plan, count), in_this_process=True)
            run_load(
                shard,
                LoadHooks(lambda _: time.monotonic(), lambda _: None, self.engine.exit_report),
            )

    def send(
        self,
        plan: Plan,
        on_record: Callable[[Record], None],
        on_sample: Callable[[Sample], None],
        watch: Watch | None = None,
        max_lead_s: float = math.inf,
    ) -> SentLoad:
        """Sends a plan and samples the server meanwhile. Call it with the interrupts deferred."""
        origin_s: float | None = None
        started_unix_s = time.time()
        endings: set[Ending | None] = set()
        held: list[tuple[float, dict[str, float]]] = []  # the first sample comes before the origin is set

        def note_sample(at_s: float, values: dict[str, float]) -> None:
            held.append((at_s, values))
            while origin_s is not None and held:
                at_s, values = held.pop(0)
                on_sample(Sample(round(at_s - origin_s, 3), values))

        def begin(lead_s: float) -> float:
            nonlocal origin_s, started_unix_s
            telemetry.enter_context(sample_telemetry(self.engine, note_sample))
            started_unix_s, origin_s = time.time() + lead_s, time.monotonic() + lead_s
            return origin_s

        def note_record(record: Record) -> None:
            on_record(record)
            if watch is not None:
                watch.note(record)

        def stop_reason() -> str | None:
            if watch is not None and origin_s is not None:
                endings.add(watch.ending(time.monotonic() - origin_s))
            reason = self.interrupts.reason or self.engine.exit_report()
            return reason or (ENDED_BY_WATCH if "cancel" in endings else None)

        with ExitStack() as telemetry:
            hooks = LoadHooks(begin, note_record, stop_reason, lambda: "drain" in endings, max_lead_s)
            result = run_load(self._shard(plan), hooks)
        if result.stop_reason == ENDED_BY_WATCH:
            result = replace(result, stop_reason=None)
        return SentLoad(result, started_unix_s, bool(endings - {None}))

    def note_end(self, provenance: Provenance, stop_reason: str | None) -> None:
        provenance.stop_reason = stop_reason
        if stop_reason is None:
            provenance.state = "finished"
        elif self.interrupts.received is not None:
            provenance.state = "killed"
        else:
            time.sleep(EXIT_NOTICE_S)
            provenance.state, provenance.stop_reason = "aborted", self.engine.exit_report() or stop_reason

    def note_link(self, provenance: Provenance, request_bytes: Sequence[int]) -> None:
        """Times an upload of the requests' usual size, since a slow link to the server would count as TTFT."""
        if self.job.config.preflight and not self.engine.process and request_bytes:
            prober = prober_for(self.engine, self.prepared.plan.endpoints[0], self.prepared.sampling, None)
            provenance.engine["upload_bytes_per_s"] = upload_bytes_per_s(prober, median_low(request_bytes))

    @cached_property
    def _plan_and_secrets(self) -> tuple[Plan, Secrets]:
        """The plan as it is saved, and every value that must not be."""
        plan, in_rows = without_row_secrets(self.prepared.plan)
        return plan, self.job.secrets(in_rows)

    def _shard(self, plan: Plan, *, in_this_process: bool = False) -> Shard:
        config, engine, prepared = self.job.config, self.engine, self.prepared
        client = replace(config.client, workers=1, ray_address=None) if in_this_process else config.client
        bodies = RequestBodies.of(
            plan, engine, prepared.sampling, prepared.tokenizer, prepared.tenants, named_in(self.job.command)
        )
        bodies = replace(bodies, keeps_positions=self.keeps_positions)
        sticky = config.engine.routing == "sticky"
        return Shard.of(plan, engine.targets, bodies, client, self._plan_and_secrets[1], sticky=sticky)


def measure(ready: ReadyJob, folder: RunFolder, watch: Watch | None = None) -> None:
    """Sends the job's load and saves the run. If `watch` ends the load early, the run still counts as finished."""
    engine, plan = ready.engine, ready.prepared.plan
    fresh = ready.freshen(plan, may_restart=watch is None)  # a probe is too short for a restart
    provenance = ready.begin(folder)
    provenance.checks += fresh.checks
    provenance.prompt_salt, provenance.is_text_marked = fresh.salt, fresh.mark is not None
    if provenance.is_text_marked:
        provenance.data["notes"] = [*provenance.data.get("notes", ()), MARK_NOTE]
    folder.write_provenance(provenance)
    ready.warm_up()
    counters_before, request_bytes = engine.read_acceptance(), array("q")
    begun = Counter[str | None]()
    with ready.interrupts.deferred(), _saved_if_the_disk_fills(folder, provenance):
        with (
            line_writer(folder.requests_path) as write_record,
            line_writer(folder.samples_path) as write_sample,
            show_progress(None if watch else provenance.planned_requests) as progress,
        ):

            def on_record(record: Record) -> None:
                write_record(record)
                progress.count(record)
                begun[record.tenant] += record.turn == 0
                request_bytes.append(record.request_bytes or 0)

            sent = ready.send(fresh.applied_to(plan), on_record, write_sample, watch)
        provenance.started_unix_s, provenance.workers = sent.started_unix_s, sent.result.workers
        ready.note_end(provenance, sent.result.stop_reason)
        if provenance.state == "finished":
            provenance.counter_acceptance = acceptance_between(counters_before, engine.read_acceptance())
            ready.note_link(provenance, request_bytes)
            if sent.was_ended_by_watch:
                provenance.planned_requests = None
            else:
                provenance.checks += _ran_out(plan, provenance)
        if ready.freshness.may_cache_repeats(engine):
            provenance.checks += _came_round(plan, begun)
        folder.write_provenance(provenance)
        if any(turn.reference is not None for turn in plan.turns()):
            score_run(folder, ready.job.config.answers)


@contextmanager
def _saved_if_the_disk_fills(folder: RunFolder, provenance: Provenance) -> Iterator[None]:
    """Keeps some space in reserve, so that the run can still say why it ended."""
    reserve = folder.path / ".reserve"
    reserve.write_bytes(bytes(RESERVE_BYTES))
    try:
        yield
    except OSError as fault:
        if fault.filename is None or Path(fault.filename).parent != folder.path:
            raise
        reserve.unlink()
        cause = f"{fault.filename} could not be written ({fault.strerror})"
        provenance.state, provenance.stop_reason = "aborted", cause
        with suppress(OSError):
            folder.write_provenance(provenance)
        saved = sum(1 for _ in folder.read_records()) if folder.requests_path.is_file() else 0
        raise UserError(
            f"The run stopped because {cause}. The first {saved:,} requests are saved. Once there is space, "
            f"report on them with: llmbench report {shlex.quote(str(folder.path))}"
        ) from None
    finally:
        reserve.unlink(missing_ok=True)


def _stop_on_failed_preflight(findings: list[PreflightFinding]) -> None:
    failed = [each for each in findings if each.outcome in ("rejected", "ignored")]
    if failed:
        lines = [f"preflight: the server {each.outcome} {each.setting}: {each.detail}" for each in failed]
        raise UserError(
            "\n".join([*lines, "Change the setting or the engine, or skip the check with preflight=false"])
        )


def _ran_out(plan: Plan, provenance: Provenance) -> list[Check]:
    lasted_s = max(worker.wall_s for worker in provenance.workers)
    duration_s = None if plan.mix else plan.lanes[0].duration_s
    if provenance.open_loop or duration_s is None or lasted_s >= duration_s:
        return []
    message = (
        f"The prompts ran out after {lasted_s:.1f} s of workload.duration_s={duration_s:g}. "
        "Raise workload.num_prompts."
    )
    return [Check("plan_ran_out", message)]


def _came_round(plan: Plan, begun: Counter[str | None]) -> list[Check]:
    """Only a run shows whether a closed loop gets as far as its repeats. `begun` counts each lane's conversations."""
    return [
        Check("repeated_prompts", repeats_warning(available))
        for lane in plan.lanes
        if not lane.is_open_loop
        and (available := lane.source.repeats_after)
        and begun[lane.tenant] > available
    ][:1]
