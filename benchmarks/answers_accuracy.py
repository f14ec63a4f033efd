"""How often the verdict on answers is right, on simulated servers with a known truth. It takes about two minutes."""

import argparse
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from random import Random
from statistics import fmean

sys.path.insert(0, str(Path(__file__).parents[1]))

from llmbench.comparison.answers.estimates import difference
from tests.simulated_answers import Model, Writer, judge_probabilities, judge_texts

WRITERS = {
    "half equal": Writer(),
    "half equal, by prompt": Writer(is_uneven=True),
    "half equal, 2% loops": Writer(steadiness=0.72, loop_rate=0.02),
    "never equal": Writer(steadiness=0),
}


def texts(trials: int) -> None:
    print("| Baseline | Unchanged, 12 | Unchanged, 200 | A tenth broken | Broken, on other prompts |")
    for name, writer in WRITERS.items():
        broken = replace(writer, broken_rate=0.1)
        cases = [(writer, {"count": 12}), (writer, {}), (broken, {}), (broken, {"same_prompts": False})]
        shares = (
            fmean(
                judge_texts(writer, variant, seed, **options).decision == "changed" for seed in range(trials)
            )
            for variant, options in cases
        )
        print(f"| {name} |", *(f"{share:.1%} |" for share in shares), flush=True)


def probabilities(trials: int) -> None:
    print("\n| True shift | Questions | Intervals that hold it | Decisions |")
    baseline = Model(0.003)
    for noise in (0.003, 0.1, 0.25, 0.8):
        truth = judge_probabilities(baseline, Model(noise), 0, count=3000).token_shift_pct or 0
        for count in (8, 32):
            found = [judge_probabilities(baseline, Model(noise), seed, count) for seed in range(trials)]
            held = fmean(
                (it.token_shift_pct_low or 0) <= truth <= (it.token_shift_pct_high or 0) for it in found
            )
            decisions = Counter(each.decision for each in found).most_common()
            print(
                f"| {truth:.2f}% | {count} | {held:.1%} |",
                ", ".join(f"{n / trials:.0%} {it}" for it, n in decisions),
                "|",
            )


def scores(trials: int) -> None:
    print("\n| Questions | Lost | Gained | Intervals that hold the score's change |")
    for count, lost, gained in [(20, 0.1, 0), (200, 0.01, 0), (200, 0.05, 0.05), (200, 0.2, 0.05)]:
        random, held = Random(count), 0
        for _ in range(trials):
            draws = [random.random() for _ in range(count)]
            before = {at: float(draw < 0.6) for at, draw in enumerate(draws)}
            after = {at: float(lost <= draw < 0.6 + gained) for at, draw in enumerate(draws)}
            interval = difference(before, after)
            held += interval.low <= gained - lost <= interval.high
        print(f"| {count} | {lost:.0%} | {gained:.0%} | {held / trials:.1%} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    for table in (texts, probabilities, scores):
        table(parser.parse_args().trials)
