"""The time and memory that `llmbench plan` needs for a large CSV, and how they grow with its rows.

python benchmarks/trace_reading.py
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

MAX_SECONDS, MAX_BYTES, MAX_GROWTH = 10, 1e9, 11
ROWS_PER_WRITE = 50_000  # small, because a child's peak memory starts from its parent's


def write_azure_style_trace(path: Path, rows: int) -> dict[str, int]:
    """Returns the totals that `plan` must find."""
    random = np.random.default_rng(0)
    last = np.datetime64("2024-05-12T00:00:00", "us")
    totals = {"requests": rows, "input_tokens": 0, "output_tokens": 0}
    with path.open("w") as file:
        file.write("TIMESTAMP,ContextTokens,GeneratedTokens\n")
        for start in range(0, rows, ROWS_PER_WRITE):
            count = min(ROWS_PER_WRITE, rows - start)
            times = last + random.exponential(20_000, count).cumsum().astype("timedelta64[us]")
            inputs, outputs = random.integers(1, 8000, count), random.integers(1, 1000, count)
            lines = zip(times.astype(str).tolist(), inputs.tolist(), outputs.tolist(), strict=True)
            file.writelines(f"{at[:10]} {at[11:]}+00:00,{length},{output}\n" for at, length, output in lines)
            totals["input_tokens"] += int(inputs.sum())
            totals["output_tokens"] += int(outputs.sum())
            last = times[-1]
    return totals


def measure(rows: int) -> tuple[float, int]:
    """The whole command's wall seconds and peak resident bytes."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "trace.csv"
        totals = write_azure_style_trace(path, rows)
        command = [
            sys.executable,
            "-m",
            "llmbench",
            "plan",
            "--json",
            "workload=trace",
            f"workload.path={path}",
        ]
        start_s = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        wall_s = time.perf_counter() - start_s
    if status or not totals.items() <= json.loads(output).items():
        sys.exit(f"plan did not find the totals {totals}")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{rows:>11,} rows: {wall_s:5.2f} s, {peak_bytes / 1e6:4.0f} MB")
    return wall_s, peak_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5_000_000)
    rows = parser.parse_args().rows
    (small_s, small_bytes), (large_s, large_bytes) = measure(rows // 10), measure(rows)
    time_growth, memory_growth = large_s / small_s, large_bytes / small_bytes
    print(f"Ten times the rows: {time_growth:.1f}× the time, {memory_growth:.1f}× the memory")
    if large_s > MAX_SECONDS or large_bytes > MAX_BYTES or max(time_growth, memory_growth) > MAX_GROWTH:
        sys.exit(f"Missed a target: {MAX_SECONDS} s, {MAX_BYTES / 1e9:g} GB, and about 10× for 10× the rows.")
    print("Every target is met.")


if __name__ == "__main__":
    main()
