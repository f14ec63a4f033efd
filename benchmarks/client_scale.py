"""The client at its extremes: many open streams, and a huge trace.

    python benchmarks/client_scale.py [streams] [mooncake]

`mooncake` replays the conversation trace from LLMBENCH_DATA_DIR, or downloads it.
"""

import json
import sys
import tempfile
from pathlib import Path

from metronome import TOKENIZER, metronome, observe

LLMBENCH = [sys.executable, "-m", "llmbench"]
STREAMS = 10_000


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
        "workload.rate=250",
        f"workload.num_prompts={STREAMS}",
        "workload.output_len=24",
    ]
    with metronome(ttft_ms=50, itl_ms=2000) as server:
        seen = observe(attached(server.url, *load, "warmup=0"), server, folder)
    summary = json.loads((folder / "run/summary.json").read_text())
    at_once = int((seen.last_s > seen.arrived_s[-1]).sum())
    judge(f"streams open at once at the server, {STREAMS:,}", at_once, at_once == STREAMS)
    judge("failures, none", summary["failed"], summary["failed"] == 0)
    judge("peak memory in MB, under 1,000", seen.peak_bytes / 1e6, seen.peak_bytes < 1e9)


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


PARTS = {part.__name__: part for part in (streams, mooncake)}

if __name__ == "__main__":
    for name in sys.argv[1:] or PARTS:
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            PARTS[name](Path(scratch))
