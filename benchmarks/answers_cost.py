"""Runs one paired sweep with and without its questions, in turns, and prints its speeds and the questions' time.

python benchmarks/answers_cost.py --pairs 3 engine=llamacpp engine.url=URL,URL workload.concurrency=4
"""

import argparse
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from statistics import fmean, stdev
from typing import Any
from unittest import mock

import llmbench
from llmbench.runner.studies import paired
from llmbench.runner.studies.questioning import Questioning


def timed(function: Callable[..., Any], name: str, spent_s: Counter[str]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        started_s = time.monotonic()
        try:
            return function(*arguments)
        finally:
            spent_s[name] += time.monotonic() - started_s

    return call


def measure(overrides: list[str], time_share: float) -> dict[str, float]:
    spent_s = Counter[str]()
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(Questioning, "_ask", timed(Questioning._ask, "questions", spent_s)),
        mock.patch.object(paired, "_take_rounds", timed(paired._take_rounds, "rounds", spent_s)),
    ):
        fixed = ["verdict=paired", "mlflow.enabled=false", f"hydra.sweep.dir={folder}"]
        sweep = llmbench.sweep(*fixed, *overrides, f"answers.time_share={time_share}")
        change = sweep.comparisons.set_index("metric").loc["output_throughput"]
    return {
        "baseline (tok/s)": change["baseline"],
        "variant (tok/s)": change["value"],
        "change (%)": change["change_pct"],
        "all rounds (s)": spent_s["rounds"],
        "questions (% of that)": 100 * spent_s["questions"] / spent_s["rounds"],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("overrides", nargs="+")
    options = parser.parse_args()
    found: dict[float, list[dict[str, float]]] = {0.2: [], 0: []}
    for pair in range(options.pairs):
        for share in sorted(found, reverse=pair % 2 == 1):
            found[share].append(measure(options.overrides, share))
            print(
                share, {name: round(float(value), 2) for name, value in found[share][-1].items()}, flush=True
            )
    print("| Mean ± standard deviation | With questions | Without |")
    for name in found[0][0]:
        values = ([each[name] for each in sweeps] for sweeps in found.values())
        print(f"| {name} |", *(f"{fmean(each):.1f} ± {stdev(each):.1f} |" for each in values))
