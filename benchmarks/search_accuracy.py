"""How close the capacity search comes to the truth, on simulated servers whose capacity long runs give.

python benchmarks/search_accuracy.py --searches 100
"""

import argparse
import sys
from pathlib import Path
from statistics import fmean, median

sys.path.insert(0, str(Path(__file__).parent.parent))

from llmbench.config.slo import SloConfig
from tests.queueing import Model
from tests.simulated_search import Case, run_search, true_capacity

STARTS = (1, 0.05, 8, 300)
TRUTH_REQUESTS = 100_000
WIDE = Model(slots=32, per_sequence_s=0.0003)
VARIED = {"input_len": (16, 512), "output_len": (2, 30)}
TTFT = SloConfig(ttft_ms=500)

# Each has a guess at its capacity, which only sizes the long runs.
CASES = {
    "32 slots": (Case(WIDE, TTFT), 26),
    "8 slots": (Case(Model(), TTFT), 6),
    "4 slots": (Case(Model(slots=4), SloConfig(ttft_ms=1000)), 3),
    "varied lengths": (Case(Model(slots=16), TTFT, VARIED), 8),
    "loose limit": (Case(WIDE, SloConfig(ttft_ms=10_000)), 30),
    "TPOT limit": (Case(Model(slots=256, per_sequence_s=0.002), SloConfig(tpot_ms=100)), 12),
    "no slot limit": (Case(Model(slots=256, per_sequence_s=0.002), TTFT), 18),
    "one fast slot": (Case(Model(1, 0.04, 0, 0), TTFT, {"output_len": 1}), 22),
    "preemption": (Case(Model(slots=64, kv_tokens=3000), SloConfig(e2el_ms=2500), VARIED), 6),
    "bursty arrivals": (Case(WIDE, TTFT, burstiness=0.3), 19),
    "3% always fail": (Case(WIDE, TTFT, failure_share=0.03), 24),
    "99% attainment": (Case(WIDE, SloConfig(ttft_ms=500, attainment=0.99)), 25),
    "wandering speed": (Case(Model(slots=32, per_sequence_s=0.0003, wander=0.1), TTFT), 23),
    "slowly wandering": (Case(Model(slots=16, wander=0.07, wander_s=45), TTFT, VARIED), 8),
    "wandering, TPOT limit": (
        Case(Model(slots=256, per_sequence_s=0.002, wander=0.12, wander_s=10), SloConfig(tpot_ms=110)),
        9,
    ),
    "concurrency, slots": (Case(Model(), TTFT, search="concurrency"), 8),
    "concurrency, loose limit": (Case(Model(), SloConfig(ttft_ms=20_000), search="concurrency"), 160),
    "concurrency, TPOT": (Case(Model(slots=256), SloConfig(tpot_ms=110), VARIED, "concurrency"), 20),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--searches", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--budget-s", type=float)
    parser.add_argument("--case", action="append", choices=CASES)
    options = parser.parse_args()
    print(
        "| Server | Truth | Interval holds it | Within 10% | Median error | Median width | Longest (s) | No sizing |"
    )
    print("|---|---|---|---|---|---|---|---|")
    for name in options.case or CASES:
        case, guess = CASES[name]
        truth = true_capacity(case, max(guess // 2, 1), guess * 2, TRUTH_REQUESTS / guess)
        seeds = range(options.first_seed, options.first_seed + options.searches)
        found = [run_search(case, seed, start=STARTS[seed % 4], budget_s=options.budget_s) for seed in seeds]
        ends = [(each.capacity_low, each.capacity_high or float("inf")) for each in found]
        errors = [(each.capacity or 0) / truth - 1 for each in found]
        print(
            f"| {name} | {truth:.3g} | {fmean(low <= truth <= high for low, high in ends):.0%} "
            f"| {fmean(abs(each) <= 0.1 for each in errors):.0%} | {median(errors):+.1%} "
            f"| {median((high - low) / truth for low, high in ends):.0%} "
            f"| {max(sum(probe.took_s for probe in each.probes) for each in found):.0f} "
            f"| {fmean(bool(each.obstacles) for each in found):.0%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
