"""Finds broken answers, which needs neither the same prompts nor greedy decoding."""

from collections.abc import Sequence
from statistics import fmean

from llmbench.comparison.answers.estimates import ByQuestion, Finding, excess_z, means_by_question, percent
from llmbench.comparison.answers.pairs import has_saved_output, question_of
from llmbench.core.records import Record

MIN_REPEATS = 3
MIN_LOOP_CHARS = 6
LONG_LOOP_CHARS = 300
# The test of all faults together gets most of the chance of a false alarm, and each kind alone gets a little.
ANY_FAULT_Z = 2.0
ONE_FAULT_Z = 2.6
# However few the prompts are, this many broken answers, at this rate, are no chance if the baseline has none.
PLAIN_COUNT, PLAIN_RATE = 4, 0.25


def is_loop(text: str) -> bool:
    """Whether one piece is repeated throughout the text, its second half or its last few hundred characters."""
    text = text.strip()
    return any(map(_is_periodic, (text, text[len(text) // 2 :], text[-LONG_LOOP_CHARS:])))


def _is_periodic(text: str) -> bool:
    longest = len(text) // MIN_REPEATS
    period = text.find(text[: len(text) - longest], 1)
    return len(text) >= MIN_LOOP_CHARS and period > 0 and text[period:] == text[:-period]


def fault_of(record: Record) -> str | None:
    if record.text is None:  # embeddings and rankings have none
        return None
    if not record.answer.strip():
        return "are blank"
    if any(map(is_loop, (record.text, *(each.arguments for each in record.calls or ())))):
        return "are loops"
    return "break their schema or call a wrong tool" if record.valid is False else None


def find_broken(baseline: Sequence[Record], variant: Sequence[Record], margin: float) -> Finding | None:
    """None unless clearly more of the variant's answers are broken. Healthy models loop too, on random tokens."""
    sides = [list(filter(has_saved_output, side)) for side in (baseline, variant)]
    if not all(sides):
        return None
    faults = [list(map(fault_of, side)) for side in sides]
    kinds, count = sorted(set(filter(None, faults[1]))), sum(map(bool, faults[1]))
    is_plain = not any(faults[0]) and count >= max(PLAIN_COUNT, PLAIN_RATE * len(faults[1]))
    # Each test has its wording, a value for each answer of each side, and the z above which it is clear.
    tests: list[tuple[str, list[list[float]], float]] = [
        (kind, [[fault == kind for fault in side] for side in faults], ONE_FAULT_Z) for kind in kinds
    ]
    of_any = [[float(bool(fault)) for fault in side] for side in faults]
    tests.append((kinds[0] if len(kinds) == 1 else "are broken", of_any, 0 if is_plain else ANY_FAULT_Z))
    if all(any(each.score is not None for each in side) for side in sides):
        misses = [[0 if each.score is None else 1 - each.score for each in side] for side in sides]
        tests.append(("miss their reference", misses, ONE_FAULT_Z))
    found = []
    for wording, values, clear_z in tests:
        before, after = map(_by_prompt, sides, values)
        if excess_z(before, after) > clear_z:
            own, rate = fmean(before.values()), fmean(after.values())
            found.append(
                (
                    rate - own,
                    f"{percent(rate)} of its answers {wording}, against {percent(own)} of the baseline's",
                )
            )
    if not found:
        return None
    excess, evidence = max(found)
    if excess > margin:
        return Finding("changed", evidence)
    return Finding(
        "undecided", f"{evidence}, which is clearly more, but within the margin of {100 * margin:g}%"
    )


def _by_prompt(records: Sequence[Record], values: Sequence[float]) -> ByQuestion:
    prompts = ((question_of(each), each.prompt_digest) for each in records)
    return means_by_question(list(zip(prompts, values, strict=True)))
