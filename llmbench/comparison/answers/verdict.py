"""Joins what the probabilities, the texts and the broken answers show into one decision."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from llmbench.comparison.answers.broken import find_broken
from llmbench.comparison.answers.estimates import Decision, Finding
from llmbench.comparison.answers.pairs import match
from llmbench.comparison.answers.shift import (
    Shift,
    have_one_tokenizer,
    rank_distances,
    token_distances,
    vector_distances,
)
from llmbench.comparison.answers.texts import Agreement, Example, most_changed
from llmbench.core.records import Record

# Greedy answers part at one to two times the token shift (benchmarks/answers.md). The rest is room for error.
FLIPS_PER_SHIFT = 5
HEADLINES: dict[Decision, str] = {
    "same": "its answers are the same",
    "changed": "its answers changed",
    "undecided": "it is undecided whether its answers changed",
    "unknown": "it is unknown whether its answers changed",
}
NO_EVIDENCE = Finding("unknown", "the two sides have no answers to the same prompts")
UNEXPLAINED = "but the timed answers differ by much more, and nothing shows how much the baseline's do"


class AnswersVerdict(Struct, kw_only=True):
    variant: str
    decision: Decision
    evidence: str
    """What the decision rests on, or why there is none."""
    margin_pct: float
    expect: str = "same"
    """`same` or `different`."""
    is_gated: bool = False
    """The gate names the answers, so only `same` passes it."""
    identical_share: float | None = None
    baseline_identical_share: float | None = None
    """The share of the baseline's answers that equal its own other answers to the same prompt."""
    token_shift_pct: float | None = None
    token_shift_pct_low: float | None = None
    token_shift_pct_high: float | None = None
    baseline_token_shift_pct: float | None = None
    examples: list[Example] = []
    baseline_variant: str = ""

    @property
    def fails(self) -> bool:
        return self.decision == "changed" and (self.expect == "same" or self.is_gated)

    @property
    def clause(self) -> str:
        """Follows the variant's name and speed in a headline."""
        is_intended = self.decision == "changed" and not self.fails
        return f"{HEADLINES[self.decision]}{', as expected' * is_intended}: {self.evidence}"

    @property
    def remedy(self) -> str:
        if self.is_gated:
            return (
                f"To accept this, give token_shift_pct a wider margin than {self.margin_pct:g} in the gate."
            )
        return f"To accept this, widen answers.margin_pct from {self.margin_pct:g}, or set answers.expect=different."


@dataclass(frozen=True)
class Answers:
    """What one side answered."""

    timed: Sequence[Record] = ()
    probed: Sequence[Record] = ()
    """The short greedy answers that a paired sweep asked for between its blocks."""


@dataclass(frozen=True)
class Circumstances:
    """What the two sides' configs say about their answers."""

    have_one_workload: bool = True
    are_greedy: bool = True
    blind_spots: list[str] = field(default_factory=list)
    """Each says why the probed answers may miss a change that the timed ones have."""


def judge_answers(
    baseline: Answers, variant: Answers, margin_pct: float, circumstances: Circumstances | None = None
) -> AnswersVerdict:
    circumstances, margin = circumstances or Circumstances(), margin_pct / 100
    timed_prompts, probed_prompts = (
        match(baseline.timed, variant.timed),
        match(baseline.probed, variant.probed),
    )
    timed, probed = Agreement.measure(timed_prompts), Agreement.measure(probed_prompts)
    tokens = Shift.measure(probed_prompts, token_distances) if have_one_tokenizer(probed_prompts) else None
    flip_rate = FLIPS_PER_SHIFT * tokens.rounding if tokens else 0.0

    of_probe = tokens.judge(margin) if tokens else probed.judge(margin) if probed else None
    if of_probe and of_probe.decision == "undecided":
        of_probe = Finding(
            "undecided", f"{of_probe.evidence}. A higher answers.time_share asks more questions"
        )
    elif of_probe and of_probe.decision == "same":
        is_unexplained = (
            timed and circumstances.are_greedy and not timed.has_floor and timed.is_far_below(flip_rate)
        )
        if doubts := circumstances.blind_spots + [UNEXPLAINED] * bool(is_unexplained):
            of_probe = Finding("undecided", f"{of_probe.evidence}, {doubts[0]}")
    of_texts = [of_probe, timed.judge(margin, flip_rate) if timed else None]
    # A server may give probabilities from before a penalty or a bias, and then only the text shows the change.
    if tokens and probed and (finding := probed.judge(margin, flip_rate)).decision == "changed":
        of_texts.append(finding)
    shifts = (
        Shift.measure([*timed_prompts, *probed_prompts], each) for each in (vector_distances, rank_distances)
    )
    findings = [_of_one_output(of_texts), *(each.judge(margin) for each in shifts if each)]
    if circumstances.have_one_workload:
        findings.append(find_broken(baseline.timed, variant.timed, margin))
    finding = _first(findings, "changed", "undecided", "same") or NO_EVIDENCE

    agreements = [each for each in (timed, probed) if each]
    verdict = AnswersVerdict(
        variant="",
        decision=finding.decision,
        evidence=finding.evidence,
        margin_pct=margin_pct,
        examples=most_changed(agreements),
    )
    if shown := max(agreements, key=lambda each: each.has_floor, default=None):
        verdict.identical_share = shown.identical_share
        verdict.baseline_identical_share = shown.baseline_identical_share
    if tokens:
        size, floor = tokens.size, tokens.floor
        verdict.token_shift_pct = 100 * size.value
        verdict.token_shift_pct_low, verdict.token_shift_pct_high = 100 * size.low, 100 * size.high
        verdict.baseline_token_shift_pct = 100 * floor.value if floor else None
    return verdict


def _of_one_output(findings: Sequence[Finding | None]) -> Finding | None:
    """These findings look at the same output in several ways, so one that finds it the same is enough."""
    return _first(findings, "changed", "same", "undecided")


def _first(findings: Sequence[Finding | None], *order: Decision) -> Finding | None:
    return min(filter(None, findings), key=lambda each: order.index(each.decision), default=None)
