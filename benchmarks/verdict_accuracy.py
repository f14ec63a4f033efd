"""How often a paired comparison's final interval holds the truth, and how often its decision is wrong.

Each try is a whole seeded comparison in simulated time, on the batching server of tests/queueing.py, whose speed
wanders by 10% over about 20 s. The truth is what long whole runs of the same server give.

    python benchmarks/verdict_accuracy.py --tries 100
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.simulated_pairing import QUICK, Scenario, compare_in_simulation, holds

TRUTH_S = 8000
SLOW = replace(QUICK, step_s=0.033)
DRIFTING = replace(QUICK, wander=0.05)
CAPACITY = 8 / (24 * (0.012 + 8 * 0.001) + 8 * 64 * 0.00005)  # of QUICK, in requests a second


def costing(cost: float, model=QUICK, **options) -> Scenario:
    return Scenario(replace(model, penalty_cost=cost), **options)


def open_loop(cost: float, share: float, **options) -> Scenario:
    options = {"metric": "median_e2el_ms"} | options
    return costing(cost, concurrency=None, rate=share * CAPACITY, **options)


SCENARIOS = {
    "closed, no cost": costing(0),
    "closed, 8% cost": costing(0.08),
    "closed, cost at the margin": costing(0.031),
    "closed, 1 s requests, no cost": costing(0, SLOW),
    "closed, mixed lengths, no cost": costing(0, output_len=(8, 40)),
    "closed, queueing, no cost": costing(0, concurrency=12),
    "closed, queueing, p95 TTFT": costing(0.08, concurrency=12, output_len=(8, 40), metric="p95_ttft_ms"),
    "closed, gain only in small batches": Scenario(
        output_len=(8, 40), servers="together", variant=(("step_s", 0.004), ("per_sequence_s", 0.002))
    ),
    "two servers that drift apart, 5% cost": costing(0.05, servers="apart"),
    "two servers that drift slowly apart": costing(
        0, replace(QUICK, wander=0.03, wander_s=60), servers="apart"
    ),
    "two servers that drift apart over 2 minutes, 1 s requests": costing(
        0, replace(SLOW, wander=0.05, wander_s=120), servers="apart"
    ),
    "two servers that each drift by 5%, for 600 s": costing(0, DRIFTING, servers="apart", budget_s=600),
    "two servers on one machine, 8% cost": costing(0.08, servers="together"),
    "open at 40%, no cost": open_loop(0, 0.4),
    "open at 40%, 8% cost": open_loop(0.08, 0.4),
    "open at 70%, 5% cost": open_loop(0.05, 0.7),
    "open at 85%, no cost": open_loop(0, 0.85),
    "open at 85%, 2% cost": open_loop(0.02, 0.85),
    "open at 85%, 8% cost": open_loop(0.08, 0.85),
    "open at 85%, 5% cost, p95 TTFT": open_loop(0.05, 0.85, metric="p95_ttft_ms"),
    "gate, open at 40%, no cost": open_loop(0, 0.4, is_gate=True),
    "gate, two servers that each drift by 5%, for 600 s": costing(
        0, DRIFTING, servers="apart", budget_s=600, is_gate=True
    ),
}


def truth_of(scenario: Scenario) -> float:
    return scenario.true_change_pct(TRUTH_S if scenario.rate else TRUTH_S / 10)


def row(name: str, truth_pct: float, results: list) -> str:
    changes, right = [change for change, _ in results], SCENARIOS[name].true_decision(truth_pct)
    shares = (
        fmean(holds(each, truth_pct) for each in changes),
        fmean(each.decision != "undecided" for each in changes),
        fmean(each.decision not in (right, "undecided") for each in changes),
        fmean(each.no_worse for each in changes),
    )
    widths = [
        float("inf") if each.high_pct is None else (each.high_pct - each.low_pct) / 2 for each in changes
    ]
    cells = [f"{truth_pct:+.1f}%", *(f"{share:.0%}" for share in shares), f"±{median(widths):.1f}%"]
    return f"| {name} | {' | '.join(cells)} | {median(load_s for _, load_s in results):.0f} s |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tries", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="of the first try")
    parser.add_argument("--only", default="", help="run the scenarios whose name starts with this")
    options = parser.parse_args()
    print(
        "| Scenario | Truth | Interval holds it | Decided | Wrong | Passes | Median half-width | Median load |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for name, scenario in SCENARIOS.items():
        if name.startswith(options.only):
            results = [compare_in_simulation(scenario, options.seed + each) for each in range(options.tries)]
            print(row(name, truth_of(scenario), results), flush=True)


if __name__ == "__main__":
    main()
