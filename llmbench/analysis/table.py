"""A run's records as columns, read in one pass and in memory that does not grow with the chunks."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import cast

import numpy as np
from numpy.typing import NDArray

from llmbench.analysis.tally import Tally
from llmbench.records import Record

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

BASE_MODEL = "base"
BATCH_RECORDS = 2000
TIMELINE_BIN_S = 0.1
MAX_DISTINCT_ERRORS = 1000

NUMBER_FIELDS = (
    *("scheduled_s", "ready_s", "started_s", "sent_s", "ended_s", "ttft_ms", "first_answer_ms", "e2el_ms"),
    *("prompt_tokens", "output_tokens", "cached_tokens", "hidden_reasoning_tokens"),
    *("asked_prompt_tokens", "asked_output_tokens", "merged_chunks"),
)
ACCEPTANCE_FIELDS = ("drafts", "draft_tokens", "accepted_tokens")
LABEL_FIELDS = ("status", "token_source", "category", "adapter", "turn")
GROUP_FIELDS = ("category", "adapter", "turn")


@dataclass
class Pool:
    """What is pooled over the good requests that share a category, an adapter and a turn."""

    gaps_us: Tally = field(default_factory=Tally)
    accepted_per_position: Counter[int] = field(default_factory=Counter)


@dataclass(frozen=True)
class RequestTable:
    numbers: dict[str, Floats]
    """The numeric fields of a record and of its acceptance, and `chunks`. Missing is NaN."""
    labels: dict[str, NDArray[np.object_]]
    pools: dict[tuple[str, str, str], Pool]
    """By the values of `GROUP_FIELDS`."""
    tokens_by_bin: Floats
    """Output tokens received in each `TIMELINE_BIN_S` from the origin. They sum to the run's total."""
    errors: Counter[str]

    def __len__(self) -> int:
        return len(self.labels["status"])

    def __getitem__(self, name: str) -> Floats:
        return self.numbers[name]

    @property
    def ok(self) -> Mask:
        return cast(Mask, self.labels["status"] == "ok")

    def select(self, rows: NDArray[np.intp], name: str, value: str) -> "RequestTable":
        """The given rows, which are those whose label `name` is `value`."""
        place = GROUP_FIELDS.index(name)
        return RequestTable(
            {key: column[rows] for key, column in self.numbers.items()},
            {key: column[rows] for key, column in self.labels.items()},
            {key: pool for key, pool in self.pools.items() if key[place] == value},
            np.zeros(0),
            Counter(),
        )

    def split(self, name: str) -> Iterator[tuple[str, "RequestTable"]]:
        rows: dict[str, list[int]] = {}
        for row, value in enumerate(self.labels[name]):
            rows.setdefault(value, []).append(row)
        for value in sorted(rows, key=lambda each: (len(each), each) if name == "turn" else (0, each)):
            yield value, self.select(np.array(rows[value]), name, value)


def tabulate(records: Iterable[Record]) -> RequestTable:
    numbers: dict[str, list[Floats]] = {name: [] for name in (*NUMBER_FIELDS, *ACCEPTANCE_FIELDS, "chunks")}
    labels: dict[str, list[str]] = {name: [] for name in LABEL_FIELDS}
    known_labels: dict[str, str] = {}  # one string object for a million equal labels
    pools: dict[tuple[str, str, str], Pool] = {}
    timeline, errors, stream = _Timeline(), Counter[str](), iter(records)
    while batch := list(_take_batch(stream)):
        for name in NUMBER_FIELDS:
            numbers[name].append(np.array([getattr(record, name) for record in batch], dtype=float))
        for name in ACCEPTANCE_FIELDS:
            numbers[name].append(
                np.array([getattr(each.acceptance, name, None) for each in batch], dtype=float)
            )
        numbers["chunks"].append(np.array([len(record.chunk_ms) for record in batch], dtype=float))
        good: dict[tuple[str, str, str], list[Record]] = {}
        for record in batch:
            group = (record.category or "", record.adapter or BASE_MODEL, str(record.turn))
            for name, value in zip(
                LABEL_FIELDS, (record.status, record.token_source or "", *group), strict=True
            ):
                labels[name].append(known_labels.setdefault(value, value))
            if record.status == "ok":
                good.setdefault(group, []).append(record)
            elif (message := record.error or record.status) in errors or len(errors) < MAX_DISTINCT_ERRORS:
                errors[message] += 1
        for group, members in good.items():
            _pool(members, pools.setdefault(group, Pool()), timeline)
    return RequestTable(
        {name: np.concatenate(parts or [np.zeros(0)]) for name, parts in numbers.items()},
        {name: np.array(values, dtype=object) for name, values in labels.items()},
        pools,
        np.trim_zeros(timeline.tokens, "b"),
        errors,
    )


def _take_batch(records: Iterator[Record]) -> Iterator[Record]:
    chunks = 0
    for record in islice(records, BATCH_RECORDS):
        yield record
        chunks += len(record.chunk_ms)
        if chunks > BATCH_RECORDS * 500:
            return


class _Timeline:
    def __init__(self) -> None:
        self.tokens: Floats = np.zeros(0)

    def add(self, times_s: Floats, tokens: Floats) -> None:
        bins = np.maximum(times_s / TIMELINE_BIN_S, 0).astype(np.int64)
        first, last = bins.min(), bins.max()
        if last >= len(self.tokens):
            self.tokens = np.pad(self.tokens, (0, 2 * last + 1 - len(self.tokens)))
        self.tokens[first : last + 1] += np.bincount(bins - first, tokens)


def _pool(records: list[Record], pool: Pool, timeline: _Timeline) -> None:
    for record in records:
        if record.acceptance and record.acceptance.accepted_per_position:
            pool.accepted_per_position.update(dict(enumerate(record.acceptance.accepted_per_position)))
    records = [record for record in records if record.chunk_ms]
    if not records:
        return
    chunks = np.array([len(record.chunk_ms) for record in records])
    times_ms = np.fromiter(chain.from_iterable(record.chunk_ms for record in records), float, chunks.sum())
    gaps_ms = np.delete(np.diff(times_ms), np.cumsum(chunks)[:-1] - 1)  # not those between two requests
    pool.gaps_us.add(np.rint(gaps_ms * 1000).astype(np.int64))
    # A chunk's own token count is unknown, so a request's tokens are spread evenly over its chunks.
    tokens_per_chunk = np.array([record.output_tokens or 0 for record in records]) / chunks
    sent_s = np.array([record.sent_s or 0.0 for record in records])
    timeline.add(np.repeat(sent_s, chunks) + times_ms / 1000, np.repeat(tokens_per_chunk, chunks))
