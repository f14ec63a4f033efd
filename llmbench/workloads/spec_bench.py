"""Spec-Bench, or the shipped sample in its format."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import zip_longest
from pathlib import Path

import numpy as np

from llmbench.config.workload import SPEC_BENCH_GROUPS, SpecBenchConfig
from llmbench.core.errors import UserError
from llmbench.core.paths import TRACES_DIR
from llmbench.core.plan import Conversation, Lane, Source, Turn
from llmbench.sources import downloads
from llmbench.sources.files import file_digest
from llmbench.sources.opening import open_rows
from llmbench.workloads.arrivals import random_stream, schedule_untimed
from llmbench.workloads.replay import assemble, require_categories

DEFAULT_PROMPTS = 12
SAMPLE_PATH = TRACES_DIR / "spec_bench_sample.jsonl"
SAMPLE_NAME = "model-written sample (not Spec-Bench)"
SAMPLE_WARNING = (
    "These prompts are llmbench's model-written sample, NOT Spec-Bench: "
    "don't compare the results with published figures."
)


def load_spec_bench(workload: SpecBenchConfig, seed: int) -> Lane:
    path, reason = _locate(workload)
    rows = _read_questions(path, workload.output_len)
    digest = file_digest(path)
    name, warnings = path.name, {}
    if digest == downloads.SPEC_BENCH.sha256:
        name = "Spec-Bench"
    elif workload.require_official:
        raise UserError(f"{path} is not the official Spec-Bench file, and workload.require_official is true")
    elif digest == file_digest(SAMPLE_PATH):
        name, warnings = SAMPLE_NAME, {"sample_data": f"{SAMPLE_WARNING} {reason}".strip()}

    if wanted := workload.categories:
        require_categories(wanted, {label for row in rows for label in (row.category, _group(row))})
        rows = [row for row in rows if row.category in wanted or _group(row) in wanted]
    random = random_stream(seed, "subset")
    shuffled = (rows[index] for index in random.permutation(len(rows)))
    rows = _interleave(_interleave(shuffled, lambda row: row.category, random), _group, random)

    schedule = schedule_untimed(
        workload, seed, available=len(rows), default_count=DEFAULT_PROMPTS, mean_output=workload.output_len
    )
    notes = []
    if len(schedule.rows) < len(rows):
        notes.append(
            f"{len(schedule.rows)} of {len(rows)} questions, with answers of at most {workload.output_len} "
            f"tokens. For all {len(rows)}, set workload.num_prompts=0; Spec-Bench itself uses "
            "workload.output_len=1024."
        )
    source = Source(name, "spec_bench", digest, str(path), notes=tuple(notes), warnings=warnings)
    return assemble(rows, schedule, workload, source, seed)


def _locate(workload: SpecBenchConfig) -> tuple[Path, str]:
    """The file to read. If that is the sample, the text says why the official file is not used."""
    if workload.path is not None:
        return Path(workload.path).expanduser(), ""
    try:
        return downloads.fetch(downloads.SPEC_BENCH), ""
    except downloads.UnreachableError as error:
        if workload.require_official:
            raise
        return SAMPLE_PATH, f"{error}. Then workload.num_prompts=0 sends all 480 questions."


def _read_questions(path: Path, max_tokens: int) -> list[Conversation]:
    file = open_rows(path, {"turns"})
    questions: dict[str, Conversation] = {}
    for index, row in enumerate(file.rows()):
        texts = row.get("turns")
        if not (isinstance(texts, list) and texts and all(isinstance(text, str) and text for text in texts)):
            raise file.error(
                index, "turns", "must be a list of texts. For other layouts, use workload=dataset"
            )
        name = str(row.get("questionid", index))
        if name in questions:
            raise file.error(index, "questionid", f"{name} appears twice")
        turns = tuple(Turn([{"role": "user", "content": text}], max_tokens) for text in texts)
        questions[name] = Conversation(name, turns, str(row["category"]) if "category" in row else None)
    if not questions:
        raise UserError(f"{path} is empty: it has no rows")
    return list(questions.values())


def _group(row: Conversation) -> str | None:
    return SPEC_BENCH_GROUPS.get(row.category or "", row.category)


def _interleave(
    rows: Iterable[Conversation], key: Callable[[Conversation], str | None], random: np.random.Generator
) -> list[Conversation]:
    """Takes one row for each key in turn, so that the first rows are spread evenly over the keys."""
    piles: dict[str | None, list[Conversation]] = defaultdict(list)
    for row in rows:
        piles[key(row)].append(row)
    rounds = zip_longest(*piles.values())
    return [each[index] for each in rounds for index in random.permutation(len(each)) if each[index]]
