"""Compares the text of answers to the same prompts, against how much the baseline differs from itself."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from msgspec import Struct, structs

from llmbench.comparison.answers.estimates import (
    MIN_QUESTIONS,
    ByQuestion,
    Finding,
    difference,
    means_by_question,
    percent,
)
from llmbench.comparison.answers.pairs import Prompt, question_of
from llmbench.core.records import Record, ToolCall

MIN_OWN_AGREEMENT = 0.25  # a baseline that agrees with itself less than this would hide most changes
SUSPECT_SHARE = 0.85  # of the baseline's agreement with itself
SURPRISES = 3  # with no difference in N tokens, fewer than 3 in N would differ, at 95% confidence
MAX_EXAMPLES = 5
SHOWN_CHARS = 400
WORD = re.compile(r"\s*(?:[A-Za-z0-9]+|\S)")


def agreement(one: Record, other: Record) -> float | None:
    """1 for identical answers, and otherwise half of the share of the text that comes before the first difference.

    That share still tells two variants apart where answers are too long ever to be identical. None for two answers
    that show nothing, as when both spent all their tokens on reasoning.
    """
    first, second = _text(one), _text(other)
    if first == second:
        return 1.0 if first else None
    shared = _shared_length(first, second)
    shorter, longer = (one, other) if len(first) < len(second) else (other, one)
    was_allowed_less = shorter.finish_reason == "length" and 0 < (shorter.max_tokens or 0) < (
        longer.max_tokens or 0
    )
    if was_allowed_less and shared == min(len(first), len(second)):
        return 1.0 if shared else None
    return shared / max(len(first), len(second)) / 2


def _shared_length(first: Sequence[str], second: Sequence[str]) -> int:
    differences = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def _text(record: Record) -> str:
    if record.calls:
        record = structs.replace(
            record, calls=[ToolCall(each.name, _canonical(each.arguments)) for each in record.calls]
        )
    # A limit can cut a call, or a character, in two.
    text = (
        record.answer.removesuffix(")")
        if record.calls and record.finish_reason == "length"
        else record.answer
    )
    return text.rstrip("\ufffd").strip() or "".join(each.token for each in record.positions or ())


def _canonical(arguments: str) -> str:
    """Servers space and order a call's arguments each in their own way."""
    try:
        return json.dumps(json.loads(arguments), sort_keys=True)
    except (ValueError, RecursionError):
        return arguments


