"""Faster means the same work in less time. These are the signs that two sides did not do the same work.

Each sign is judged against the other side, and not against the request. So a server that can't force a length, or
whose chat template is shorter, is not at fault.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import permutations

import numpy as np

from llmbench.comparison.changes import Bar, Failures
from llmbench.comparison.variants import Repeats, SavedRun
from llmbench.core.checks import Check
from llmbench.measure.checks.counts import CUT_PROMPT_SHARE, cut_answers, due_output_tokens
from llmbench.measure.checks.server import TEMPLATE_TOKENS
from llmbench.measure.table import Floats, Mask, RequestTable

CLEAR_Z = 3.3
MATERIAL_SHARE = 0.01  # of the requests
SERVED_SHARE = 0.9  # of the tokens that the other side served


@dataclass(frozen=True)
class Work:
    """Totals over one side's completed requests."""

    requests: int
    blanks: int
    cut_answers: int
    forced_tokens: float
    """The output that was forced, or that replies said they had reached."""
    forced_tokens_served: float
    mean_prompt_tokens: float
    mean_least_prompt_tokens: float
    """A lower bound from the words sent, which shows whether the sides were sent the same."""
    has_exact_prompts: bool
    """The prompts had exact lengths and no template, so nothing but a cut can shorten them."""

    @classmethod
    def of(cls, side: Repeats) -> "Work":
        def total(read: Callable[[RequestTable, SavedRun], Floats | Mask]) -> float:
            return sum(
                float(np.nansum(read(run.analysis.table, run)[run.analysis.table.ok])) for run in side.runs
            )

        def mean(column: str) -> float:
            known = total(lambda table, _: np.isfinite(table[column]))
            return total(lambda table, _: table[column]) / known if known else math.nan

        def due(table: RequestTable, run: SavedRun) -> Floats:
            return due_output_tokens(table, forces_length=run.provenance.forces_length)

        return cls(
            requests=int(total(lambda table, _: table.ok)),
            blanks=int(total(lambda table, _: table["blank"])),
            cut_answers=int(total(lambda table, run: cut_answers(table, run.provenance))),
            forced_tokens=total(due),
            forced_tokens_served=total(
                lambda table, run: np.minimum(table["output_tokens"], due(table, run))
            ),
            mean_prompt_tokens=mean("prompt_tokens"),
            mean_least_prompt_tokens=mean("least_prompt_tokens"),
            has_exact_prompts=not total(
                lambda table, _: (
                    np.isnan(table["asked_prompt_tokens"]) | ~table.has("endpoint", "completions")
                )
            ),
        )


def unequal_work(baseline: Repeats, variant: Repeats) -> Iterator[Bar]:
    """The baseline is judged too: a variant can't be called a regression from one that did less work."""
    for (side, work), (other, other_work) in permutations(
        [(each, Work.of(each)) for each in (baseline, variant)]
    ):
        for name, find in SIGNS.items():
            if work.requests and other_work.requests and (evidence := find(work, other_work)):
                yield Bar(Check(name, f"{side.label} {evidence} for {other.label}."), side is baseline)


def _shorter_answers(own: Work, other: Work) -> str | None:
    if not own.forced_tokens:
        return None
    share = own.forced_tokens_served / own.forced_tokens
    other_share = other.forced_tokens_served / other.forced_tokens if other.forced_tokens else 1.0
    cuts_more = _is_clearly_more((own.cut_answers, own.requests), (other.cut_answers, other.requests))
    if not cuts_more and (share >= SERVED_SHARE * other_share or not own.cut_answers):
        return None
    return (
        f"cut {own.cut_answers:,} of its {own.requests:,} answers short, and served {share:.0%} of the output that was "
        f"asked for, against {other_share:.0%}"
    )


def _shorter_prompts(own: Work, other: Work) -> str | None:
    sent_share = own.mean_least_prompt_tokens / (other.mean_least_prompt_tokens or math.nan)
    expected = other.mean_prompt_tokens * (sent_share if sent_share < 1 else 1)
    is_exact = own.has_exact_prompts and other.has_exact_prompts
    least = SERVED_SHARE * expected - 1 if is_exact else CUT_PROMPT_SHARE * expected - TEMPLATE_TOKENS
    if not own.mean_prompt_tokens < least:
        return None
    return f"served prompts of {own.mean_prompt_tokens:,.0f} tokens on average, against {expected:,.0f}"


def _more_blanks(own: Work, other: Work) -> str | None:
    # Fresh random prompts give a healthy model a blank now and then, so a few prove nothing.
    counts = Failures((other.blanks, other.requests), (own.blanks, own.requests))
    is_plain = not other.blanks and own.blanks >= min(5, own.requests / 2)
    if not (is_plain or counts.z > CLEAR_Z):
        return None
    return f"gave a blank answer to {own.blanks:,} of {own.requests:,} requests, against {other.blanks:,}"


def _is_clearly_more(own: tuple[int, int], other: tuple[int, int]) -> bool:
    """Each is a count and the requests that it is out of."""
    counts = Failures(other, own)
    return counts.rates[1] > counts.rates[0] + MATERIAL_SHARE and (not other[0] or counts.z > CLEAR_Z)


SIGNS: dict[str, Callable[[Work, Work], str | None]] = {
    "shorter_answers": _shorter_answers,
    "shorter_prompts": _shorter_prompts,
    "more_blanks": _more_blanks,
}
