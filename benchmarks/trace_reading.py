"""The CPU time and memory that `llmbench plan` needs for a large table and for a large gateway log.

python benchmarks/trace_reading.py [--baseline FOLDER]

With a baseline, which is another checkout of llmbench, both read the same files in turn.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

REPOSITORY = Path(__file__).parents[1]
LITELLM_ROW = REPOSITORY / "tests/sources/logs/litellm.jsonl"
MAX_SECONDS, MAX_BYTES, MAX_GROWTH = 10, 1e9, 11
MAX_CPU_RATIOS = {"table": 1.0, "log": 0.5}
ROWS_PER_WRITE = 50_000  # small, because a child's peak memory starts from its parent's
CALLS_PER_SESSION = 4


@dataclass
class Cost:
    wall_s: float
    cpu_s: float
    peak_bytes: int


def write_table(path: Path, rows: int) -> Counter[str]:
    """A trace in Azure's layout. Returns the totals that `plan` must find."""
    draw = np.random.default_rng(0)
    last = np.datetime64("2024-05-12T00:00:00", "us")
    totals = Counter(requests=rows)
    with path.open("w") as file:
        file.write("TIMESTAMP,ContextTokens,GeneratedTokens\n")
        for start in range(0, rows, ROWS_PER_WRITE):
            count = min(ROWS_PER_WRITE, rows - start)
            times = last + draw.exponential(20_000, count).cumsum().astype("timedelta64[us]")
            inputs, outputs = draw.integers(1, 8000, count), draw.integers(1, 1000, count)
            lines = zip(times.astype(str).tolist(), inputs.tolist(), outputs.tolist(), strict=True)
            file.writelines(f"{at[:10]} {at[11:]}+00:00,{length},{output}\n" for at, length, output in lines)
            totals.update(input_tokens=int(inputs.sum()), output_tokens=int(outputs.sum()))
            last = times[-1]
    return totals


def write_log(path: Path, rows: int) -> Counter[str]:
    """Chats in a payload that LiteLLM wrote, with all its fields."""
    template = json.loads(LITELLM_ROW.read_text().splitlines()[0])
    draw, totals = random.Random(0), Counter(requests=rows)
    with path.open("wb") as file:
        for number in range(rows):
            session, turn = divmod(number, CALLS_PER_SESSION)
            start_s, inputs, outputs = (
                1.7e9 + session + 5 * turn,
                draw.randint(1, 8000),
                draw.randint(1, 1000),
            )
            roles = ["system", *["user", "assistant"] * turn, "user"]
            usage = {"prompt_tokens": inputs, "completion_tokens": outputs, "total_tokens": inputs + outputs}
            row = (
                template
                | usage
                | {"id": f"chatcmpl-{number}", "trace_id": f"session-{session}", "stream": True}
            )
            row |= {"startTime": start_s, "completionStartTime": start_s + 0.2, "endTime": start_s + 2}
            row["messages"] = [
                {"role": role, "content": f"Message {session} of the {role}. " * 4} for role in roles
            ]
            row["metadata"] = template["metadata"] | {"usage_object": usage}
            file.write(msgspec.json.encode(row) + b"\n")
            totals.update(input_tokens=inputs, output_tokens=outputs)
    return totals


def measure(checkout: Path, path: Path, totals: Counter[str]) -> Cost:
    """The whole command's cost, which includes starting Python."""
    command = [sys.executable, "-m", "llmbench", "plan", "--json", "workload=trace", f"workload.path={path}"]
    environment, start_s = os.environ | {"PYTHONPATH": str(checkout)}, time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=checkout, env=environment) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status or not totals.items() <= json.loads(output).items():
        sys.exit(f"plan of {checkout} did not find the totals {dict(totals)}")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Cost(time.perf_counter() - start_s, usage.ru_utime + usage.ru_stime, peak_bytes)


def compare(kind: str, rows: int, checkouts: list[Path], repeats: int) -> list[Cost]:
    """Each checkout's least cost over the repeats, since other work on the machine only adds to it."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / kind
        totals = (write_table if kind == "table" else write_log)(path, rows)
        rounds = [[measure(each, path, totals) for each in checkouts] for _ in range(repeats)]
        size_bytes = path.stat().st_size
    costs = [min(own, key=lambda cost: cost.cpu_s) for own in zip(*rounds, strict=True)]
    for name, cost in zip(("this checkout", "baseline"), costs, strict=False):
        print(
            f"{kind} of {rows:,} rows ({size_bytes / 1e6:,.0f} MB), {name}: {cost.wall_s:.2f} s, "
            f"{cost.cpu_s:.2f} s of CPU, {cost.peak_bytes / 1e6:.0f} MB"
        )
    return costs


def misses_against(kind: str, own: Cost, baseline: Cost) -> list[str]:
    cpu, memory = own.cpu_s / baseline.cpu_s, own.peak_bytes / baseline.peak_bytes
    print(f"{kind}: {cpu:.2f}× the baseline's CPU time, and {memory:.2f}× its memory")
    missed = [f"the {kind} in {MAX_CPU_RATIOS[kind]}× the baseline's CPU time"] * (cpu > MAX_CPU_RATIOS[kind])
    return missed + ["the log in the baseline's memory"] * (kind == "log" and memory > 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5_000_000, help="of the table. 0 leaves it out")
    parser.add_argument("--log-rows", type=int, default=200_000, help="0 leaves the log out")
    parser.add_argument("--baseline", type=Path, metavar="FOLDER")
    options = parser.parse_args()
    checkouts, missed = [REPOSITORY, *filter(None, [options.baseline])], []
    if options.rows:
        (small,) = compare("table", options.rows // 10, checkouts[:1], 1)
        large, *baseline = compare("table", options.rows, checkouts, 5)
        growth = large.wall_s / small.wall_s, large.peak_bytes / small.peak_bytes
        print(f"Ten times the rows: {growth[0]:.1f}× the time, {growth[1]:.1f}× the memory")
        if large.wall_s > MAX_SECONDS or large.peak_bytes > MAX_BYTES or max(growth) > MAX_GROWTH:
            missed.append(f"the table in {MAX_SECONDS} s and {MAX_BYTES / 1e9:g} GB, growing with its rows")
        missed += misses_against("table", large, *baseline) if baseline else []
    if options.log_rows:
        own, *baseline = compare("log", options.log_rows, checkouts, 1)
        missed += misses_against("log", own, *baseline) if baseline else []
    if missed:
        sys.exit(f"Missed: {'; '.join(missed)}.")
    print("Every target is met.")


if __name__ == "__main__":
    main()
