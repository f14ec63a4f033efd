"""Spec-Bench's table: the ratio of mean per-question speeds in each group, and whether the outputs held."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from msgspec import Struct

from llmbench.analysis.variants import Repeats, SavedRun
from llmbench.config.workload import SPEC_BENCH_GROUPS


class Speedup(Struct):
    variant: str
    overall: float
    groups: dict[str, float]
    acceptance_length: float | None
    equal_output_share: float | None
    """Of the requests that both sides completed. None unless both decoded greedily."""


@dataclass
class _Answers:
    """Of one variant. Questions are by their group and id."""

    speeds: dict[tuple[str, str], list[float]] = field(default_factory=dict)
    text_hashes: dict[str, list[int]] = field(default_factory=dict)


def find_speedups(variants: Sequence[Repeats]) -> list[Speedup]:
    """Of each variant that ran the baseline's plan, where speculation is among the things that differ."""
    if len({_speculation(variant.runs[0]) for variant in variants}) < 2:
        return []
    first, found = variants[0].runs[0], []
    baseline = _read_answers(variants[0])
    for variant in variants[1:]:
        if variant.runs[0].summary["plan_hash"] != first.summary["plan_hash"]:
            continue
        answers = _read_answers(variant)
        # A question that failed on one side is left out of both.
        if not (questions := [each for each in baseline.speeds if each in answers.speeds]):
            continue
        groups: dict[str, list[tuple[str, str]]] = {group: [] for group in SPEC_BENCH_GROUPS.values()}
        for question in questions:
            groups.setdefault(question[0], []).append(question)
        lengths = variant.values("spec_decode_acceptance_length")
        is_greedy = not any(run.config["sampling"]["temperature"] for run in (first, variant.runs[0]))
        found.append(
            Speedup(
                variant.label,
                _ratio(baseline, answers, questions),
                {name: _ratio(baseline, answers, each) for name, each in groups.items() if name and each},
                fmean(lengths) if lengths else None,
                _equal_share(baseline, answers) if is_greedy else None,
            )
        )
    return found


def _speculation(run: SavedRun) -> str:
    settings = run.config["engine"]["speculative"]
    return str(settings) if settings["method"] != "none" else str("spec_decode_draft_tokens" in run.summary)


def _read_answers(variant: Repeats) -> _Answers:
    answers = _Answers()
    for run in variant.counted:
        tokens, failed = Counter[tuple[str, str]](), set()
        seconds: dict[tuple[str, str], float] = {}
        for record in run.folder.read_records():
            category = record.category or ""
            question = (SPEC_BENCH_GROUPS.get(category, category), record.conversation or record.id)
            if record.status != "ok" or not record.output_tokens or not record.e2el_ms:
                failed.add(question)
                continue
            tokens[question] += record.output_tokens
            seconds[question] = seconds.get(question, 0) + record.e2el_ms / 1000
            answers.text_hashes.setdefault(record.id, []).append(hash(record.text))
        for question in tokens:
            if question not in failed:
                answers.speeds.setdefault(question, []).append(tokens[question] / seconds[question])
    return answers


def _ratio(baseline: _Answers, other: _Answers, questions: list[tuple[str, str]]) -> float:
    before, after = (fmean(fmean(side.speeds[each]) for each in questions) for side in (baseline, other))
    return after / before


def _equal_share(baseline: _Answers, other: _Answers) -> float:
    known = baseline.text_hashes
    return fmean(
        each == known[key][0] for key, hashes in other.text_hashes.items() if key in known for each in hashes
    )
