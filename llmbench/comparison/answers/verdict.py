"""Joins what the probabilities, the texts and the broken answers show into one decision."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from msgspec import Struct

from llmbench.comparison.answers.broken import find_broken
from llmbench.comparison.answers.estimates import Decision, Finding
from llmbench.comparison.answers.pairs import has_saved_output, match
from llmbench.comparison.answers.shift import (
    Shift,
    have_one_tokenizer,
    rank_distances,
    token_distances,
    vector_distances,
)
from llmbench.comparison.answers.texts import Agreement, Example, most_changed
from llmbench.core.records import Record

# Greedy answers part about as often as the token shift (benchmarks/answers.md). The rest is room for error.
FLIPS_PER_SHIFT = 5
SURE_QUESTIONS = 32  # where time allows, since fewer could all miss a fault that spoils one answer in ten
GATE_KEY = "token_shift_pct"
HEADLINES: dict[Decision, str] = {
    "same": "its answers are the same",
    "changed": "its answers changed",
    "undecided": "it is undecided whether its answers changed",
    "unknown": "it is unknown whether its answers changed",
}
SAMPLED = "but those questions were answered greedily, and the two sides sample in different ways"
PENALISED = "but those questions were short, and a penalty changes an answer more as it grows"
UNDRAFTED = "but no token of those answers is known to have been drafted, so they do not test the speculation"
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
    needs_questions: bool = False
    """More of a paired sweep's questions would make the decision surer."""
    is_suspect: bool = False
    """It is undecided, but would be `changed` if further answers were like these."""
    examples: list[Example] = []
    baseline_variant: str = ""

    @property
    def fails(self) -> bool:
        return self.decision == "changed" and (self.expect == "same" or self.is_gated)

    @property
    def is_unproven(self) -> bool:
        """The gate names the answers, and they are not shown to be the same."""
        return self.is_gated and self.decision != "same"

    @property
    def holds_up_decision(self) -> bool:
        """Whether a pass hangs on more questions: the gate waits for them, or the answers so far would fail."""
        return self.decision == "undecided" and (self.is_gated or (self.is_suspect and self.expect == "same"))

    @property
    def clause(self) -> str:
        """Follows the variant's name and speed in a headline."""
        is_intended = self.decision == "changed" and not self.fails
        return f"{HEADLINES[self.decision]}{', as expected' * is_intended}: {self.evidence}"

    @property
    def remedy(self) -> str:
        if self.is_gated:
            return f"To accept it, give {GATE_KEY} a wider margin than {self.margin_pct:g} in the gate."
        return f"To accept it, widen answers.margin_pct from {self.margin_pct:g}, or set answers.expect=different."


@dataclass(frozen=True)
class Answers:
    """What one side answered."""

    timed: Sequence[Record] = ()
    asked: Sequence[Record] = ()
    """Its answers to the short questions that a paired sweep asks between its blocks."""


@dataclass(frozen=True)
class Circumstances:
    """What the two sides' configs say about their answers."""

    have_one_workload: bool = True
    are_greedy: bool = True
    samples_otherwise: bool = False
    """They sample in different ways, which greedy questions can't show."""
    penalises_otherwise: bool = False
    """Their penalties differ, which short questions may not show."""
    skipped_drafts: bool = False
    """A side speculates, but is not known to have drafted for the questions."""


