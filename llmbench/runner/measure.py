"""One run against a ready engine: preflight, warm-up and the measured load, saved as it goes."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from llmbench.config.job import Job
from llmbench.engines.counters import acceptance_between
from llmbench.engines.engine import Engine
from llmbench.engines.preflight import run_preflight
from llmbench.engines.telemetry import sample_telemetry
from llmbench.errors import UserError
from llmbench.load.driver import Hooks
from llmbench.load.pool import Outcome, run_load
from llmbench.load.shard import Shard
from llmbench.records import Check, Provenance, Record, Sample, Verdict
from llmbench.report.progress import say, show_progress
from llmbench.run_folder import RunFolder, line_writer
from llmbench.runner.bodies import RequestBodies
from llmbench.runner.interrupts import Interrupts
from llmbench.runner.preparation import Prepared
from llmbench.runner.provenance import describe_run
from llmbench.workloads.build import warmup_plan
from llmbench.workloads.native import write_trace

EXIT_NOTICE_S = 0.2  # a dying server's connections close a moment before its exit shows


def measure(job: Job, prepared: Prepared, engine: Engine, folder: RunFolder, interrupts: Interrupts) -> None:
    config, plan, secrets = job.config, prepared.plan, job.secrets()
    provenance = describe_run(job, plan, engine, prepared.sampling.logit_bias)
    provenance.checks = [*engine.checks, *engine.fresh_cache()]
    for message in plan.source.warnings.values():
        say(message, is_warning=True)
    bodies = RequestBodies.of(plan, engine, prepared.sampling, prepared.tokenizer)
    shard = Shard(
        plan.conversations, plan.concurrency, plan.duration_s, engine.target, bodies, config.client, secrets
    )
    if config.preflight:
        adapters = sorted({each.adapter for each in plan.conversations if each.adapter})
        verdicts = run_preflight(engine, prepared.sampling, plan.endpoint, adapters)
        provenance.preflight = [
            Verdict(each.setting, each.outcome, secrets.mask(each.detail)) for each in verdicts
        ]
    folder.write_config(job.saved_config())
    folder.write_provenance(provenance)
    write_trace(plan, folder.plan_path)
    _stop_on_failed_preflight(provenance.preflight)
    if config.warmup:
        warmup = warmup_plan(plan, config.warmup)
        client = replace(config.client, workers=1, ray_address=None)
        run_load(
            replace(
                shard,
                conversations=warmup.conversations,
                concurrency=warmup.concurrency,
                duration_s=None,
                client=client,
            ),
            Hooks(lambda _: time.monotonic(), lambda _: None, engine.exit_report),
        )
    counters_before = engine.read_acceptance()
    with interrupts.deferred():
        outcome = _send(shard, provenance, engine, folder, lambda: interrupts.reason or engine.exit_report())
        _note_outcome(provenance, outcome, engine, interrupts)
        if provenance.state == "finished":
            provenance.counter_acceptance = acceptance_between(counters_before, engine.read_acceptance())
            provenance.checks += _ran_out(shard, provenance)
        folder.write_provenance(provenance)


def _stop_on_failed_preflight(verdicts: list[Verdict]) -> None:
    failed = [each for each in verdicts if each.outcome in ("rejected", "ignored")]
    if failed:
        lines = [f"preflight: the server {each.outcome} {each.setting}: {each.detail}" for each in failed]
        raise UserError(
            "\n".join([*lines, "Change the setting or the engine, or skip the check with preflight=false"])
        )


def _send(
    shard: Shard,
    provenance: Provenance,
    engine: Engine,
    folder: RunFolder,
    stop_reason: Callable[[], str | None],
) -> Outcome:
    with ExitStack() as stack:
        write_record = stack.enter_context(line_writer(folder.requests_path))
        write_sample = stack.enter_context(line_writer(folder.samples_path))
        progress = stack.enter_context(show_progress(provenance.planned_requests))
        origin_s: float | None = None
        held: list[tuple[float, dict[str, float]]] = []  # the first sample comes before the origin is set

        def on_sample(at_s: float, values: dict[str, float]) -> None:
            held.append((at_s, values))
            while origin_s is not None and held:
                at_s, values = held.pop(0)
                write_sample(Sample(round(at_s - origin_s, 3), values))

        def begin(lead_s: float) -> float:
            nonlocal origin_s
            stack.enter_context(sample_telemetry(engine, on_sample))
            provenance.started_unix_s = time.time() + lead_s
            origin_s = progress.origin_s = time.monotonic() + lead_s
            return origin_s

        def on_record(record: Record) -> None:
            write_record(record)
            progress.count(record)

        return run_load(shard, Hooks(begin, on_record, stop_reason))


def _note_outcome(provenance: Provenance, outcome: Outcome, engine: Engine, interrupts: Interrupts) -> None:
    provenance.workers, provenance.stop_reason = outcome.workers, outcome.stop_reason
    if outcome.stop_reason is None:
        provenance.state = "finished"
    elif interrupts.received is not None:
        provenance.state = "killed"
    else:
        time.sleep(EXIT_NOTICE_S)
        provenance.state, provenance.stop_reason = "aborted", engine.exit_report() or outcome.stop_reason


def _ran_out(shard: Shard, provenance: Provenance) -> list[Check]:
    lasted_s = min(worker.wall_s for worker in provenance.workers)
    if provenance.open_loop or shard.duration_s is None or lasted_s >= shard.duration_s:
        return []
    message = (
        f"The prompts ran out after {lasted_s:.1f} s of workload.duration_s={shard.duration_s:g}. "
        "Raise workload.num_prompts."
    )
    return [Check("plan_ran_out", message)]
