"""Matches two sides' answers by their prompts."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import combinations, pairwise, product
from typing import TypeVar

from llmbench.core.records import Record

MAX_REPEATS = 4  # of one prompt on one side; the pairs grow with its square

Value = TypeVar("Value")


@dataclass(frozen=True)
class Prompt:
    """The completed answers to one prompt that both sides were sent."""

    baseline: list[Record]
    variant: list[Record]
    neighbour: Record | None = None
    """The baseline's answer to the same question behind another mark."""

    def across(self, measure: Callable[[Record, Record], Value | None]) -> list[Value]:
        """Measures each answer of the baseline against each of the variant."""
        return _measured(product(self.baseline, self.variant), measure)

    def within(self, measure: Callable[[Record, Record], Value | None]) -> list[Value]:
        """Measures the baseline's answers against each other."""
        return _measured(combinations(self.baseline, 2), measure)


def match(baseline: Iterable[Record], variant: Iterable[Record]) -> list[Prompt]:
    before, after = _by_prompt(baseline), _by_prompt(variant)
    versions: dict[str, list[Record]] = {}
    for first, *_ in before.values():
        versions.setdefault(question_of(first), []).append(first)
    neighbours = {
        one.prompt_digest: other
        for each in versions.values()
        if len(each) > 1
        for one, other in pairwise([*each, each[0]])
    }
    return [
        Prompt(answers, after[digest], neighbours.get(digest))
        for digest, answers in before.items()
        if digest in after
    ]


def question_of(record: Record) -> str:
    """A request's id, without the `@ROUND.LAP` that a paired sweep adds to its conversation."""
    if record.round is None or record.conversation is None:
        return record.id
    return f"{record.conversation.rpartition('@')[0]}/{record.turn}"


def has_saved_output(record: Record) -> bool:
    """An imported or private run may have no text, and the first releases saved no tool calls."""
    is_whole = record.status == "ok" and bool(record.calls or not record.tool_calls)
    return is_whole and (record.text is not None or bool(record.vectors or record.ranking))


def _by_prompt(records: Iterable[Record]) -> dict[str, list[Record]]:
    found: dict[str, list[Record]] = {}
    for record in records:
        if record.prompt_digest and has_saved_output(record):
            found.setdefault(record.prompt_digest, []).append(record)
    # Repeats are taken from all over, since those of one run or one launch agree more than others do.
    return {digest: each[:: -(-len(each) // MAX_REPEATS)] for digest, each in found.items()}


def _measured(
    pairs: Iterable[tuple[Record, Record]], measure: Callable[[Record, Record], Value | None]
) -> list[Value]:
    return [value for pair in pairs if (value := measure(*pair)) is not None]