def judge_answers(
    baseline: Answers, variant: Answers, margin_pct: float, circumstances: Circumstances | None = None
) -> AnswersVerdict:
    circumstances, margin = circumstances or Circumstances(), margin_pct / 100
    timed_prompts, questions = match(baseline.timed, variant.timed), match(baseline.asked, variant.asked)
    timed, asked = Agreement.measure(timed_prompts), Agreement.measure(questions)
    tokens = Shift.measure(questions, token_distances) if have_one_tokenizer(questions) else None
    flip_rate = FLIPS_PER_SHIFT * tokens.rounding if tokens else 0.0

    of_questions = _judge_questions(tokens, asked, margin, flip_rate)
    is_unexplained = (
        circumstances.are_greedy and timed and not timed.has_floor and timed.is_far_below(flip_rate)
    )
    doubts = {
        SAMPLED: circumstances.samples_otherwise,
        PENALISED: circumstances.penalises_otherwise,
        UNDRAFTED: circumstances.skipped_drafts,
        UNEXPLAINED: is_unexplained,
    }
    of_text = [
        of_questions and _doubted(of_questions, [each for each, applies in doubts.items() if applies]),
        timed.judge(margin, flip_rate) if timed else None,
    ]
    shifts = (
        Shift.measure([*timed_prompts, *questions], each) for each in (vector_distances, rank_distances)
    )
    of_numbers = [each.judge(margin) for each in shifts if each]
    broken = find_broken(baseline.timed, variant.timed, margin) if circumstances.have_one_workload else None
    suspect = of_text[0] if of_questions and of_questions.is_suspect else None
    # The questions and the timed answers look at the same text, so one that finds it the same is enough.
    findings = [suspect, _first(of_text, "changed", "same", "undecided"), *of_numbers, broken]
    finding = _first(findings, "changed", "undecided", "same") or _no_evidence(baseline, variant)

    verdict = AnswersVerdict(
        variant="", decision=finding.decision, evidence=finding.evidence, margin_pct=margin_pct
    )
    verdict.is_suspect = finding.is_suspect
    if questions and finding.decision != "changed":
        is_open = circumstances.skipped_drafts or _first([of_questions, *of_numbers], "undecided")
        verdict.needs_questions = bool(is_open) or len(questions) < SURE_QUESTIONS
    return _with_figures(verdict, [each for each in (timed, asked) if each], tokens)


def _with_figures(
    verdict: AnswersVerdict, agreements: Sequence[Agreement], tokens: Shift | None
) -> AnswersVerdict:
    verdict.examples = most_changed(agreements)
    if shown := max(agreements, key=lambda each: each.has_floor, default=None):
        verdict.identical_share = shown.identical_share
        verdict.baseline_identical_share = shown.baseline_identical_share
    if tokens:
        size, floor = tokens.size, tokens.floor
        verdict.token_shift_pct = 100 * size.value
        verdict.token_shift_pct_low, verdict.token_shift_pct_high = 100 * size.low, 100 * size.high
        verdict.baseline_token_shift_pct = 100 * floor.value if floor else None
    return verdict


def _judge_questions(
    tokens: Shift | None, text: Agreement | None, margin: float, flip_rate: float
) -> Finding | None:
    """A server may give probabilities from before a penalty or a bias, and then only the text shows the change."""
    of_tokens = tokens.judge(margin) if tokens else None
    of_text = text.judge(margin, flip_rate) if text else None
    suspect = of_text if of_text and of_text.is_suspect else None
    return _first([of_tokens, of_text], "changed") or suspect or of_tokens or of_text


def _doubted(of_questions: Finding, doubts: Sequence[str]) -> Finding:
    if of_questions.decision == "same" and doubts:
        return Finding("undecided", f"{of_questions.evidence}, {doubts[0]}")
    if of_questions.decision == "undecided":
        remedy = "A higher answers.time_share asks more questions"
        return replace(of_questions, evidence=f"{of_questions.evidence}. {remedy}")
    return of_questions


def _no_evidence(baseline: Answers, variant: Answers) -> Finding:
    if any(
        side.asked and not any(each.status == "ok" for each in side.asked) for side in (baseline, variant)
    ):
        return Finding(
            "unknown", "one side answered none of the questions, and its questions.jsonl has the errors"
        )
    if not all(any(map(has_saved_output, side.timed)) for side in (baseline, variant)):
        return Finding("unknown", "one side has no saved answers")
    return Finding("unknown", "the two sides have no answers to the same prompts")


def _first(findings: Sequence[Finding | None], *order: Decision) -> Finding | None:
    return next((each for decision in order for each in findings if each and each.decision == decision), None)
