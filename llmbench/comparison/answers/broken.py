"""Finds broken answers, which needs neither the same prompts nor greedy decoding."""

from collections.abc import Callable, Sequence
from statistics import fmean

from llmbench.comparison.answers.estimates import Finding, excess_z, means_by_question, percent
from llmbench.comparison.answers.pairs import question_of
from llmbench.core.records import Record

MIN_REPEATS = 3
MIN_LOOP_CHARS = 6
LONG_LOOP_CHARS = 300
# The test of all faults together gets most of the chance of a false alarm, and each kind alone gets a little.
ANY_FAULT_Z = 2.0
ONE_FAULT_Z = 2.6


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
    sides = [[(each, fault_of(each)) for each in side if each.status == "ok"] for side in (baseline, variant)]
    if not all(sides):
        return None
    tests: list[tuple[str, Callable[[Record, str | None], float], float]] = [
        (kind, lambda _, fault, kind=kind: fault == kind, ONE_FAULT_Z)  # type: ignore[misc]
        for kind in sorted({fault for _, fault in sides[1] if fault})
    ]
    tests.append(
        (tests[0][0] if len(tests) == 1 else "are broken", lambda _, fault: bool(fault), ANY_FAULT_Z)
    )
    if all(any(record.score is not None for record, _ in side) for side in sides):
        tests.append(
            ("miss their reference", lambda it, _: 0 if it.score is None else 1 - it.score, ONE_FAULT_Z)
        )
    found = []
    for wording, count, clear_z in tests:
        before, after = (
            means_by_question([((question_of(it), it.prompt_digest), count(it, fault)) for it, fault in side])
            for side in sides
        )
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
