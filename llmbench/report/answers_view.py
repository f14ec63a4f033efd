"""What a comparison's page says about the answers. Only a private section holds the models' text."""

from collections import Counter

from llmbench.comparison.answers.estimates import percent, span
from llmbench.comparison.answers.texts import Example
from llmbench.comparison.answers.verdict import AnswersVerdict
from llmbench.comparison.changes import Change
from llmbench.comparison.comparison import COST, Comparison, Variant
from llmbench.comparison.gate import gated_changes
from llmbench.measure.metrics import find_metric
from llmbench.report.grid import ABSENT, Grid, counted, listed, number
from llmbench.report.page import Excerpt, Fold, Section

MAX_SENTENCES = 6
SHIFT_NOTE = (
    "The token shift is the share of probability that moved, with its 95% interval. The baseline's row shows how "
    "it differs from itself. A shift says that the model changed, and only a score says whether it got worse."
)
NOT_SPELLED = "∎"
EXAMPLES_NOTE = f"The first different token is marked, and {NOT_SPELLED} stands for the end of an answer."


def with_answers(comparison: Comparison, sentences: list[tuple[str, str]]) -> list[str]:
    """Follows each variant's sentences, which come with its label, with what became of its answers and its score."""
    said: dict[str, list[str]] = {}
    for variant, sentence in sentences:
        said.setdefault(variant, []).append(sentence)
    verdicts, counts = comparison.answers, []
    if len(verdicts) > MAX_SENTENCES:
        counts = answers_line(comparison)
        verdicts = [each for each in verdicts if each.fails or each.variant in said][:MAX_SENTENCES]
    for verdict in verdicts:
        own, clause = said.setdefault(verdict.variant, []), verdict.clause
        if not own:
            own.append(f"As for {verdict.variant}, {clause}.")
        elif verdict.fails:
            own[0] = f"{own[0].removesuffix('.')}, and {clause}."
        else:
            own[-1] += f" {clause[0].upper()}{clause[1:]}."
        if (score := _score(comparison, verdict)) and "score" not in comparison.deciding:
            own[-1] += (
                f" Its score goes from {percent(score.baseline)} to {percent(score.value)}{_points(score)}."
            )
    return [*(sentence for own in said.values() for sentence in own), *counts]


def answers_line(comparison: Comparison) -> list[str]:
    """One sentence for all the variants, or none if nothing was compared."""
    counts = Counter(each.decision for each in comparison.answers)
    parts = [
        f"{'the same' if decision == 'same' else decision} in {count}" for decision, count in counts.items()
    ]
    return [
        f"Of {counted(counts.total(), 'comparison')} with the baseline, the answers are {listed(parts)}."
    ] * bool(parts)


def answers_section(comparison: Comparison) -> Section:
    """Speed, cost and answers in one table."""
    if not comparison.answers:
        return Section("Answers")
    verdicts = {each.variant: each for each in comparison.answers}
    # A baseline's row takes its figures from the first variant that was compared with it.
    against = {each.baseline_variant: each for each in reversed(comparison.answers)}
    speed = next((key for key in comparison.deciding if key != "score"), "output_throughput")
    header = ["", find_metric(speed).title, "change", "USD per million output tokens", "answers"]
    header += ["token shift", "identical", "score"]
    rows = []
    for variant in comparison.variants:
        verdict, own = verdicts.get(variant.label), against.get(variant.label)
        change = next(
            (it for it in gated_changes(comparison) if (it.variant, it.metric) == (variant.label, speed)),
            None,
        )
        score = _mean(variant, "score")
        rows.append(
            [
                variant.label,
                number(_mean(variant, speed)),
                ABSENT if change is None or change.change_pct is None else f"{change.change_pct:+,.1f}%",
                number(_mean(variant, COST)),
                *(_variant_cells(verdict) if verdict else _baseline_cells(own)),
                ABSENT if score is None else percent(score),
            ]
        )
    columns = [each for each in zip(header, *rows, strict=True) if set(each[1:]) != {ABSENT}]
    header, *rows = map(list, zip(*columns, strict=True))
    note = SHIFT_NOTE * any(each.token_shift_pct is not None for each in comparison.answers)
    return Section("Answers", [Grid("Answers", header, rows, note)])


def examples_section(comparison: Comparison) -> Section:
    def folds() -> list[Fold]:
        return [
            _fold(verdict, example, place)
            for verdict in comparison.answers
            for place, example in enumerate(verdict.examples)
        ]

    return Section("The most changed answers", folds=folds, note=EXAMPLES_NOTE, is_private=True)


def _fold(verdict: AnswersVerdict, example: Example, place: int) -> Fold:
    sides = {verdict.baseline_variant: example.baseline, verdict.variant: example.variant}
    return Fold(
        f"{verdict.variant}, example {place + 1}",
        [("Prompt", example.prompt or "synthetic")],
        excerpts=[
            Excerpt(label, example.shared, token or NOT_SPELLED, rest)
            for label, (token, rest) in sides.items()
        ],
        is_open=place == 0 and verdict.decision == "changed",
    )


def _variant_cells(verdict: AnswersVerdict) -> list[str]:
    ends = ((each or 0) / 100 for each in (verdict.token_shift_pct_low, verdict.token_shift_pct_high))
    shift = _pct(verdict.token_shift_pct) + span(*ends)
    return [verdict.decision, shift, _share(verdict.identical_share)]


def _baseline_cells(verdict: AnswersVerdict | None) -> list[str]:
    if verdict is None:
        return [ABSENT] * 3
    return ["baseline", _pct(verdict.baseline_token_shift_pct), _share(verdict.baseline_identical_share)]


def _score(comparison: Comparison, verdict: AnswersVerdict) -> Change | None:
    return next(
        (it for it in comparison.comparisons if (it.variant, it.metric) == (verdict.variant, "score")), None
    )


def _points(score: Change) -> str:
    return f" (a change of {score.low_pct:+.1f} to {score.high_pct:+.1f} points)"


def _mean(variant: Variant, key: str) -> float | None:
    return variant.metrics[key].mean if key in variant.metrics else None


def _share(share: float | None) -> str:
    return ABSENT if share is None else percent(share)


def _pct(pct: float | None) -> str:
    return _share(None if pct is None else pct / 100)
