"""How often `llmbench trend` finds a change in seeded series of nights, and how often it reports one that is not there.

Each series goes through the product's own `find_trend`, with six metrics whose noises are independent. That is the
worst case for false alarms.

    python benchmarks/trend_accuracy.py --tries 300
"""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from llmbench.comparison.gate import GateStatus
from llmbench.comparison.trend import find_trend
from llmbench.comparison.trend.series import Night
from llmbench.comparison.trend.standing import trend_status

NIGHTS = np.arange(30)
NOISE = 0.03
KEYS = (
    "output_throughput",
    "median_ttft_ms",
    "median_tpot_ms",
    "median_e2el_ms",
    "p95_ttft_ms",
    "p95_e2el_ms",
)
GATE = {"output_throughput": 5.0}
Noise = Callable[[np.random.Generator], np.ndarray]


def normal(random: np.random.Generator) -> np.ndarray:
    return random.normal(0, NOISE, len(NIGHTS))


def heavy_tailed(random: np.random.Generator) -> np.ndarray:
    return NOISE * random.standard_t(4, len(NIGHTS)) / 2**0.5


def lingering(random: np.random.Generator) -> np.ndarray:
    """Each night shares 0.3 of its noise with the one before."""
    noise = normal(random)
    for night in NIGHTS[1:]:
        noise[night] = 0.3 * noise[night - 1] + 0.91**0.5 * noise[night]
    return noise


def night(number: int, values: dict[str, float]) -> Night:
    """It stands in for a saved run, since writing the folders would take a hundred times as long."""
    run = SimpleNamespace(
        provenance=SimpleNamespace(started_unix_s=number, imported=None, engine={}, hardware={}, versions={}),
        summary={"data": "", "data_digest": "", "failed": 0},
        config={"mlflow": {"tags": {}}},
        value=lambda metric: values.get(metric.key),
        **{"status": "ok", "settings": {}, "checks": [], "tool": "llmbench", "is_paired": False, "path": ""},
    )
    return Night(str(number), [run])


def row(name: str, tries: int, truth_of: Callable[[int], np.ndarray], noise: Noise = normal) -> str:
    """`truth_of` takes a night between the 6th and the 25th, and gives the true throughput of every night."""
    outcomes = []
    for seed in range(tries):
        random = np.random.default_rng([seed, *name.encode()])
        truth = truth_of(first := int(random.integers(5, 25)))
        series = {key: (truth if key == KEYS[0] else 1) * np.exp(noise(random)) for key in KEYS}
        nights = [night(each, {key: float(series[key][each]) for key in KEYS}) for each in NIGHTS.tolist()]
        trend = find_trend(nights, KEYS, GATE)
        found = [each for each in trend.changes if each.metric == KEYS[0]]
        placed = [each for each in found if each.kind == "step" and abs(int(each.first_run) - first) <= 1]
        truth_pct, status = 100 * (truth[-1] / truth[0] - 1), trend_status(trend.gate)
        outcomes.append(
            (
                bool(trend.changes) if truth_pct == 0 else bool(found),
                bool(placed),
                any(each.low_pct <= truth_pct <= each.high_pct for each in found),
                status == GateStatus.PASSED,
                status == GateStatus.REGRESSION,
            )
        )
    return f"| {name} | {' | '.join(f'{fmean(each):.1%}' for each in zip(*outcomes, strict=True))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tries", type=int, default=300)
    tries = parser.parse_args().tries
    print(
        "| Series | Reports a change | Step within one night | Interval holds it | Gate passes | Gate fails |"
    )
    print("|---|--:|--:|--:|--:|--:|")
    for name, truth_of, noise in (
        ("no change", lambda _: np.ones(len(NIGHTS)), normal),
        ("10% step", lambda first: np.where(first > NIGHTS, 1, 0.9), normal),
        ("12% step on the last night", lambda _: np.where(NIGHTS < 29, 1, 0.88), normal),
        ("creep of 15% in all", lambda _: 1 - 0.15 * NIGHTS / 29, normal),
        ("no change, heavy tails", lambda _: np.ones(len(NIGHTS)), heavy_tailed),
        ("no change, lingering noise", lambda _: np.ones(len(NIGHTS)), lingering),
    ):
        print(row(name, tries, truth_of, noise), flush=True)


if __name__ == "__main__":
    main()
