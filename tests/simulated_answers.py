"""Made-up servers whose answers have a known truth, for the tests and for benchmarks/answers_accuracy.py."""

from dataclasses import dataclass
from itertools import islice
from random import Random

import numpy as np

from llmbench.comparison.answers.verdict import Answers, judge_answers
from llmbench.core.records import Position, Record

WORDS = 12
VOCABULARY = 40
LISTED = 10


def answer(prompt, text, **fields):
    values = {
        "status": "ok",
        "prompt": f"Question {prompt}",
        "prompt_digest": f"#{prompt}",
        "output_tokens": WORDS,
    }
    return Record(f"{prompt}/0", **values | {"text": text} | fields)


def sentence(*seeds):
    random = Random(repr(seeds))
    return " ".join(f"w{random.randrange(1000)}" for _ in range(WORDS))


@dataclass(frozen=True)
class Writer:
    """Gives each prompt its usual answer with probability `steadiness`, and else strays from it at a random word."""

    steadiness: float = 0.5**0.5  # two runs then agree on half of their answers
    is_uneven: bool = False
    """Some prompts are steady and the others are not, with the same share of equal answers in all."""
    loop_rate: float = 0.0
    broken_rate: float = 0.0
    replaced_rate: float = 0.0

    def write(self, prompt, random):
        chance = random.random()
        if chance < self.broken_rate:
            return random.choice(["", " \n", "! " * WORDS, sentence(prompt)[:20] + " and so on" * WORDS])
        if chance < self.replaced_rate:
            return sentence(prompt, "replaced")
        if random.random() < self.loop_rate:
            return "the " * WORDS
        usual = sentence(prompt).split()
        if random.random() >= (prompt % 2 if self.is_uneven else self.steadiness):
            at = random.randrange(WORDS)
            usual[at:] = sentence(random.random()).split()[at:]
        return " ".join(usual)

    def answer(self, prompt, random):
        return answer(prompt, self.write(prompt, random))

    def answers(self, prompts, random, repeats=1):
        return [self.answer(prompt, random) for _ in range(repeats) for prompt in prompts]


def judge_texts(baseline, variant, seed, count=200, repeats=(2, 1), same_prompts=True):
    random = Random(seed)
    before = baseline.answers(range(count), random, repeats[0])
    after = variant.answers(range(count) if same_prompts else range(count, 2 * count), random, repeats[1])
    return judge_answers(Answers(before), Answers(after), 5.0)


@dataclass(frozen=True)
class Model:
    """Decodes greedily from random logits, which each run disturbs by normal noise."""

    noise: float
    spread: float = 0.5
    """How much the noise differs between prompts, as a standard deviation of its logarithm."""

    def answer(self, prompt, random):
        own = np.random.default_rng(prompt)
        logits = own.gumbel(size=(24, VOCABULARY)) * own.uniform(1, 4, size=(24, 1))
        logits += random.normal(size=logits.shape) * self.noise * np.exp(self.spread * own.normal())
        weights = np.exp(logits - logits.max(1, keepdims=True))
        ranked = np.argsort(-weights)[:, :LISTED]
        shares = np.take_along_axis(weights / weights.sum(1, keepdims=True), ranked, 1)
        positions = [
            Position(
                f" t{tokens[0]}", {f" t{token}": share for token, share in zip(tokens, row, strict=True)}
            )
            for tokens, row in zip(ranked.tolist(), shares.tolist(), strict=True)
        ]
        return answer(
            prompt, "".join(each.token for each in positions), positions=positions, output_tokens=24
        )


def judge_in_batches(answer_before, answer_after, seed, sizes=(6, 6, 12, 24, 48)):
    """Asks as a paired sweep does, until the verdict needs no more. Each side is a function of a prompt's number."""
    before, after, numbers = [], [], iter(range(1000 * seed, 1000 * seed + 1000))
    verdict = None
    for size in sizes:
        prompts = list(islice(numbers, size))
        is_repeated = not (before and before[0].positions) or verdict.is_suspect
        before += map(answer_before, prompts * (1 + is_repeated))
        after += map(answer_after, prompts)
        if not (verdict := judge_answers(Answers(asked=before), Answers(asked=after), 5.0)).needs_questions:
            break
    return verdict


def judge_probabilities(baseline, variant, seed, count=16):
    random = np.random.default_rng([seed, count])
    prompts = random.integers(1 << 60, size=count).tolist()
    before = [baseline.answer(prompt, random) for prompt in prompts * 2]
    after = [variant.answer(prompt, random) for prompt in prompts]
    return judge_answers(Answers(asked=before), Answers(asked=after), 5.0)
