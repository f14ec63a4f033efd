"""How long the guide's gate takes by the clock, on two steady scripted servers, and how much of that is load.

    python benchmarks/gate_time.py --slower-pct 0 8

With --checkout, another checkout's paired sweep runs for --budget-s, which shows its pauses between blocks.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.scripted import Scripted, steady

ROOT = Path(__file__).parents[1]
TTFT_S, GAP_S = 0.05, 0.01
WORKLOAD = ["engine=vllm", "workload=poisson", "workload.concurrency=8"]
GATE = [
    "gate",
    "verdict.deadline_s=600",
    "--margins",
    "output_throughput:3,p95_e2el_ms:10",
    "--labels",
    "main,pr-412",
]
STATUSES = ("passed", "regression", "nothing to compare", "can't tell")


def run(checkout: Path, words: list[str], slowness: float) -> tuple[int, float, dict, float]:
    """Returns the exit status, the time by the clock, the rounds, and the median pause as the servers change turns."""
    with (
        Scripted(steady(TTFT_S, GAP_S)) as old,
        Scripted(steady(slowness * TTFT_S, slowness * GAP_S)) as new,
        tempfile.TemporaryDirectory() as scratch,
    ):
        own = [f"engine.url={old.url},{new.url}", f"hydra.sweep.dir={scratch}/pr"]
        own.append(f"mlflow.tracking_uri=sqlite:///{scratch}/mlflow.db")
        started_s = time.monotonic()
        command = [sys.executable, "-m", "llmbench", *words, *WORKLOAD, *own]
        status = subprocess.run(command, cwd=checkout, stdout=sys.stderr, check=False).returncode
        took_s = time.monotonic() - started_s
        rounds = json.loads(Path(scratch, "pr/comparison.json").read_text())["rounds"]
    calls = sorted(
        (call.arrived, call.ended, server.url) for server in (old, new) for call in server.calls if call.ended
    )
    pauses_s = [later[0] - earlier[1] for earlier, later in pairwise(calls) if earlier[2] != later[2]]
    return status, took_s, rounds, median(pauses_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slower-pct", type=float, nargs="*", default=[0, 8])
    parser.add_argument("--checkout", type=Path, nargs="*", default=[])
    parser.add_argument("--budget-s", type=float, default=20)
    parser.add_argument("overrides", nargs="*", help="further KEY=VALUE")
    options = parser.parse_args()
    print(
        "| Command | Outcome | By the clock | Load | Rounds | Pause between blocks |\n|---|---|--:|--:|--:|--:|"
    )
    sweep = ["-m", "verdict=paired", "verdict.margin_pct=0.0001", f"verdict.budget_s={options.budget_s}"]
    cases = [(f"gate, {pct:g}% slower", ROOT, GATE, 1 + pct / 100) for pct in options.slower_pct]
    cases += [(f"paired sweep of {each.resolve().name}", each, sweep, 1) for each in options.checkout]
    for name, checkout, words, slowness in cases:
        status, took_s, rounds, pause_s = run(checkout, [*words, *options.overrides], slowness)
        outcome = STATUSES[status] if words is GATE else "-"
        figures = f"{took_s:.0f} s | {rounds['load_s']:.0f} s | {rounds['count']} | {1000 * pause_s:.0f} ms"
        print(f"| {name} | {outcome} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
