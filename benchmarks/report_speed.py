"""Times `llmbench report` on a large run, against only reading the JSON of its requests.

python benchmarks/report_speed.py [--requests 1000000] [--chunks 64]
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec
import numpy as np

from llmbench.core.records import Record
from llmbench.core.run_folder import RunFolder

SMALL_RUN = Path(__file__).parents[1] / "tests/saved/format-1/0"  # it lends its config and provenance
RATE = 200
CATEGORIES = [f"category-{number}" for number in range(8)]


def made_records(count: int, chunks: int) -> Iterator[Record]:
    """Conversations of two turns. One request in a hundred fails, and some miss the SLO."""
    random = np.random.default_rng(0)
    for index in range(count):
        at_s = round(index / RATE, 6)
        chunk_ms = (random.lognormal(4.5, 0.8) + random.gamma(4, 5, chunks).cumsum()).round(3).tolist()
        yield Record(
            id=f"{index // 2}/{index % 2}",
            status="ok" if index % 100 else "error",
            error=None if index % 100 else "HTTP 500: out of memory",
            conversation=str(index // 2),
            turn=index % 2,
            category=CATEGORIES[index // 2 % len(CATEGORIES)],
            scheduled_s=at_s,
            ready_s=at_s,
            started_s=at_s,
            sent_s=at_s,
            ended_s=round(at_s + chunk_ms[-1] / 1000, 6),
            ttft_ms=chunk_ms[0],
            first_answer_ms=chunk_ms[0],
            e2el_ms=chunk_ms[-1],
            prompt_tokens=100 + index % 900,
            output_tokens=chunks,
            token_source="usage",
            finish_reason="length",
            text=" word" * chunks,
            chunk_ms=chunk_ms,
        )


def write_run(path: Path, count: int, chunks: int) -> RunFolder:
    folder = RunFolder(Path(shutil.copytree(SMALL_RUN, path)))
    config, provenance = folder.read_config(), folder.read_provenance()
    config["slo"]["ttft_ms"], provenance.planned_requests, provenance.open_loop = 250, count, True
    folder.write_config(config)
    folder.write_provenance(provenance)
    with folder.requests_path.open("wb") as file:
        file.writelines(msgspec.json.encode(record) + b"\n" for record in made_records(count, chunks))
    return folder


def reading_cpu_s(path: Path, decode: Callable[[bytes], object]) -> float:
    started_s = time.process_time()
    with path.open("rb") as file:
        for line in file:
            decode(line)
    return time.process_time() - started_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1_000_000)
    parser.add_argument("--chunks", type=int, default=64, help="in each reply")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_run(Path(scratch) / "run", options.requests, options.chunks)
        readers = {"json.loads": json.loads, "msgspec": msgspec.json.decode}
        readings_s = {name: reading_cpu_s(folder.requests_path, decode) for name, decode in readers.items()}
        report = subprocess.Popen(
            [sys.executable, "-m", "llmbench", "report", folder.path], stdout=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(report.pid, 0)
        if status:
            sys.exit("llmbench report failed")
        size_gb, report_s = folder.requests_path.stat().st_size / 1e9, usage.ru_utime + usage.ru_stime
    print(f"{options.requests:,} requests of {options.chunks} chunks, {size_gb:.2f} GB")
    print(f"llmbench report: {report_s:.1f} s of CPU, and {usage.ru_maxrss / 1024:,.0f} MiB at most")
    for name, reading_s in readings_s.items():
        print(
            f"Reading with {name}: {reading_s:.1f} s. The report takes {report_s / reading_s:.2f} times that"
        )


if __name__ == "__main__":
    main()
