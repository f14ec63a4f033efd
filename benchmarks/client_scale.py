"""The client at its extremes: many open streams, a huge trace, a million records, and its start-up.

    python benchmarks/client_scale.py [streams] [start] [mooncake] [analysis]

`mooncake` replays the conversation trace from LLMBENCH_DATA_DIR, or downloads it.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from metronome import TOKENIZER, metronome, observe

from llmbench.records import Record
from llmbench.run_folder import RunFolder, line_writer

LLMBENCH = [sys.executable, "-m", "llmbench"]
SAVED_RUN = Path(__file__).parents[1] / "tests/saved/format-1/0"
STREAMS = 10_000
CHUNKS = 128


def attached(url: str, *overrides: str) -> list[str]:
    return [
        *LLMBENCH,
        "engine=vllm",
        f"engine.url={url}",
        f"engine.tokenizer={TOKENIZER}",
        "hydra.run.dir=run",
        "mlflow.tracking_uri=sqlite:///mlflow.db",
        *overrides,
    ]


def judge(target: str, figure: float, met: bool) -> None:
    print(f"{'met   ' if met else 'MISSED'} {target}: {figure:,.6g}", flush=True)


def streams(folder: Path) -> None:
    load = [
        "workload=poisson",
        "workload.rate=1000",
        f"workload.num_prompts={STREAMS}",
        "workload.output_len=64",
    ]
    with metronome(ttft_ms=50, itl_ms=250) as server:
        seen = observe(attached(server.url, *load, "warmup=0"), server, folder)
    summary = json.loads((folder / "run/summary.json").read_text())
    at_once = int((seen.last_s > seen.arrived_s[-1]).sum())
    judge(f"streams open at once at the server, {STREAMS:,}", at_once, at_once == STREAMS)
    judge("failures, none", summary["failed"], summary["failed"] == 0)
    judge("peak memory in MB, under 1,000", seen.peak_bytes / 1e6, seen.peak_bytes < 1e9)


def start(folder: Path) -> None:
    waits_s = []
    with metronome(ttft_ms=50, itl_ms=10) as server:
        for _ in range(3):
            seen = observe(
                attached(server.url, "workload=poisson", "workload.rate=100", "warmup=0"), server, folder
            )
            waits_s.append(seen.arrived_s[0] - seen.launched_s)
            shutil.rmtree(folder / "run")
    judge("seconds to the first measured request, at most 3", np.median(waits_s), np.median(waits_s) <= 3)


def mooncake(folder: Path) -> None:
    """All 145 million prompt tokens, at 30 times the recorded pace."""
    trace = ["workload=trace", "workload.source=mooncake_conversation", "workload.speedup=30", "warmup=0"]
    with metronome(ttft_ms=50, itl_ms=10) as server:
        seen = observe(attached(server.url, *trace), server, folder)
    summary, wait_s = (
        json.loads((folder / "run/summary.json").read_text()),
        seen.arrived_s[0] - seen.launched_s,
    )
    judge("requests completed, 12,031", summary["completed"], summary["completed"] == 12_031)
    judge("seconds to the first request, at most 10", wait_s, wait_s <= 10)
    judge("peak memory in MB, under 1,000", seen.peak_bytes / 1e6, seen.peak_bytes < 1e9)
    median, p99 = summary["median_send_lag_ms"], summary["p99_send_lag_ms"]
    judge(f"median send lag in ms, in bursts of up to 28, at most 0.5 (p99 {p99:.1f})", median, median <= 0.5)


def analysis(folder: Path) -> None:
    seconds, peak_mb = {}, {}
    for count in (100_000, 1_000_000):
        run = RunFolder(Path(shutil.copytree(SAVED_RUN, folder / str(count))))
        _write_records(run, count)
        started_s = time.monotonic()
        report = subprocess.Popen([*LLMBENCH, "report", run.path], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(report.pid, 0)
        if status:
            raise SystemExit("report failed")
        seconds[count], peak_mb[count] = time.monotonic() - started_s, usage.ru_maxrss * 1024 / 1e6
        size_mb = run.report_path.stat().st_size / 1e6
        judge(
            f"report of {count:,} requests in MB, under 5 (took {seconds[count]:.1f} s)", size_mb, size_mb < 5
        )
        shutil.rmtree(run.path)
    growth = seconds[1_000_000] / seconds[100_000]
    judge("time for 10 times the requests, at most about 10 times", growth, growth <= 11)
    judge("peak memory for a million in MB, under 2,000", peak_mb[1_000_000], peak_mb[1_000_000] < 2000)


def _write_records(run: RunFolder, count: int) -> None:
    random = np.random.default_rng(0)
    with line_writer(run.requests_path) as write:
        for index in range(count):
            at_s, chunk_ms = index / 100, (50 + random.gamma(4, 2.5, CHUNKS).cumsum()).round(3).tolist()
            times = dict.fromkeys(("scheduled_s", "ready_s", "started_s", "sent_s"), at_s)
            write(
                Record(
                    f"{index}/0",
                    "ok",
                    category=f"c{index % 13}",
                    adapter=f"a{index % 4}",
                    **times,
                    ended_s=at_s + chunk_ms[-1] / 1000,
                    ttft_ms=chunk_ms[0],
                    e2el_ms=chunk_ms[-1],
                    prompt_tokens=128,
                    output_tokens=CHUNKS,
                    token_source="usage",
                    text=" the" * CHUNKS,
                    chunk_ms=chunk_ms,
                )
            )


PARTS = {part.__name__: part for part in (streams, start, mooncake, analysis)}

if __name__ == "__main__":
    for name in sys.argv[1:] or PARTS:
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            PARTS[name](Path(scratch))
