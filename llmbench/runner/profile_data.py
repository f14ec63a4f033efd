"""`llmbench profile --from`: the loads in saved runs, recordings, gateway logs and tables."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from msgspec import structs

from llmbench.config.job import Job
from llmbench.config.sampling import SamplingConfig
from llmbench.config.workload import TraceConfig
from llmbench.core.errors import UserError
from llmbench.core.plan import Plan, Recorded, Synthetic, Turn
from llmbench.core.records import Record
from llmbench.measure.result import RunResult
from llmbench.predict.loads import Load, excerpts, load_of
from llmbench.predict.profile import Profile, Profiled
from llmbench.predict.selftest import profile_of_recordings
from llmbench.report.progress import say
from llmbench.results import open_result, runs_in
from llmbench.runner.profiling import profiled_server, told_limits
from llmbench.sources.pipeline import read_file
from llmbench.sources.requests import FileRequests

SERVER_FACTS = ("name", "model", "version")
# After any of these checks, a run's times or counts are not those of the server's steps.
SPOILING_CHECKS = ("buffering", "early_first_chunk", "prompt_truncated", "implausible_usage", "client_bound")


def profile_saved(
    paths: Sequence[Path], job: Job, replicas: int | None, limits: Mapping[str, int]
) -> Profile:
    """`job` holds the keys that say how to read a file, and may name the server for the commands that confirm."""
    runs = [run for path in paths if path.is_dir() for run in runs_in(open_result(path))]
    loads = [_load_of_run(run, replicas or 1) for run in runs]
    loads += [_load_of_file(path, job, replicas or 1) for path in paths if not path.is_dir()]
    server, told = _server_of(runs) if runs else (Profiled(), {})
    if any(word.startswith("engine=") for word in job.command):
        named = profiled_server({"name": job.config.engine.name}, job.command, job.config.sampling.in_use())
        server = structs.replace(server, engine=named.engine, arguments=named.arguments)
    say("Fitting the model, and testing it")
    profile = profile_of_recordings([part for load in loads for part in excerpts(load)], told | dict(limits))
    on_synthetic = any(each.name == "speculation_on_synthetic" for run in runs for each in run.checks)
    return structs.replace(profile, server=server, speculated_on_synthetic=on_synthetic)


def _server_of(runs: Sequence[RunResult]) -> tuple[Profiled, dict[str, int]]:
    def facts(run: RunResult) -> dict[str, object]:
        engine = run.provenance.engine
        settings = {key: each for key, each in engine.get("settings", {}).items() if key != "kv_cache_tokens"}
        sampling = {"sampling": run.config["sampling"], "speculative": run.config["engine"]["speculative"]}
        return {key: engine.get(key) for key in SERVER_FACTS} | settings | sampling

    first, engine = runs[0], runs[0].provenance.engine
    for run in runs:
        if differing := [key for key, value in facts(run).items() if value != facts(first).get(key)]:
            raise UserError(
                f"A profile describes one server, and {first.path} and {run.path} differ in {differing[0]}"
            )
    sampling = [
        key for key, value in vars(SamplingConfig()).items() if first.config["sampling"].get(key) != value
    ]
    server = profiled_server(engine, first.provenance.command, sampling)
    server = structs.replace(server, max_request_tokens=engine.get("max_model_len"))
    return server, told_limits(engine.get("settings", {}), first.config["engine"]["args"])


def _load_of_run(run: RunResult, replicas: int) -> Load:
    if run.provenance.prediction:
        raise UserError(f"{run.path} is a prediction, and a profile is made from measurements")
    if run.provenance.blocks:
        raise UserError(f"{run.path} is a variant of a paired sweep, which does not save all of its load")
    for check in (each for each in run.checks if each.name in SPOILING_CHECKS):
        raise UserError(f"{run.path} cannot give a profile. {check.message}")
    speculates = bool(run.provenance.engine.get("speculates"))
    records = list(run.folder.read_records())
    if any(each.inputs or each.images or each.adapter for each in records):
        raise UserError(
            f"A profile models text generation alone, and {run.path} has images, adapters or batches"
        )
    return load_of(run.path.name, records, replicas, speculates=speculates)


def _load_of_file(path: Path, job: Job, replicas: int) -> Load:
    if not isinstance(workload := job.config.workload, TraceConfig):
        raise UserError("--from reads its files as workload=trace does, so choose no other workload")
    turns = (each for each in _logged_turns(path, workload) if each.max_tokens)  # embeddings have no answer
    return load_of(path.name, map(_record_of, turns), replicas)


def _logged_turns(path: Path, workload: TraceConfig) -> Iterator[Turn]:
    """Each request at the time when it was sent. A replay would join them into conversations, and lose that."""
    held = read_file(path, workload)
    if isinstance(held, Plan):
        yield from held.turns()
    elif isinstance(held, FileRequests):
        yield from (turn for request in held.requests for turn in request.turns)
    elif "e2el_ms" not in held.latencies_ms:
        raise UserError(
            f"{path} has no column e2el_ms. Name one with +workload.columns.e2el_ms=NAME, and the TTFT's with "
            "+workload.columns.ttft_ms=NAME"
        )
    else:
        columns = [held.latencies_ms.get(role) for role in ("ttft_ms", "e2el_ms")]
        for row in held.usable.nonzero()[0].tolist():
            ttft_ms, e2el_ms = (
                None if each is None or math.isnan(each[row]) else each[row] for each in columns
            )
            prompt, at_s = (
                Synthetic(int(held.inputs[row]), row),
                None if held.times_s is None else held.times_s[row],
            )
            yield Turn(prompt, int(held.outputs[row]), True, at_s, recorded=Recorded(None, ttft_ms, e2el_ms))


def _record_of(turn: Turn) -> Record:
    if turn.at_s is None:
        raise UserError("A profile needs the time at which each request was sent, and this file lacks some")
    seen = turn.recorded or Recorded()
    planned = turn.prompt.length if isinstance(turn.prompt, Synthetic) and not turn.prompt.follows else None
    if seen.ttft_ms and seen.e2el_ms and seen.ttft_ms > seen.e2el_ms:
        raise UserError(
            f"The request at {turn.at_s:,.1f} s has a TTFT above its end-to-end time. Both must be in ms"
        )
    return Record(
        "",
        "ok" if seen.status in ("ok", None) else "error",
        timed=True,
        sent_s=turn.at_s,
        ttft_ms=seen.ttft_ms if turn.stream is not False else None,
        e2el_ms=seen.e2el_ms,
        prompt_tokens=seen.prompt_tokens or planned,
        output_tokens=seen.output_tokens or (turn.cancel_after_tokens or turn.max_tokens) * turn.exact_output,
        cached_tokens=seen.cached_tokens,
    )
