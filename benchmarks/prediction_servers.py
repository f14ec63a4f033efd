"""How well a profile of a real server predicts three workloads that it has not seen.

LLMBENCH_DATA_DIR=DIR python benchmarks/prediction_servers.py engine=llamacpp engine.url=http://127.0.0.1:8080

The workloads are measured between the profile's probes, so that both meet the same drift of the machine.
"""

import argparse
import os
from pathlib import Path
from statistics import median

import llmbench
from llmbench.api.commands import compose
from llmbench.config.compose import CommandLine
from llmbench.core.records import Record
from llmbench.core.run_folder import RunFolder
from llmbench.predict.probes import Profiler
from llmbench.runner.profiling import profile_server

PROFILED = ["workload=poisson", "workload.input_len=[16,128]", "workload.output_len=[4,16]"]
OPEN = ["workload=poisson", "workload.input_len=[32,96]", "workload.output_len=[6,12]"]
CLOSED = ["workload=poisson", "workload.input_len=80", "workload.output_len=[8,14]", "workload.rate=null"]
OPEN_LOAD, TRACE_LOAD, USERS = 0.7, 0.5, 3


def run(folder: Path, *overrides: str) -> llmbench.Run:
    fixed = ["warmup=0", "preflight=false", "mlflow.enabled=false", f"hydra.run.dir={folder}"]
    return llmbench.run(*overrides, *fixed, quiet=True)


def workloads(capacity: float, seconds: float, number: int) -> dict[str, list[str]]:
    """Each round has other arrivals, and another part of the trace."""
    trace = Path(os.environ["LLMBENCH_DATA_DIR"], "AzureLLMInferenceTrace_conv.csv")
    azure = ["workload=trace", f"workload.path={trace}", "workload.length_scale=0.04"]

    def sized(load: float) -> list[str]:
        return [f"workload.num_prompts={max(round(load * capacity * seconds), 4)}", f"seed={number + 1}"]

    def paced(load: float) -> list[str]:
        return [f"workload.rate={load * capacity:.3g}", *sized(load)]

    return {
        "open loop": [*OPEN, *paced(OPEN_LOAD)],
        "closed loop": [*CLOSED, f"workload.concurrency={USERS}", *sized(0.6)],
        "trace": [*azure, f"workload.start_s={600 * number}", *paced(TRACE_LOAD)],
    }


def figures(runs: list[llmbench.Run]) -> list[float]:
    records: list[Record] = [each for run in runs for each in RunFolder(run.folder).read_records()]
    records = [each for each in records if each.status == "ok"]
    medians = [median(getattr(each, field) for each in records) for field in ("ttft_ms", "e2el_ms")]
    return [
        *medians,
        sum(each.output_tokens or 0 for each in records) / sum(run.summary["duration"] for run in runs),
    ]


def measure(options: argparse.Namespace) -> None:
    full = [*OPEN, "workload.rate=null", f"workload.concurrency={options.slots}", "workload.duration_s=5"]
    capacity = run(options.output / "capacity", *options.server, *full).summary["request_throughput"]
    due = [
        (name, number, overrides)
        for number in range(options.rounds)
        for name, overrides in workloads(capacity, options.seconds, number).items()
    ]
    total = len(due)

    def between(profiler: Profiler | None) -> None:
        while due and (
            not profiler or profiler.spent_s > options.budget_s * (total - len(due) + 0.5) / total
        ):
            name, number, overrides = due.pop(0)
            run(options.output / "measured" / name / str(number), *options.server, *overrides)

    (job,) = compose(CommandLine([*options.server, *PROFILED], False)).jobs
    profile_server(job, {}, options.budget_s, between).write(options.output / "profile.json")
    between(None)


def judge(options: argparse.Namespace) -> None:
    engine = ["engine=predicted", f"engine.profile={options.output / 'profile.json'}"]
    capacity = llmbench.open_run(options.output / "capacity").summary["request_throughput"]
    print(
        "| Workload | Requests | Median TTFT (ms) | Median end-to-end (ms) | Output tok/s |\n|---|--:|--:|--:|--:|"
    )
    for name in workloads(capacity, options.seconds, 0):
        measured, predicted = [], []
        for number in range(options.rounds):
            overrides = workloads(capacity, options.seconds, number)[name]
            measured.append(llmbench.open_run(options.output / "measured" / name / str(number)))
            predicted.append(run(options.output / "predicted" / name / str(number), *engine, *overrides))
        pairs = zip(figures(measured), figures(predicted), strict=True)
        cells = [f"{real:,.0f} ({ours / real - 1:+.1%})" for real, ours in pairs]
        print(f"| {name} | {sum(each.summary['completed'] for each in measured)} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server", nargs="*", help="the overrides that attach to the server")
    parser.add_argument("--slots", type=int, default=4, help="how many requests the server runs at once")
    parser.add_argument("--budget-s", type=float, default=60, help="of the profile")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=6, help="of each workload in each round")
    parser.add_argument("--output", type=Path, default="outputs/prediction_servers", help="a new folder")
    options = parser.parse_args()
    measure(options)
    judge(options)


if __name__ == "__main__":
    main()
