"""How close a predicted capacity comes to that of long runs, on scripted servers that share no code with the model.

python benchmarks/prediction_scripted.py --profiles 5
"""

import argparse
import sys
import tempfile
from contextlib import redirect_stderr
from dataclasses import replace
from io import StringIO
from pathlib import Path
from statistics import median
from typing import Any

sys.path.insert(0, str(Path(__file__).parent.parent))

import llmbench
from llmbench.config.slo import SloConfig
from tests.commands import blank_charts
from tests.predict.scripted_servers import lengths, profiled
from tests.queueing import Model
from tests.simulated_search import Case, true_capacity

TRUTH_REQUESTS = 40_000
SHORT = {"input_len": (40, 400), "output_len": (8, 32)}
LONG = {"input_len": (200, 2000), "output_len": (10, 60)}
TTFT = SloConfig(ttft_ms=500)
FAST = Model(slots=32, step_s=0.02, per_sequence_s=0.0004, prefill_s=4e-5, context_s=5e-7, jitter=0.05)

# Each has a guess at its capacity, which only sizes the long runs.
CASES = {
    "fixed slots": (Case(Model(slots=8, jitter=0.05), TTFT, SHORT), 4),
    "prefills first": (Case(replace(FAST, prefills_first=True), SloConfig(ttft_ms=500, tpot_ms=60), LONG), 6),
    "a knee": (
        Case(Model(slots=64, knee=12, per_sequence_s=0.004, jitter=0.05), SloConfig(tpot_ms=110), SHORT),
        8,
    ),
    "a KV limit": (Case(Model(slots=64, kv_tokens=4000, context_s=4e-6, jitter=0.05), TTFT, SHORT), 6),
    "a KV limit, long prompts": (Case(replace(FAST, kv_tokens=16_000), SloConfig(e2el_ms=3500), LONG), 6),
    "no limit in reach": (Case(Model(slots=4096, per_sequence_s=0.002), SloConfig(tpot_ms=120), SHORT), 7),
    "closed loop": (Case(replace(FAST, slots=256), SloConfig(tpot_ms=80), LONG, "concurrency"), 24),
    "speed wanders by 5%": (Case(Model(slots=16, wander=0.05), TTFT, SHORT), 8),
    "speed wanders by 30%": (Case(Model(slots=16, wander=0.3), TTFT, SHORT), 6),
    "a hidden slow replica": (Case(Model(slots=8, step_s=0.1), TTFT, SHORT), 2),
}


def predicted(name: str, seed: int) -> dict[str, Any] | None:
    """`capacity.json`, or None if the profile refuses the server."""
    case = CASES[name][0]
    servers = [replace(case.model, seed=seed)]
    servers += [Model(slots=8)] * ("replica" in name)
    profile, _ = profiled(servers, *lengths(*case.lengths.values(), seed=seed), seed=seed)
    if profile.refusal:
        return None
    with tempfile.TemporaryDirectory() as scratch, blank_charts(), redirect_stderr(StringIO()):
        profile.write(path := Path(scratch, "profile.json"))
        return llmbench.sweep(
            *("engine=predicted", f"engine.profile={path}", f"search={case.search}", f"seed={seed}"),
            *("workload=poisson", *(f"workload.{key}={list(ends)}" for key, ends in case.lengths.items())),
            *(f"slo.{limit}_ms={ms}" for limit, ms in case.slo.limits_ms.items()),
            *("mlflow.enabled=false", f"hydra.run.dir={scratch}/search"),
            quiet=True,
        ).capacity


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profiles", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--case", action="append", choices=CASES)
    options = parser.parse_args()
    print("| Server | Truth | Answered | Largest error | Range holds it | Median range |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in options.case or CASES:
        seeds = range(options.first_seed, options.first_seed + options.profiles)
        found = [each for seed in seeds if (each := predicted(name, seed)) and each["capacity"]]
        cells = ["", f"{len(found)} of {len(seeds)}", "", "", ""]
        if found:
            case, guess = CASES[name]
            duration_s = TRUTH_REQUESTS / (guess if case.search == "rate" else guess / 2)
            truth = true_capacity(case, max(guess // 2, 1), guess * 3, duration_s) * (1 + ("replica" in name))
            ends = [(each["capacity_low"], each["capacity_high"]) for each in found]
            cells[0] = f"{truth:.3g}"
            cells[2] = f"{max((each['capacity'] / truth - 1 for each in found), key=abs):+.1%}"
            cells[3] = f"{sum(low <= truth <= high for low, high in ends)} of {len(found)}"
            cells[4] = f"±{median((high - low) / 2 / truth for low, high in ends):.0%}"
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
