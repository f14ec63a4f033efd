"""Timing error of llmbench and its peers against a server that knows the truth, on one core each.

    python benchmarks/client_accuracy.py [--vllm-rs PATH] [--vllm PATH] [--aiperf PATH] [--guidellm PATH]

The server takes 50 ms to the first token and 10 ms to each of 255 more. Arrivals are Poisson. Send lag needs
the schedule, which no peer reports, so one more load has even arrivals.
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
from metronome import TOKENIZER, Observed, metronome, observe

COLUMNS = {
    "ttft_median": "TTFT error, median (ms)",
    "ttft_p99": "at p99",
    "connect_median": "From connecting, median",
    "connect_p99": "at p99",
    "tpot_pct": "TPOT error (%)",
    "lag_p99": "Send lag, p99 (ms)",
    "rate": "Rate (req/s)",
    "cpu_us": "CPU (µs a token)",
    "memory_mb": "Memory (MB)",
    "merged_pct": "Merged chunks (%)",
    "flagged": "Flagged itself",
}
EVEN_RATE = 100
Key = tuple[float, bool, str]
Figures = dict[str, float]


def errors(reported: Reported, seen: Observed, load: Load) -> Figures:
    true_ttft_ms = np.percentile(1000 * (seen.first_s - seen.arrived_s), [50, 99])
    true_tpot_ms = np.median(1000 * (seen.last_s - seen.first_s) / (seen.tokens - 1))
    figures = dict(zip(("ttft_median", "ttft_p99"), reported.ttft_ms - true_ttft_ms, strict=True))
    from_connect = reported.ttft_from_connect_ms or reported.ttft_ms  # the peers start there anyway
    figures |= zip(("connect_median", "connect_p99"), from_connect - true_ttft_ms, strict=True)
    schedule_s = np.arange(len(seen.arrived_s)) / load.rate if load.even else reported.schedule_s
    if schedule_s is not None:
        lag_s = seen.arrived_s - schedule_s  # as the server saw it, counted from the promptest request
        figures["lag_p99"] = 1000 * np.percentile(lag_s - lag_s.min(), 99)
        figures["rate_held"] = np.ptp(schedule_s) / np.ptp(seen.arrived_s)
    if reported.merged_share is not None:
        figures |= {"flagged": reported.flagged, "merged_pct": 100 * reported.merged_share}
    return figures | {
        "tpot_pct": 100 * (reported.median_tpot_ms / true_tpot_ms - 1),
        "rate": (len(seen.arrived_s) - 1) / np.ptp(seen.arrived_s),
        "cpu_us": seen.cpu_us_per_token(),
        "memory_mb": seen.peak_bytes / 1e6,
    }


def targets(table: dict[Key, Figures]) -> Iterator[tuple[str, float, bool]]:
    """Each with its figure, and whether it is met. Those that need an absent peer are left out."""
    for (rate, even, name), ours in table.items():
        if even or name != "llmbench":
            continue
        load, rust = label(rate, even), table.get((rate, even, "vllm-rs"))
        if rate <= 200:
            yield f"{load}: TPOT error in %, at most 1", ours["tpot_pct"], abs(ours["tpot_pct"]) <= 1
        if rate <= 200 and rust:
            for key, limit in (("ttft_median", 0.5), ("ttft_p99", 1)):
                share = abs(ours[key] / rust[key])
                yield f"{load}: {key} error over vllm-rs's, at most {limit}", share, share <= limit
        peers = [
            abs(table[key]["ttft_median"]) for each in PYTHON_PEERS if (key := (rate, even, each)) in table
        ]
        if rate == 100:
            yield f"{load}: p99 send lag in ms, at most 5", ours["lag_p99"], ours["lag_p99"] <= 5
        if rate == 100 and peers:
            times = min(peers) / abs(ours["ttft_median"])
            yield f"{load}: best Python peer's median error over ours, at least 50", times, times >= 50
        if rate == 200 and rust:
            share = ours["cpu_us"] / rust["cpu_us"]
            yield f"{load}: CPU a token over vllm-rs's, at most 1.5", share, share <= 1.5
        if rate == 400:
            yield (
                f"{load}: share of the offered rate held, at least 0.99",
                ours["rate_held"],
                ours["rate_held"] >= 0.99,
            )
            honest = abs(ours["ttft_median"]) <= 5 or bool(ours["flagged"])
            yield f"{load}: median error in ms, at most 5 unless flagged", ours["ttft_median"], honest


def label(rate: float, even: bool) -> str:
    return f"{rate * OUTPUT_TOKENS / 1000:.0f}k tok/s{', even' if even else ''}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in list(CLIENTS)[1:]:
        parser.add_argument(f"--{name}", dest=name, metavar="PATH")
    parser.add_argument(
        "--rates", type=float, nargs="+", default=[40, 100, 200, 400], help="requests a second"
    )
    parser.add_argument("--python-rates", type=float, nargs="+", default=[100], help="for the Python peers")
    parser.add_argument("--no-even", action="store_true", help="leave out the load with even arrivals")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=8)
    options = vars(parser.parse_args())
    programs = {"llmbench": ""} | {
        name: str(Path(shutil.which(path) or path).absolute())
        for name in CLIENTS
        if (path := options.get(name))
    }
    tokenizer = snapshot_download(TOKENIZER, allow_patterns=["*token*", "config.json"])
    loads = [(rate, False) for rate in options["rates"]] + ([] if options["no_even"] else [(EVEN_RATE, True)])
    rounds: dict[Key, list[Figures]] = defaultdict(list)
    with metronome(ttft_ms=50, itl_ms=10) as url:
        for seed in range(options["rounds"]):
            for rate, even in loads:
                load = Load(url, tokenizer, rate, round(rate * options["seconds"]), even, seed)
                for name, program in programs.items():
                    if name in PYTHON_PEERS and rate not in options["python_rates"]:
                        continue
                    with tempfile.TemporaryDirectory() as scratch:
                        seen = observe(CLIENTS[name].command(program, load), url, Path(scratch))
                        figures = errors(CLIENTS[name].read(Path(scratch)), seen, load)
                    rounds[rate, even, name].append(figures)
                    print(
                        label(rate, even),
                        name,
                        *(f"{key}={value:.3g}" for key, value in figures.items()),
                        flush=True,
                    )
    table = {
        key: {name: float(np.median([each[name] for each in runs])) for name in runs[0]}
        for key, runs in rounds.items()
    }
    print(f"\nMedians of {options['rounds']} rounds\n\n| Load | Client | {' | '.join(COLUMNS.values())} |")
    print("|---" * (len(COLUMNS) + 2) + "|")
    for (rate, even, name), figures in table.items():
        cells = (
            f"{figures[key]:.{2 if abs(figures[key]) < 10 else 0}f}" if key in figures else ""
            for key in COLUMNS
        )
        print(f"| {label(rate, even)} | {name} | {' | '.join(cells)} |")
    print()
    for target, figure, met in targets(table):
        print(f"{'met   ' if met else 'MISSED'} {target}: {figure:.3g}")


if __name__ == "__main__":
    main()
