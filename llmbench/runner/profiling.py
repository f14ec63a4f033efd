"""`llmbench profile`: sends a profiler's probes as any other load is sent, or reads the loads from saved data."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import numpy as np
from msgspec import structs

from llmbench.config.job import Job
from llmbench.core.errors import UserError
from llmbench.core.plan import Conversation, Lane, Plan, Source, Synthetic, Turn
from llmbench.core.records import Record
from llmbench.core.run_folder import RunFolder
from llmbench.engines.dialects.base import flag_value
from llmbench.engines.engine import Engine
from llmbench.measure.measurement import measure_records
from llmbench.predict.asks import asks_of, require_text_generation
from llmbench.predict.commands import server_arguments
from llmbench.predict.probes import Probe, Profiler
from llmbench.predict.profile import Profile, Profiled
from llmbench.report.progress import say
from llmbench.runner.bench import Bench
from llmbench.runner.engine_host import open_host
from llmbench.runner.freshness import Freshness
from llmbench.runner.interrupts import Interrupts
from llmbench.runner.measure import ReadyJob

LIMIT_SETTINGS = {"requests": "max_batch", "budget": "prefill_chunk_tokens", "kv": "kv_cache_tokens"}
BUDGET_FLAGS = ("--max-num-batched-tokens", "--batch-size", "-b")
IDLE_TIMEOUT_S = 10.0


def profile_server(
    job: Job,
    limits: Mapping[str, int],
    budget_s: float,
    after_probe: Callable[[Profiler], None] | None = None,
) -> Profile:
    """`limits` are the user's, and override those that the server tells."""
    with _ready(job) as ready:
        engine, plan = ready.engine, ready.prepared.plan
        rows = asks_of(plan, ready.prepared.tokenizer)
        # Acceptance depends on the text, so a server that speculates is tested on the workload's own.
        openings = zip((each.turns[0] for each in plan.conversations), rows, strict=True)
        own = [
            (turn, row[0])
            for turn, row in openings
            if engine.speculates and not isinstance(turn.prompt, Synthetic)
        ]
        texts, asks = (
            [turn for turn, _ in own],
            [ask for _, ask in own] or [ask for row in rows for ask in row],
        )
        prompts, outputs = np.array([ask[:2] for ask in asks]).T
        given = told_limits(engine.describe()["settings"], engine.config.args) | dict(limits)
        profiler = Profiler(
            prompts, outputs, given, engine.max_request_tokens, budget_s, engine.speculates, job.config.seed
        )
        streams = count()
        while probe := profiler.choose():
            say(f"[{profiler.spent_s:3.0f} of {budget_s:g} s] {probe.name}: {len(probe.prompts):,} requests")
            profiler.learn(probe, _send(ready, _plan_of(probe, plan, texts, streams)))
            if after_probe:
                after_probe(profiler)
        server = profiled_server(engine.describe(), job.command, job.config.sampling.in_use())
        tokenizer = engine.tokenizer if ready.prepared.tokenizer else None
        server = structs.replace(server, tokenizer=tokenizer, max_request_tokens=engine.max_request_tokens)
        on_synthetic = engine.speculates and not texts and plan.lanes[0].corpus is None
    say("Fitting the model, and testing it")
    return structs.replace(profiler.profile(), server=server, speculated_on_synthetic=on_synthetic)


def told_limits(settings: Mapping[str, object], launch_flags: Sequence[str]) -> dict[str, int]:
    told = {name: settings.get(key) for name, key in LIMIT_SETTINGS.items()}
    if (budget := flag_value(list(launch_flags), *BUDGET_FLAGS) or "").isdecimal():
        told["budget"] = told["budget"] or int(budget)
    return {name: value for name, value in told.items() if isinstance(value, int) and value > 0}


def profiled_server(described: Mapping[str, object], command: Sequence[str], sampling: list[str]) -> Profiled:
    name, model, version = (
        str(each) if (each := described.get(key)) else None for key in ("name", "model", "version")
    )
    gpus = described.get("gpus")
    return Profiled(
        name,
        model,
        version,
        gpus=gpus if isinstance(gpus, list) else [],
        sampling=sampling,
        arguments=[
            f"engine={name}",
            *(each for each in server_arguments(command) if not each.startswith("engine=")),
        ],
    )


@contextmanager
def _ready(job: Job) -> Iterator[ReadyJob]:
    config, interrupts = job.config, Interrupts()
    if config.engine.is_predicted or len(config.engine.urls) > 1:
        raise UserError(
            "A profile describes one real replica: launch an engine, or give engine.url one address"
        )
    if config.search.name != "none":
        raise UserError("A profile chooses its own loads, so leave search out")
    with (
        job.environment(),
        interrupts.caught(),
        open_host() as host,
        tempfile.TemporaryDirectory() as scratch,
    ):
        bench, folder = Bench(host, interrupts, Freshness(is_study=True)), RunFolder(Path(scratch))
        bench.planner.validate(config)
        require_text_generation(bench.planner.plan(config))
        with bench.engine_for(job, folder) as engine:
            ready = bench.ready(job, engine, marks=engine.speculates)
            require_text_generation(ready.prepared.plan)  # now with its adapters
            ready.begin(folder)
            ready.warm_up()
            yield ready


def _plan_of(probe: Probe, workload: Plan, texts: Sequence[Turn], streams: Iterator[int]) -> Plan:
    """The requests go to the workload's own API, and are streamed whether or not its own are."""
    lane, endpoint, first_stream = workload.lanes[0], workload.endpoints[0], next(streams)
    conversations = []
    for place, (prompt, output) in enumerate(
        zip(probe.prompts.tolist(), probe.outputs.tolist(), strict=True)
    ):
        at_s = None if probe.at_s is None else float(probe.at_s[place])
        recipe = Synthetic(prompt, first_stream if probe.role == "cache" else next(streams))
        turn = Turn(recipe, output, exact_output=True, at_s=at_s, endpoint=endpoint, stream=True)
        if texts and probe.rows is not None:
            text = texts[probe.rows[place]]
            turn = structs.replace(
                turn, prompt=text.prompt, exact_output=text.exact_output, endpoint=text.endpoint
            )
        conversations.append(Conversation(str(place), (turn,)))
    source = Source(probe.name, "synthetic")
    return Plan.of(Lane(tuple(conversations), source, lane.seed, probe.users, corpus=lane.corpus))


def _send(ready: ReadyJob, plan: Plan) -> list[Record]:
    records: list[Record] = []
    _wait_for_idle(ready.engine)
    fresh = ready.freshen(plan, may_restart=False)
    with ready.interrupts.deferred():
        sent = ready.send(fresh.applied_to(plan), records.append, lambda _: None)
    ready.interrupts.raise_if_received()
    if reason := sent.result.stop_reason:
        raise UserError(
            f"The probe `{plan.source.name}` ended early, because {ready.engine.exit_report() or reason}"
        )
    if len({each.replica for each in records} - {None}) > 1:
        raise UserError(
            "A router spread the probes over several replicas. Give engine.url the address of one"
        )
    if measure_records(records, {}).is_buffered:
        raise UserError(
            "The replies arrived in bursts, so their times are not the server's. Profile it without the proxy that "
            "buffers them"
        )
    return records


def _wait_for_idle(engine: Engine) -> None:
    if engine.wait_until_drained(IDLE_TIMEOUT_S) is False:
        raise UserError(
            "The server is busy with other requests, which a profile would take for slowness. Profile an idle "
            "replica, or record its traffic and use llmbench profile --from"
        )
