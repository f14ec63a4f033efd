"""Timing error of llmbench and its peers against a server that knows the truth, on one core each.

    python benchmarks/client_accuracy.py [--vllm-rs PATH] [--vllm PATH] [--aiperf PATH] [--guidellm PATH]

The server takes 50 ms to the first token and 10 ms to each of 255 more. Arrivals are Poisson. A load is a rate
in requests a second, and may end in `+https`, `+chat` or `+mlflow`. `--baseline` names another checkout of
llmbench to run beside this one. Building the server needs a C compiler and OpenSSL's headers.
"""

import argparse
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from clients import CLIENTS, OUTPUT_TOKENS, PYTHON_PEERS, Load, Reported
from huggingface_hub import snapshot_download
from metronome import TOKENIZER, Observed, Server, bare_timer_p99_ms, metronome, observe

COLUMNS = {
    "ttft_median": "TTFT error, median (ms)",
    "ttft_p99": "at p99",
    "from_write": "From the write, median",
    "lag_p99": "Send lag, p99 (ms)",
    "itl_pct": "ITL error (%)",
    "tpot_pct": "TPOT error (%)",
    "rate": "Rate (req/s)",
    "cpu_us": "CPU (µs a token)",
    "load_mb": "Memory until the last reply (MB)",
    "memory_mb": "Peak memory (MB)",
    "merged_pct": "Merged chunks (%)",
    "flagged": "Flagged itself",
}
MAIN_LOAD = "100"
ONLY_ON = {name: [MAIN_LOAD] for name in PYTHON_PEERS} | {"baseline": [MAIN_LOAD, f"{MAIN_LOAD}+chat"]}
TIMER_S = 4
Figures = dict[str, float]
Table = dict[tuple[str, str], Figures]


def errors(reported: Reported, seen: Observed) -> Figures:
    true_ttft_ms = np.percentile(1000 * (seen.first_s - seen.arrived_s), [50, 99])
    true_gap_ms = np.median(1000 * (seen.last_s - seen.first_s) / (seen.tokens - 1))
    figures = dict(zip(("ttft_median", "ttft_p99"), reported.ttft_ms - true_ttft_ms, strict=True))
    if reported.median_itl_ms is not None:
        figures["itl_pct"] = 100 * (reported.median_itl_ms / true_gap_ms - 1)
    if reported.merged_share is not None:
        figures |= {
            "from_write": reported.ttft_from_write_ms - true_ttft_ms[0],
            "lag_p99": reported.p99_send_lag_ms,
            "flagged": reported.flagged,
            "merged_pct": 100 * reported.merged_share,
        }
    return figures | {
        "tpot_pct": 100 * (reported.median_tpot_ms / true_gap_ms - 1),
        "rate": (len(seen.arrived_s) - 1) / np.ptp(seen.arrived_s),
        "cpu_us": seen.cpu_us_per_token(),
        "load_mb": seen.load_peak_bytes / 1e6,
        "memory_mb": seen.peak_bytes / 1e6,
    }


def targets(table: Table, timer_ms: float) -> Iterator[tuple[str, float, float]]:
    """Each with its figure and the most that it may be. Those that need an absent peer are left out."""
    for (load, name), ours in table.items():
        rate, rust = rate_of(load), table.get((load, "vllm-rs"))
        if name != "llmbench":
            continue
        if rate <= 200:
            yield f"{label(load)}: TPOT error in %", abs(ours["tpot_pct"]), 1
            yield f"{label(load)}: median ITL error in %", abs(ours["itl_pct"]), 5
        if rate <= 200 and rust:
            for key, words, limit in (("ttft_median", "median", 0.7), ("ttft_p99", "p99", 1)):
                yield f"{label(load)}: {words} TTFT error over vllm-rs's", abs(ours[key] / rust[key]), limit
        if rate == 100 and "+https" not in load:
            yield f"{label(load)}: p99 send lag in ms", ours["lag_p99"], max(1, 1.5 * timer_ms)
            yield f"{label(load)}: peak memory in MB", ours["memory_mb"], 150
        if rate == 100 and "+https" not in load and rust:
            yield f"{label(load)}: CPU a token over vllm-rs's", ours["cpu_us"] / rust["cpu_us"], 1.2
        if rate > 200 and not ours["flagged"]:
            yield (
                f"{label(load)}: median TTFT error in ms of a run that raised no check",
                ours["ttft_median"],
                5,
            )


def rate_of(load: str) -> float:
    return float(load.partition("+")[0])


def label(load: str) -> str:
    return ", ".join([f"{rate_of(load) * OUTPUT_TOKENS / 1000:.0f}k tok/s", *load.split("+")[1:]])


def measure(name: str, program: str, load: Load, server: Server) -> Figures:
    with tempfile.TemporaryDirectory() as scratch:
        seen = observe(CLIENTS[name].command(program, load), server, Path(scratch))
        return errors(CLIENTS[name].read(Path(scratch)), seen)


def print_table(table: Table) -> None:
    print(f"| Load | Client | {' | '.join(COLUMNS.values())} |")
    print("|---" * (len(COLUMNS) + 2) + "|")
    for (load, name), figures in table.items():
        cells = (
            f"{figures[key]:.{2 if abs(figures[key]) < 10 else 0}f}" if key in figures else ""
            for key in COLUMNS
        )
        print(f"| {label(load)} | {name} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in list(CLIENTS)[1:]:
        parser.add_argument(f"--{name}", dest=name, metavar="PATH")
    parser.add_argument(
        "--loads", "--rates", nargs="+", default=["40", "100", "200", "400", "100+https", "100+mlflow"]
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=8)
    options = vars(parser.parse_args())
    programs = {"llmbench": str(Path(__file__).absolute().parents[1])} | {
        name: str(Path(shutil.which(path) or path).absolute())
        for name in CLIENTS
        if (path := options.get(name))
    }
    tokenizer = snapshot_download(TOKENIZER, allow_patterns=["*token*", "config.json"])
    rounds: dict[tuple[str, str], list[Figures]] = defaultdict(list)
    timers_ms = []
    with metronome(ttft_ms=50, itl_ms=10) as server:
        for seed in range(options["rounds"]):
            timers_ms.append(bare_timer_p99_ms(rate_of(MAIN_LOAD), TIMER_S))
            for each in options["loads"]:
                rate, ca_file = rate_of(each), server.ca_file if "+https" in each else None
                url = server.url.replace("http:", "https:") if ca_file else server.url
                load = Load(
                    url,
                    tokenizer,
                    rate,
                    round(rate * options["seconds"]),
                    seed,
                    "+chat" in each,
                    "+mlflow" in each,
                    ca_file,
                )
                for name, program in programs.items():
                    if each in ONLY_ON.get(name, [each]) and (name == "llmbench" or not load.mlflow):
                        rounds[each, name].append(figures := measure(name, program, load, server))
                        print(label(each), name, *(f"{k}={v:.3g}" for k, v in figures.items()), flush=True)
    table = {
        key: {name: float(np.median([each[name] for each in runs])) for name in runs[0]}
        for key, runs in rounds.items()
    }
    timer_ms = float(np.median(timers_ms))
    print(f"\nMedians of {options['rounds']} rounds. A bare timer loop was {timer_ms:.2f} ms late at p99.\n")
    print_table(table)
    print()
    for target, figure, limit in targets(table, timer_ms):
        print(f"{'met   ' if figure <= limit else 'MISSED'} {target}, at most {limit:.3g}: {figure:.3g}")


if __name__ == "__main__":
    main()
