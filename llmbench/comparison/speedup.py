"""Spec-Bench's table: the ratio of mean per-question speeds in each group, and whether the outputs held."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from msgspec import Struct

from llmbench.comparison.intervals import ALPHA
from llmbench.comparison.matchups import Matchup
from llmbench.comparison.variants import Repeats, SavedRun
from llmbench.config.workload import SPEC_BENCH_GROUPS


class Speedup(Struct):
    variant: str
    overall: float
    groups: dict[str, float]
    acceptance_length: float | None
    equal_output_share: float | None
    """The share of outputs that equal the baseline's. None unless both sides decoded the same prompts greedily."""
    overall_interval: tuple[float, float] | None = None
    """None without repeats or rounds, or where they vary too much to bound the speed-up."""
    group_intervals: dict[str, tuple[float, float] | None] = {}
    questions: int = 0
    """The distinct questions that both sides answered."""
    group_questions: dict[str, int] = {}


class Question(NamedTuple):
    group: str
    conversation: str
    round: int | None


@dataclass
class _Answers:
    """What one variant answered."""

    speeds: dict[Question, dict[int, float]] = field(default_factory=dict)
    """Each question's tokens a second in each run, keyed by the run's `id()`."""
    text_hashes: dict[str, list[int]] = field(default_factory=dict)

    def mean_speed(self, questions: Sequence[Question]) -> float:
        return fmean(fmean(self.speeds[each].values()) for each in questions)

    def mean_speed_in(self, run: SavedRun, questions: Sequence[Question]) -> float | None:
        speeds = [self.speeds[each][id(run)] for each in questions if id(run) in self.speeds[each]]
        return fmean(speeds) if len(speeds) == len(questions) else None


def find_speedups(matchups: Sequence[Matchup]) -> list[Speedup]:
    """One speed-up for each variant that ran its baseline's plan. Empty unless the variants differ in speculation."""
    if all(_speculation(each.baseline.runs[0]) == _speculation(each.variant.runs[0]) for each in matchups):
        return []
    found = (_speedup(each, ALPHA / len(matchups)) for each in matchups)
    return [speedup for speedup in found if speedup is not None]


def _speedup(matchup: Matchup, alpha: float) -> Speedup | None:
    runs = matchup.baseline.runs[0], matchup.variant.runs[0]
    if runs[0].summary["plan_hash"] != runs[1].summary["plan_hash"]:
        return None
    before, after = _read_answers(matchup.baseline), _read_answers(matchup.variant)
    # A question that failed on one side is left out of both.
    if not (questions := [each for each in before.speeds if each in after.speeds]):
        return None
    groups: dict[str, list[Question]] = {group: [] for group in SPEC_BENCH_GROUPS.values()}
    for question in questions:
        groups.setdefault(question.group, []).append(question)
    groups = {name: members for name, members in groups.items() if name and members}
    lengths = matchup.variant.values("spec_decode_acceptance_length")
    is_greedy = not any(run.config["sampling"]["temperature"] for run in runs)
    had_same_prompts = not any(block.salted for run in runs for block in run.provenance.blocks)
    return Speedup(
        matchup.variant.label,
        after.mean_speed(questions) / before.mean_speed(questions),
        {name: after.mean_speed(each) / before.mean_speed(each) for name, each in groups.items()},
        fmean(lengths) if lengths else None,
        _equal_share(before, after) if is_greedy and had_same_prompts else None,
        _interval(matchup, before, after, questions, alpha),
        {name: _interval(matchup, before, after, each, alpha / len(groups)) for name, each in groups.items()},
        _count_distinct(questions),
        {name: _count_distinct(each) for name, each in groups.items()},
    )


def _count_distinct(questions: Sequence[Question]) -> int:
    """A paired sweep sends a question in several rounds, each time with `@ROUND.LAP` after its id."""
    return len(
        {
            each.conversation if each.round is None else each.conversation.rpartition("@")[0]
            for each in questions
        }
    )


def _interval(
    matchup: Matchup, before: _Answers, after: _Answers, questions: list[Question], alpha: float
) -> tuple[float, float] | None:
    def on_rounds(rounds: list[int]) -> tuple[float, float]:
        wanted = set(rounds)
        some = [each for each in questions if each.round in wanted]
        return before.mean_speed(some), after.mean_speed(some)

    if matchup.pairing:
        rounds = sorted({each.round for each in questions if each.round is not None})
        interval = matchup.pairing.interval(on_rounds, rounds, alpha)
    else:
        evidence = matchup.whole_run_evidence(
            lambda run: before.mean_speed_in(run, questions) or after.mean_speed_in(run, questions), alpha
        )
        interval = evidence.interval if evidence else None
    return interval if interval and interval[1] < float("inf") else None


def _speculation(run: SavedRun) -> str:
    settings = run.config["engine"]["speculative"]
    has_drafts = run.summary.get("spec_decode_draft_tokens") is not None
    return str(settings) if settings["method"] != "none" else str(has_drafts)


def _read_answers(variant: Repeats) -> _Answers:
    answers = _Answers()
    for run in variant.counted:
        tokens, failed = Counter[Question](), set()
        seconds: dict[Question, float] = {}
        for record in run.folder.read_records():
            category = record.category or ""
            group = SPEC_BENCH_GROUPS.get(category, category)
            question = Question(group, record.conversation or record.id, record.round)
            if record.status != "ok" or not record.output_tokens or not record.e2el_ms:
                failed.add(question)
                continue
            tokens[question] += record.output_tokens
            seconds[question] = seconds.get(question, 0) + record.e2el_ms / 1000
            answers.text_hashes.setdefault(record.id, []).append(hash(record.text))
        for question in tokens:
            if question not in failed:
                answers.speeds.setdefault(question, {})[id(run)] = tokens[question] / seconds[question]
    return answers


def _equal_share(baseline: _Answers, other: _Answers) -> float:
    known = baseline.text_hashes
    return fmean(
        each == known[key][0] for key, hashes in other.text_hashes.items() if key in known for each in hashes
    )