@dataclass(frozen=True)
class Agreement:
    prompts: Sequence[Prompt]
    across: dict[int, list[float]]
    """For each prompt, the agreement of each pair of the baseline's answer and the variant's."""
    within: dict[int, list[float]]
    """The same, for the pairs of the baseline's own answers."""

    @classmethod
    def measure(cls, prompts: Sequence[Prompt]) -> "Agreement | None":
        across = {at: found for at, each in enumerate(prompts) if (found := each.across(agreement))}
        within = {at: found for at in across if (found := prompts[at].within(agreement))}
        return cls(prompts, across, within) if across else None

    @property
    def identical_share(self) -> float:
        return _identical_share(self.across)

    @property
    def baseline_identical_share(self) -> float | None:
        return _identical_share(self.within) if self.within else None

    @property
    def has_floor(self) -> bool:
        return len(self.within) >= MIN_QUESTIONS

    def judge(self, margin: float, flip_rate: float = 0.0) -> Finding:
        """The answers changed if they agree with the baseline's by `margin` less than its own do.

        `flip_rate` is how many tokens in one may differ for a cause that is known to be within the margin.
        """
        count, across = len(self.across), _means(self.across)
        if self.identical_share == 1:
            is_enough = count >= MIN_QUESTIONS and sum(map(self._tokens, across)) * margin >= SURPRISES
            evidence = (
                f"the answers to all {count:,} prompts are identical"
                if count > 1
                else "one answer is identical"
            )
            return (
                Finding("same", evidence)
                if is_enough
                else Finding("undecided", f"{evidence}, which is too little text")
            )
        evidence = f"{percent(self.identical_share)} of the answers to {count:,} prompts equal the baseline's"
        if not self.has_floor:
            if difference(dict.fromkeys(across, 1 - margin), across).low > 0:
                return Finding("same", evidence)
            if self._is_below_neighbours(margin, flip_rate):
                return Finding(
                    "changed", f"{evidence}, which itself changes less even when its prompts are marked anew"
                )
            remedy = "Use verdict=paired, which asks the baseline twice"
            return Finding(
                "undecided",
                f"{evidence}, and nothing shows how much the baseline differs from itself. {remedy}",
            )
        evidence += f", against {percent(_identical_share(self.within))} between two runs of the baseline"
        within = _means(self.within)
        least = {at: (1 - margin) * each for at, each in within.items()}
        excused = self._after_flips({at: each - margin for at, each in within.items()}, flip_rate)
        if difference(excused, across, unseen=0).high < 0:
            return Finding("changed", evidence)
        if fmean(within.values()) < MIN_OWN_AGREEMENT:
            return Finding(
                "undecided", f"{evidence}, so the baseline varies too much for its text to show a change"
            )
        if difference(least, across).low > 0:
            return Finding("same", evidence)
        is_suspect = fmean(across.values()) < SUSPECT_SHARE * fmean(excused.values())
        return Finding(
            "undecided", f"{evidence}, and more prompts are needed to tell these apart", is_suspect
        )

    def is_far_below(self, flip_rate: float) -> bool:
        """Whether the agreement is clearly under half of what a deterministic server would show."""
        across = _means(self.across)
        return difference(self._after_flips(dict.fromkeys(across, 0.5), flip_rate), across).high < 0

    def _is_below_neighbours(self, margin: float, flip_rate: float) -> bool:
        """The baseline agrees with itself at least as well as its answers behind two different marks do."""
        loose = {
            at: found - margin
            for at in self.across
            if (other := self.prompts[at].neighbour)
            and (found := agreement(self.prompts[at].baseline[0], other)) is not None
        }
        least, across = (
            means_by_question([(question_of(self.prompts[at].baseline[0]), side[at]) for at in loose])
            for side in (self._after_flips(loose, flip_rate), _means(self.across))
        )
        is_telling = len(least) >= MIN_QUESTIONS and fmean(loose.values()) >= MIN_OWN_AGREEMENT
        return is_telling and difference(least, across, unseen=0).high < 0

    def _after_flips(self, agreements: ByQuestion, flip_rate: float) -> ByQuestion:
        return {at: each * max(1 - flip_rate, 0) ** self._tokens(at) for at, each in agreements.items()}

    def _tokens(self, at: int) -> int:
        return self.prompts[at].baseline[0].output_tokens or 1


def _means(by_prompt: dict[int, list[float]]) -> ByQuestion:
    return {at: fmean(each) for at, each in by_prompt.items()}


def _identical_share(by_prompt: dict[int, list[float]]) -> float:
    return fmean(each.count(1.0) / len(each) for each in by_prompt.values())


class Example(Struct):
    """Two answers to one prompt, cut to the part around their first difference."""

    prompt: str | None
    """None for a synthetic prompt."""
    shared: str
    """The text with which both answers begin."""
    baseline: tuple[str, str]
    """The first different token, and the text after it. A word stands in where the server's tokens are unknown."""
    variant: tuple[str, str]


def most_changed(agreements: Sequence[Agreement]) -> list[Example]:
    """A prompt on which the baseline differs from itself too is less of a change."""
    losses = [
        (fmean(each.within.get(at, [1.0])) - min(found), each.prompts[at])
        for each in agreements
        for at, found in each.across.items()
        if min(found) < 1
    ]
    examples: dict[object, Example] = {}
    for _, prompt in sorted(losses, key=lambda loss: -loss[0]):
        pairs = prompt.across(lambda *pair: None if (found := agreement(*pair)) is None else (found, pair))
        one, other = min(pairs, key=lambda each: each[0])[1]
        examples.setdefault(one.prompt or one.prompt_digest, _example(one, other))
        if len(examples) == MAX_EXAMPLES:
            break
    return list(examples.values())


def _example(one: Record, other: Record) -> Example:
    first, second = ([position.token for position in each.positions or ()] for each in (one, other))
    if not (first and second):
        first, second = WORD.findall(_text(one)), WORD.findall(_text(other))
    at = _shared_length(first, second)
    before, after = (
        ("".join(each[at : at + 1]), _start("".join(each[at + 1 :]))) for each in (first, second)
    )
    return Example(one.prompt and _start(one.prompt), _start("".join(first[:at])[::-1])[::-1], before, after)


def _start(text: str) -> str:
    return text if len(text) <= SHOWN_CHARS else f"{text[:SHOWN_CHARS]}…"
