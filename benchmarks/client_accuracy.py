"""Timing error of llmbench and its peers against a server that knows the truth, on one core each.

    python benchmarks/client_accuracy.py [--vllm-rs PATH] [--vllm PATH] [--aiperf PATH] [--guidellm PATH]

The server takes 50 ms to the first token and 10 ms to each of 255 more. A load is a rate of Poisson arrivals in
requests a second, and may end in `+https`, `+chat`, `+mlflow`, `+stall` (one step in fifty takes 50 ms longer) or
`+closed` (as many users as keep up that rate). `--baseline` names another checkout of llmbench to run beside this
one. Building the server needs a C compiler and OpenSSL's headers.
"""

import argparse
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import numpy as np
from clients import CLIENTS, OUTPUT_TOKENS, PYTHON_PEERS, Load, Reported
from huggingface_hub import snapshot_download
from metronome import TOKENIZER, Observed, Server, metronome, observe

COLUMNS = {
    "true_tpot": "Server's mean gap (ms)",
    "ttft_median": "TTFT error, median (ms)",
    "ttft_p99": "at p99",
    "lag_p99": "Send lag, p99 (ms)",
    "itl_pct": "ITL error, median (%)",
    "itl_p99_pct": "at p99",
    "true_itl_p99": "True p99 ITL (ms)",
    "tpot_pct": "TPOT error (%)",
    "cpu_us": "CPU (µs a token)",
    "load_mb": "Memory in the load (MB)",
    "timed_pct": "Streams timed (%)",
    "flagged": "Raised `client_limit`",
}
DEFAULT_LOADS = ["40", "100", "200", "400", "550", "700", "200+https", "300+stall", "300+stall+closed"]
PYTHON_PEER_LOAD = "100"
TTFT_MS, ITL_MS, STALL_MS = 50, 10, 50
MAX_ORDINARY_RATE = 100
MAX_CPU_OVER_RUST = {"200": 1.0, "400": 0.7}
Figures = dict[str, float]
Table = dict[tuple[str, str], Figures]


def errors(reported: Reported, seen: Observed) -> Figures:
    """A figure that the client did not give is NaN, and misses its target."""
    true_ttft_ms = np.percentile(1000 * (seen.first_s - seen.arrived_s), [50, 99])
    true_tpot_ms = np.median(1000 * (seen.last_s - seen.first_s) / (seen.tokens - 1))
    true_itl_ms = np.percentile(seen.gaps_ms, [50, 99])
    itl_errors_pct = 100 * (np.array(reported.itl_ms, float) / true_itl_ms - 1)
    figures = dict(zip(("ttft_median", "ttft_p99"), reported.ttft_ms - true_ttft_ms, strict=True))
    figures |= dict(zip(("itl_pct", "itl_p99_pct"), itl_errors_pct, strict=True))
    if reported.timed_share is not None:
        figures |= {
            "from_write": reported.ttft_from_write_ms - true_ttft_ms[0],
            "lag_p99": reported.p99_send_lag_ms,
            "flagged": reported.flagged,
            "timed_pct": 100 * reported.timed_share,
        }
    return figures | {
        "true_tpot": true_tpot_ms,
        "true_itl_p99": true_itl_ms[1],
        "tpot_pct": 100 * ((reported.median_tpot_ms or np.nan) / true_tpot_ms - 1),
        "rate": (len(seen.arrived_s) - 1) / np.ptp(seen.arrived_s),
        "cpu_us": seen.cpu_us_per_token(),
        "load_mb": seen.load_peak_bytes / 1e6,
        "memory_mb": seen.peak_bytes / 1e6,
    }


def targets(table: Table, load: str) -> Iterator[tuple[str, float, float]]:
    """Each with its figure and the most that it may be. Those that need an absent client are left out."""
    ours, rust, baseline = (
        table[load, "llmbench"],
        table.get((load, "vllm-rs")),
        table.get((load, "baseline")),
    )
    yield "TPOT error in %", abs(ours["tpot_pct"]), 1
    yield "median ITL error in %", abs(ours["itl_pct"]), 5
    yield "p99 ITL error in %", abs(ours["itl_p99_pct"]), 5
    if rate_of(load) <= MAX_ORDINARY_RATE and "+https" not in load:
        yield "streams left untimed in %", 100 - ours["timed_pct"], 0
    if rate_of(load) <= 200:
        yield "raised client_limit", ours["flagged"], 0
    if rust:
        yield "median TTFT error over vllm-rs's", abs(ours["ttft_median"] / rust["ttft_median"]), 0.5
    if rust and load in MAX_CPU_OVER_RUST:
        yield "CPU a token over vllm-rs's", ours["cpu_us"] / rust["cpu_us"], MAX_CPU_OVER_RUST[load]
    if baseline:
        yield "CPU a token over the baseline's", ours["cpu_us"] / baseline["cpu_us"], 1
        yield "memory in the load over the baseline's", ours["load_mb"] / baseline["load_mb"], 1


def runs_on(name: str, load: str) -> bool:
    if name in PYTHON_PEERS:
        return load == PYTHON_PEER_LOAD
    if name == "baseline":
        return "+closed" in load or ("+" not in load and rate_of(load) <= 400)
    return name == "llmbench" or not any(kind in load for kind in ("+mlflow", "+stall", "+closed"))


def load_of(text: str, server: Server, tokenizer: str, seconds: float, seed: int) -> Load:
    rate, ca_file = rate_of(text), server.ca_file if "+https" in text else None
    url = server.url.replace("http:", "https:") if ca_file else server.url
    users = round(rate * (TTFT_MS + ITL_MS * (OUTPUT_TOKENS - 1)) / 1000) if "+closed" in text else None
    requests = round(rate * seconds)
    return Load(url, tokenizer, rate, requests, seed, "+chat" in text, "+mlflow" in text, ca_file, users)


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
    parser.add_argument("--loads", nargs="+", default=DEFAULT_LOADS)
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
    with metronome(TTFT_MS, ITL_MS) as even, metronome(TTFT_MS, ITL_MS, stall_ms=STALL_MS) as uneven:
        for seed, each, name in product(range(options["rounds"]), options["loads"], programs):
            if runs_on(name, each):
                server = uneven if "+stall" in each else even
                load = load_of(each, server, tokenizer, options["seconds"], seed)
                rounds[each, name].append(figures := measure(name, programs[name], load, server))
                print(label(each), name, *(f"{k}={v:.3g}" for k, v in figures.items()), flush=True)
    table = {
        key: {name: float(np.median([each[name] for each in runs])) for name in runs[0]}
        for key, runs in rounds.items()
    }
    print(f"\nMedians of {options['rounds']} rounds.\n")
    print_table(table)
    print()
    for each in options["loads"]:
        for target, figure, limit in targets(table, each):
            outcome = "met   " if figure <= limit else "MISSED"
            print(f"{outcome} {label(each)}: {target}, at most {limit:.3g}: {figure:.3g}")


if __name__ == "__main__":
    main()
