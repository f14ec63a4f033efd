"""Reads what the two sides of a comparison answered, and whether they were meant to agree."""

from collections.abc import Iterator, Mapping, Sequence
from zlib import crc32

from llmbench.comparison.answers.verdict import (
    GATE_KEY,
    Answers,
    AnswersVerdict,
    Circumstances,
    judge_answers,
)
from llmbench.comparison.changes import Bar
from llmbench.comparison.matchups import Matchup
from llmbench.comparison.variants import Repeats, SavedRun, differing_settings
from llmbench.config.answers import AnswersConfig
from llmbench.core.checks import Check
from llmbench.core.records import Record

# The sides share this many answers, but each keeps at least that many. More are thinned out evenly.
MAX_ANSWERS, MIN_ANSWERS_OF_SIDE = 10_000, 500
MEANT_TO_DIFFER = ("sampling.", "engine.lora.", "workload.", "seed")
RANDOM_KEYS = tuple(f"sampling.{name}" for name in ("temperature", "top_p", "top_k", "min_p", "seed"))


def compare_answers(
    matchups: Sequence[Matchup], gate: Mapping[str, float | None], *, only_questions: bool = False
) -> list[AnswersVerdict]:
    """One verdict for each matchup. A gate that names the answers may bring its own margin."""
    sides = {id(side): side for each in matchups for side in (each.baseline, each.variant)}
    most = max((int(sum(side.values("completed"))) for side in sides.values()), default=0)
    kept = max(MAX_ANSWERS // max(len(sides), 1), MIN_ANSWERS_OF_SIDE)
    stride = None if only_questions else 1 + most // kept
    has_digests = all(_has_digests(run) for side in sides.values() for run in side.runs)
    answers = {key: _read_answers(side, stride, has_digests) for key, side in sides.items()}
    return [_judge(each, answers[id(each.baseline)], answers[id(each.variant)], gate) for each in matchups]


def bar_changed(verdict: AnswersVerdict) -> list[Bar]:
    message = f"The change in the answers of {verdict.variant} fails a gate. {verdict.remedy}"
    return [Bar(Check("answers_changed", message))] * verdict.fails


def _judge(
    matchup: Matchup, before: Answers, after: Answers, gate: Mapping[str, float | None]
) -> AnswersVerdict:
    runs = matchup.baseline.runs[0], matchup.variant.runs[0]
    config, differing = AnswersConfig(**runs[1].config["answers"]), differing_settings(runs)
    are_greedy = not any(run.config["sampling"]["temperature"] for run in runs)
    circumstances = Circumstances(
        have_one_workload=runs[0].provenance.plan_hash == runs[1].provenance.plan_hash
        or not any(key.startswith("workload.") for key in differing),
        are_greedy=are_greedy,
        samples_otherwise=not are_greedy and any(key.endswith(RANDOM_KEYS) for key in differing),
        penalises_otherwise=any(key.endswith("_penalty") for key in differing),
        skipped_drafts=any(map(_skipped_drafts, runs, (before, after))),
    )
    gated_pct = gate.get(GATE_KEY)
    verdict = judge_answers(
        before, after, config.margin_pct if gated_pct is None else gated_pct, circumstances
    )
    verdict.variant, verdict.baseline_variant = matchup.variant.label, matchup.baseline.label
    verdict.is_gated, verdict.expect = GATE_KEY in gate, config.expect
    if config.expect == "auto":
        verdict.expect = "different" if any(key.startswith(MEANT_TO_DIFFER) for key in differing) else "same"
    return verdict


def _skipped_drafts(run: SavedRun, answers: Answers) -> bool:
    """Asking for probabilities can switch speculation off."""
    has_drafts = any(each.acceptance and each.acceptance.draft_tokens for each in answers.asked)
    speculates = run.provenance.engine.get("speculates") or run.summary.get("spec_decode_draft_tokens")
    return bool(speculates) and not has_drafts


def _has_digests(run: SavedRun) -> bool:
    """The first releases saved no hash of the prompt."""
    return next((bool(each.prompt_digest) for each in run.folder.read_records() if each.status == "ok"), True)


def _read_answers(side: Repeats, stride: int | None, has_digests: bool) -> Answers:
    return Answers(
        timed=[each for run in side.runs for each in _timed(run, stride, has_digests)] if stride else [],
        asked=[each for run in side.runs for each in run.folder.read_questions()],
    )


def _timed(run: SavedRun, stride: int, has_digests: bool) -> Iterator[Record]:
    """The stride goes by a hash of the id, so that both sides keep the same requests."""
    for record in run.folder.read_records():
        if record.status == "ok" and crc32(record.id.encode()) % stride == 0:
            record.chunk_ms = []
            if not has_digests:
                record.prompt_digest = _planned_prompt(run, record)
            yield record


def _planned_prompt(run: SavedRun, record: Record) -> str | None:
    """One plan gives one id the same first turn, unless it was varied against a cache."""
    provenance = run.provenance
    is_varied = provenance.is_text_marked or provenance.prompt_salt is not None
    if record.turn or is_varied or any(block.salted for block in provenance.blocks):
        return None
    # A synthetic prompt depends on the tokenizer, and on whether the server takes token ids.
    made_for = [run.config["engine"].get(key) for key in ("name", "model", "tokenizer")]
    return repr((provenance.plan_hash, record.id, record.prompt or made_for))
