"""Reads what the two sides of a comparison answered, and whether they were meant to agree."""

from collections.abc import Iterator, Mapping, Sequence
from zlib import crc32

from llmbench.comparison.answers.verdict import Answers, AnswersVerdict, Circumstances, judge_answers
from llmbench.comparison.changes import Bar
from llmbench.comparison.matchups import Matchup
from llmbench.comparison.variants import Repeats, SavedRun, differing_settings
from llmbench.config.answers import AnswersConfig
from llmbench.core.checks import Check
from llmbench.core.records import Record

GATE_KEY = "token_shift_pct"
MAX_ANSWERS = 20_000  # of a side; more are thinned out evenly
WORKLOAD_KEYS = ("workload.", "seed")
MEANT_TO_DIFFER = ("sampling.", "engine.lora.", *WORKLOAD_KEYS)
RANDOM_KEYS = tuple(f"sampling.{name}" for name in ("temperature", "top_p", "top_k", "min_p", "seed"))
SAMPLED = "but those questions were answered greedily, and the two sides sample in different ways"
UNDRAFTED = "but no token of those answers is known to have been drafted, so they do not test the speculation"


def compare_answers(matchups: Sequence[Matchup], gate: Mapping[str, float | None]) -> list[AnswersVerdict]:
    """One verdict for each matchup. A gate that names the answers may bring its own margin."""
    sides = {id(side): side for each in matchups for side in (each.baseline, each.variant)}
    most = max((int(sum(side.values("completed"))) for side in sides.values()), default=0)
    answers = {key: _read_answers(side, stride=1 + most // MAX_ANSWERS) for key, side in sides.items()}
    verdicts = []
    for matchup in matchups:
        baseline, variant = matchup.baseline, matchup.variant
        runs, both = (baseline.runs[0], variant.runs[0]), (answers[id(baseline)], answers[id(variant)])
        config, differing = AnswersConfig(**runs[1].config["answers"]), differing_settings(runs)
        margin_pct = config.margin_pct if gate.get(GATE_KEY) is None else gate[GATE_KEY]
        verdict = judge_answers(*both, margin_pct or 0, _circumstances(runs, both, list(differing)))
        verdict.variant, verdict.baseline_variant = variant.label, baseline.label
        verdict.is_gated, verdict.expect = GATE_KEY in gate, config.expect
        if config.expect == "auto":
            is_meant = any(key.startswith(MEANT_TO_DIFFER) for key in differing)
            verdict.expect = "different" if is_meant else "same"
        verdicts.append(verdict)
    return verdicts


def bar_changed(verdict: AnswersVerdict) -> list[Bar]:
    message = f"The answers of {verdict.variant} changed: {verdict.evidence}. {verdict.remedy}"
    return [Bar(Check("answers_changed", message))] * verdict.fails


def has_drafts(records: Sequence[Record]) -> bool:
    return any(each.acceptance and each.acceptance.draft_tokens for each in records)


def _circumstances(
    runs: Sequence[SavedRun], answers: Sequence[Answers], differing: list[str]
) -> Circumstances:
    are_greedy = not any(run.config["sampling"]["temperature"] for run in runs)
    samples_otherwise = not are_greedy and any(key.endswith(RANDOM_KEYS) for key in differing)
    skipped_drafts = any(
        (run.provenance.engine.get("speculates") or has_drafts(own.timed)) and not has_drafts(own.probed)
        for run, own in zip(runs, answers, strict=True)
    )
    return Circumstances(
        have_one_workload=runs[0].provenance.plan_hash == runs[1].provenance.plan_hash
        or not any(key.startswith("workload.") for key in differing),
        are_greedy=are_greedy,
        blind_spots=[SAMPLED] * samples_otherwise + [UNDRAFTED] * skipped_drafts,
    )


def _read_answers(side: Repeats, stride: int) -> Answers:
    return Answers(
        timed=[record for run in side.runs for record in _timed_records(run, stride)],
        probed=[record for run in side.runs for record in run.folder.read_probed()],
    )


def _timed_records(run: SavedRun, stride: int) -> Iterator[Record]:
    """The stride goes by a hash of the id, so that both sides keep the same requests."""
    had_own_prompts = not any(block.salted for block in run.provenance.blocks)
    for record in run.folder.read_records():
        if record.status == "ok" and crc32(record.id.encode()) % stride == 0:
            record.chunk_ms = []
            # Earlier releases saved no hash of the prompt, but one plan gave one id the same first turn.
            if record.prompt_digest is None and record.turn == 0 and had_own_prompts:
                record.prompt_digest = f"{run.provenance.plan_hash} {record.id}"
            yield record
