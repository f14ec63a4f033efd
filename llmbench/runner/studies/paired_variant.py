"""One variant of a paired sweep: it sends blocks, and adds their records to an ordinary run folder."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import takewhile

from msgspec import structs

from llmbench.comparison.blocks import OpenBlock, cut_block, users
from llmbench.comparison.schedule import Round
from llmbench.config.job import Job
from llmbench.core.checks import Check
from llmbench.core.errors import UserError
from llmbench.core.plan import Plan
from llmbench.core.records import Acceptance, Block, Provenance, Record, Sample, WorkerStats
from llmbench.core.redaction import quoted
from llmbench.core.run_folder import RunFolder, append_lines, drop_torn_line
from llmbench.engines.counters import acceptance_between, add_acceptance
from llmbench.engines.engine import Engine
from llmbench.load.worker_count import is_loopback
from llmbench.measure.scoring import load_scorer, scored
from llmbench.runner.bench import Bench
from llmbench.runner.engine_host import EngineHost
from llmbench.runner.freshness import MARK_NOTE, needs_marks
from llmbench.runner.measure import ReadyJob
from llmbench.workloads.scaling import lasting
from llmbench.workloads.variation import on_lap

# Generated arrivals cover this long, so that a few chance gaps don't shape every block.
ARRIVALS_FOR_S = 120.0
DRAIN_WAIT_S = 10.0
LOCAL_LEAD_S, LOCAL_LEAD_PER_USER_S = 0.005, 0.001  # to open a connection on this machine
SHORT_PROMPT_CHARS = 500
# A server is lost once this many requests in a row got no reply, a broken one, or a gateway's word that it is gone.
LOST_REQUESTS = 8
GONE_STATUSES = (None, 200, 502, 503, 504)
NEVER_IDLE = Check(
    "never_idle",
    f"The server still had requests {DRAIN_WAIT_S:g} s after a block ended. Either other clients use it, or it goes "
    "on with cancelled requests. That work shares a batch with the next variant, which can hide a difference.",
)


class StoppedError(Exception):
    """A block could not be finished. The message says why."""


@dataclass(frozen=True)
class _SentBlock:
    round: Round
    block: OpenBlock
    samples: list[Sample]
    workers: list[WorkerStats]
    acceptance: Acceptance | None
    is_varied: bool
    is_new_launch: bool


class PairedVariant:
    def __init__(self, job: Job, folder: RunFolder, bench: Bench) -> None:
        self.job, self.folder, self._bench = job, folder, bench
        self.endpoints = bench.planner.plan(job.config).endpoints
        self.host: EngineHost | None = None
        self.needs_marks = self._shares_server = self._has_answered = self._is_stuck = False
        self._ready: ReadyJob | None = None
        self._warm_engine: Engine | None = None
        self._provenance: Provenance | None = folder.read_provenance() if folder.holds_run() else None
        self._unsaved: list[_SentBlock] = []
        self._unanswered: list[Record] = []

    @property
    def blocks(self) -> list[Block]:
        return self._provenance.blocks if self._provenance else []

    @property
    def load_s(self) -> float:
        return sum(block.load_s for block in self.blocks)

    @property
    def is_finished(self) -> bool:
        return self._provenance is not None and self._provenance.state == "finished"

    @property
    def started_unix_s(self) -> float:
        return self.folder.read_provenance().started_unix_s

    @property
    def plan(self) -> Plan:
        return self._started[1].prepared.plan

    @property
    def shares_prefixes(self) -> bool:
        """Whether a block must warm the cache first. Short texts that merely start alike have little to warm."""
        is_long = len(str(self.plan.conversations[0].turns[0].prompt)) > SHORT_PROMPT_CHARS
        return self._started[0].prefix_sharing and (is_long or bool(self.plan.source.ideal_prefix_reuse))

    @property
    def may_be_lost(self) -> bool:
        """Whether its server has answered before, but not its latest request."""
        return self._has_answered and bool(self._unanswered)

    def update_config(self) -> None:
        """A resumed sweep may have a new margin or budget."""
        if self._provenance is not None:
            self.folder.write_config(self.job.saved_config())

    def start(self, host: EngineHost, started_unix_s: float) -> None:
        """Starts the variant's engine, and runs the preflight."""
        self.host = host
        with self.job.environment(), self._bench.engine_for(self.job, self.folder, host) as engine:
            lasting_config = replace(
                self.job.config, workload=lasting(self.job.config.workload, ARRIVALS_FOR_S)
            )
            # Room is left for marks in any case, since another variant may need them.
            ready = self._bench.ready(replace(self.job, config=lasting_config), engine, marks=True)
            self._ready = ready = replace(ready, job=self.job)
            plan = ready.prepared.plan
            if any(
                each.name == "drafter_memory"
                for each in engine.fresh_cache(plan.endpoints, may_restart=False)
            ):
                raise UserError(
                    "The server's drafter remembers earlier answers, and paired rounds repeat the prompts, so the "
                    "speed-up would be inflated. Compare whole runs instead, with repeat=0,1,2,3,4 as the first key"
                )
            if not self.blocks:
                self.folder.requests_path.unlink(missing_ok=True)
                self.folder.questions_path.unlink(missing_ok=True)
                self._provenance = provenance = ready.begin(self.folder)
                provenance.started_unix_s = started_unix_s
                provenance.planned_requests, provenance.launches = None, 0
            self.needs_marks = self._started[0].is_text_marked or needs_marks(self.job, engine, plan)

    def begin(self, *, marks: bool, shares_server: bool) -> None:
        """Call it once every variant has started."""
        provenance, ready = self._started
        self._ready, self._shares_server = replace(ready, marks=marks), shares_server
        if marks and not provenance.is_text_marked:
            provenance.data["notes"] = [*provenance.data.get("notes", ()), MARK_NOTE]
        provenance.state, provenance.stop_reason, provenance.is_text_marked = "running", None, marks
        drop_torn_line(self.folder.requests_path)
        drop_torn_line(self.folder.samples_path)
        self.folder.summary_path.unlink(missing_ok=True)
        self.folder.write_provenance(provenance)

    def send_block(self, chosen: Round) -> OpenBlock:
        """The block is kept until `save_blocks`."""
        provenance, samples, workers = self._started[0], list[Sample](), list[WorkerStats]()
        started_s = time.monotonic()
        with self.lent() as ready:
            engine, is_new_launch = ready.engine, False
            if engine is not self._warm_engine:
                self._warm_engine, is_new_launch = engine, engine.process is not None or not self.blocks
                ready.warm_up()
            block = cut_block(self.plan, chosen.shape, chosen.number, on_lap)
            fresh = ready.freshen(block.plan, may_restart=False)
            counters_before = engine.read_acceptance()
            if block.plan.conversations:
                result = ready.send(
                    fresh.applied_to(block.plan),
                    lambda _: None,
                    samples.append,
                    block,
                    _lead_s(block, engine),
                ).result
                if reason := result.stop_reason or self._bench.interrupts.reason:
                    is_signal = self._bench.interrupts.received is not None
                    raise StoppedError(
                        reason if is_signal else f"in {self.job.name}, {engine.exit_report() or reason}"
                    )
                workers = result.workers
            self._watch_for_loss(block.records)
            # Only padding is cancelled, so without any, a server of the variant's own has nothing left to do.
            may_be_busy = block.is_padded or self._shares_server
            if may_be_busy and not self._is_stuck:  # a server that others use too is waited for only once
                self._is_stuck = engine.wait_until_drained(DRAIN_WAIT_S) is False
            noted = [*fresh.checks, *[NEVER_IDLE] * (self._is_stuck and self._shares_server)]
            provenance.checks += [each for each in noted if each not in provenance.checks]
            counted = acceptance_between(counters_before, engine.read_acceptance())
        block.pause_s = time.monotonic() - started_s - block.load_s
        provenance.prompt_salt = provenance.prompt_salt or fresh.salt
        is_varied = fresh.salt is not None or fresh.mark is not None
        self._unsaved.append(_SentBlock(chosen, block, samples, workers, counted, is_varied, is_new_launch))
        return block

    def save_blocks(self, budget_s: float | None) -> None:
        """A pilot is not saved, but its load counts against the budget with the next block's."""
        self._started[0].budget_s = budget_s
        waiting: list[_SentBlock] = []
        for sent in self._unsaved:
            waiting.append(sent)
            if not sent.round.is_pilot:
                self._save(
                    sent,
                    sum(each.block.load_s for each in waiting),
                    any(each.is_new_launch for each in waiting),
                )
                waiting = []
        self._unsaved = waiting

    def finish(self, stop_reason: str | None) -> None:
        provenance = self._started[0]
        provenance.state, provenance.stop_reason = "finished", stop_reason
        if stop_reason is not None:
            provenance.state = "killed" if self._bench.interrupts.received else "aborted"
        self.folder.write_provenance(provenance)

    @contextmanager
    def lent(self) -> Iterator[ReadyJob]:
        """The variant with its engine up, which may have to be launched again."""
        with self.job.environment(), self._bench.engine_for(self.job, self.folder, self.host) as engine:
            yield replace(self._started[1], engine=engine)

    @property
    def _started(self) -> tuple[Provenance, ReadyJob]:
        assert self._provenance is not None
        assert self._ready is not None
        return self._provenance, self._ready

    def _watch_for_loss(self, records: list[Record]) -> None:
        def is_unanswered(record: Record) -> bool:
            return record.status in ("error", "timeout") and record.http_status in GONE_STATUSES

        sent = [each for each in records if each.status != "cancelled"]
        latest = list(takewhile(is_unanswered, reversed(sent)))
        self._unanswered = latest + (self._unanswered if len(latest) == len(sent) else [])
        self._has_answered |= bool(self.blocks) or any(each.status == "ok" for each in sent)
        if self._has_answered and len(self._unanswered) >= LOST_REQUESTS:
            raise StoppedError(
                f"the server of {self.job.name} was lost: its last {len(self._unanswered)} requests failed "
                f"({quoted(self._unanswered[0].error)})"
            )

    def _save(self, sent: _SentBlock, load_s: float, is_new_launch: bool) -> None:
        """A variant's blocks lie end to end on its timeline, without the time that the other variants took."""
        provenance, started_s, block = self._started[0], self.load_s, sent.block
        # The server's counters can't tell the padding from the measured requests.
        known = [provenance.counter_acceptance, sent.acceptance] if self.blocks else [sent.acceptance]
        provenance.counter_acceptance = None if block.is_padded else add_acceptance(known)
        provenance.workers = _merged_workers(provenance.workers, sent.workers)
        provenance.launches += is_new_launch
        saved, records = block.placed(sent.round.number, started_s)
        records = list(scored(records, load_scorer(self.job.config.answers)))
        saved.launch, saved.load_s, saved.salted = provenance.launches - 1, load_s, sent.is_varied
        provenance.blocks.append(saved)
        append_lines(self.folder.requests_path, records)
        self.folder.write_provenance(provenance)  # last, since records count only once their block is listed
        append_lines(
            self.folder.samples_path,
            [
                Sample(round(started_s + min(max(each.at_s, 0), block.load_s), 3), each.values)
                for each in sent.samples
            ],
        )


def _lead_s(block: OpenBlock, engine: Engine) -> float:
    """The wait in which a load opens its connections is most of the pause between blocks, so it is kept short."""
    if block.is_padded:
        return 0.0  # its first requests are not measured, and may be late
    is_near = all(each.url.startswith("http:") and is_loopback(each.url) for each in engine.targets)
    return LOCAL_LEAD_S + LOCAL_LEAD_PER_USER_S * users(block.plan) if is_near else math.inf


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
