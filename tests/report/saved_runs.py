"""Run folders with known figures, written as the runner writes them."""

import itertools
from dataclasses import asdict

from llmbench.config.client import ClientConfig
from llmbench.config.engine import EngineConfig
from llmbench.config.run import MlflowConfig
from llmbench.config.sampling import SamplingConfig
from llmbench.config.slo import SloConfig
from llmbench.core.records import Provenance, Record
from llmbench.core.run_folder import RunFolder, line_writer
from llmbench.measure.summary import analyse
from llmbench.report.html import write_html

HOSTILE = "</svg><script>window.hacked=1</script><img src=x onerror=alert(1)>[bold]$\\frac$|\x1b[2J\x9b\u202e"
STARTS_UNIX_S = itertools.count(1_700_000_000, 100)


def record(index, ttft_ms=100.0, tpot_ms=10.0, tokens=11, gap_s=0.5, **fields):
    """The request sent `index` gaps after the origin, one token to a chunk."""
    sent_s, e2el_ms = index * gap_s, ttft_ms + tpot_ms * (tokens - 1)
    values = dict.fromkeys(("scheduled_s", "ready_s", "started_s", "sent_s"), sent_s) | {
        "id": f"{index}/0",
        "conversation": str(index),
        "status": "ok",
        "ended_s": sent_s + e2el_ms / 1000,
        "ttft_ms": ttft_ms,
        "e2el_ms": e2el_ms,
        "prompt_tokens": 20,
        "output_tokens": tokens,
        "token_source": "usage",
        "prompt": f"question {index}",
        "text": f"answer {index}",
        "chunk_ms": [ttft_ms + tpot_ms * token for token in range(tokens)],
    }
    return Record(**values | fields)


def failure(index, error="HTTP 500: out of memory", **fields):
    missing = dict.fromkeys(("ttft_ms", "e2el_ms", "output_tokens", "prompt_tokens", "text"))
    failed = record(index, status="error", error=error, chunk_ms=[], **fields)
    for name, value in missing.items():
        setattr(failed, name, value)
    return failed


def save_run(path, records, settings=None, samples=(), **provenance):
    """`settings` are dotted config keys, which also make the command. Returns the run's analysis."""
    settings, folder = settings or {}, RunFolder(path)
    groups = {"engine": EngineConfig, "sampling": SamplingConfig, "slo": SloConfig, "client": ClientConfig}
    config = {name: asdict(schema()) for name, schema in (groups | {"mlflow": MlflowConfig}).items()}
    config |= {"workload": {"rate": None, "concurrency": 1}, "seed": 0, "repeat": 0, "print_output": False}
    for key, value in settings.items():
        *parents, leaf = key.split(".")
        node = config
        for parent in parents:
            node = node[parent]
        node[leaf] = value
    defaults = {
        "started_unix_s": next(STARTS_UNIX_S),
        "command": [f"{key}={value}" for key, value in settings.items()],
        "versions": {"llmbench": "0.1.0"},
        "hardware": {"cpu": "two cores"},
        "engine": {"name": "embedded", "model": "tiny", "version": "1"},
        "data": {"name": "questions", "format": "spec_bench", "digest": "ab" * 32},
        "plan_hash": "cd" * 32,
        "planned_requests": None,
        "open_loop": False,
        "synthetic": False,
        "state": "finished",
    }
    path.mkdir(parents=True, exist_ok=True)
    folder.write_config(config)
    folder.write_provenance(Provenance(**defaults | provenance))
    for file, rows in ((folder.requests_path, records), (folder.samples_path, samples)):
        with line_writer(file) as write:
            for row in rows:
                write(row)
    analysis = analyse(folder)
    if analysis.provenance.state != "running":
        folder.write_summary(analysis.summary)
    return analysis


def save_sweep(path, jobs):
    """Each job is its settings and how many times slower than the usual it ran."""
    return [
        save_run(path / str(job), at_pace(slowness), settings).folder
        for job, (settings, slowness) in enumerate(jobs)
    ]


def at_pace(slowness, count=4, **fields):
    return [
        record(index, 100 * slowness, 10 * slowness, gap_s=slowness / 5, **fields) for index in range(count)
    ]


def write_report(page, folder):
    write_html(page, folder / "report.html")
    return (folder / "report.html").read_text()
