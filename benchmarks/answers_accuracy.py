"""How often the verdict on answers is right, on simulated servers with a known truth. It takes about two minutes."""

import argparse
import sys
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from random import Random
from statistics import fmean

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from llmbench.comparison.answers.estimates import difference
from llmbench.comparison.answers.score import LOOKS
from llmbench.comparison.intervals import ALPHA
from tests.simulated_answers import Model, Writer, judge_in_batches, judge_probabilities, judge_texts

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


def asked_texts(trials: int) -> None:
    print("\n| Baseline, asked in batches | Unchanged | Half replaced |")
    for name, writer in WRITERS.items():
        random, shares = Random(0), []
        for variant in (writer, replace(writer, replaced_rate=0.5)):
            sides = [partial(each.answer, random=random) for each in (writer, variant)]
            shares.append(
                fmean(judge_in_batches(*sides, seed).decision == "changed" for seed in range(trials))
            )
        print(f"| {name} |", *(f"{share:.1%} |" for share in shares), flush=True)


def probabilities(trials: int) -> None:
    print("\n| True shift | Intervals that hold it, from 6 questions | When the asking stops | Decisions |")
    baseline, random = Model(0.003), np.random.default_rng(0)
    for noise in (0.003, 0.1, 0.25, 0.8):
        truth = judge_probabilities(baseline, Model(noise), 0, count=2000).token_shift_pct or 0
        sides = [partial(each.answer, random=random) for each in (baseline, Model(noise))]
        first = [judge_probabilities(baseline, Model(noise), seed, 6) for seed in range(trials)]
        last = [judge_in_batches(*sides, seed) for seed in range(trials)]
        held = (
            fmean(it.token_shift_pct_low <= truth <= it.token_shift_pct_high for it in each)
            for each in (first, last)
        )
        decisions = Counter(each.decision for each in last).most_common()
        shares = ", ".join(f"{count / trials:.0%} {decision}" for decision, count in decisions)
        print(f"| {truth:.2f}% |", *(f"{each:.1%} |" for each in held), shares, "|", flush=True)


def scores(trials: int) -> None:
    print(
        "\n| Questions | Lost | Gained | Intervals that hold the score's change | At every look of a sweep |"
    )
    for count, lost, gained in [(20, 0.1, 0), (200, 0.01, 0), (200, 0.05, 0.05), (200, 0.2, 0.05)]:
        random, held, always = Random(count), 0, 0
        for _ in range(trials):
            draws = [random.random() for _ in range(count)]
            before = {at: float(draw < 0.6) for at, draw in enumerate(draws)}
            after = {at: float(lost <= draw < 0.6 + gained) for at, draw in enumerate(draws)}
            interval = difference(before, after)
            held += interval.low <= gained - lost <= interval.high
            sizes = {round(count / 1.15**look) for look in range(30)} - {0}
            looks = (
                difference(*(dict(islice(side.items(), size)) for side in (before, after)), ALPHA / LOOKS)
                for size in sizes
            )
            always += all(each.low <= gained - lost <= each.high for each in looks)
        print(f"| {count} | {lost:.0%} | {gained:.0%} | {held / trials:.1%} | {always / trials:.1%} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    for table in (texts, asked_texts, probabilities, scores):
        table(parser.parse_args().trials)
