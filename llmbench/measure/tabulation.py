"""Reads records into a table in one pass, in memory that does not grow with the number of chunks."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, compress, count, islice
from typing import Any

import numpy as np
from msgspec import structs

from llmbench.core.records import Record
from llmbench.measure.table import TIMELINE_BIN_S, Columns, Floats, Label, Mask, RequestTable
from llmbench.measure.tally import Integers, Tally

BASE_MODEL = "base"
BATCH_RECORDS = 1000
BATCH_CHUNKS = 100_000
MAX_DISTINCT_MESSAGES = 1000
SAME_BURST_MS = 0.2  # no model decodes this fast, so chunks this close together were delivered together
GAP_BITS = 40  # a cell and a gap in microseconds are counted as one integer, with the gap in the low bits

NUMBER_TYPES = (int, float, bool, int | None, float | None, bool | None)
NUMBER_FIELDS = [field.name for field in structs.fields(Record) if field.type in NUMBER_TYPES]
ACCEPTANCE_FIELDS = ("drafts", "draft_tokens", "accepted_tokens")
STREAM_COLUMNS = ("bursts", "first_burst_chunks", "second_chunk_ms", "last_chunk_ms")
LABEL_FIELDS = (
    *("status", "token_source", "finish_reason", "round"),
    *("category", "adapter", "turn", "endpoint", "tenant", "stage", "replica"),
)

Batch = dict[str, Sequence[Any]]
"""Each field of `Record`, with its value in each of some records."""


def tabulate(records: Iterable[Record], skip_s: float | None = None) -> RequestTable:
    """Every numeric field of `Record` becomes a column, and so do these.

    - `drafts`, `draft_tokens` and `accepted_tokens`, from the acceptance.
    - `conversation`, a number that is equal for the requests of one conversation.
    - `blank`, which is 1 for an answer that holds no tool call, and no text but white space.
    - `chunks`, `bursts` (runs of chunks that arrived together), `first_burst_chunks`, `second_chunk_ms` and
      `last_chunk_ms`. Where only a reply's first chunks were timed, its bursts are estimated from those.
    - `gaps`, the number of gaps that it gives to ITL, and `late_chunks`, the number that were read too late.

    The label `skipped` marks the requests that were scheduled before `skip_s`.
    """
    reader = _Reader(skip_s)
    stream = iter(records)
    while rows := [structs.astuple(record) for record in _take_batch(stream)]:
        reader.add(dict(zip(Record.__struct_fields__, zip(*rows, strict=True), strict=True)))
    return RequestTable(reader.finish())


def _take_batch(records: Iterator[Record]) -> Iterator[Record]:
    chunks = 0
    for record in islice(records, BATCH_RECORDS):
        yield record
        chunks += len(record.chunk_ms) + record.untimed_chunks
        if chunks > BATCH_CHUNKS:
            return


class _Reader:
    def __init__(self, skip_s: float | None) -> None:
        self.skip_s = skip_s
        derived = (
            *ACCEPTANCE_FIELDS,
            "conversation",
            "blank",
            "chunks",
            "gaps",
            "late_chunks",
            *STREAM_COLUMNS,
        )
        self.numbers: dict[str, list[Floats]] = {name: [] for name in (*NUMBER_FIELDS, *derived)}
        self.cells: dict[tuple[Any, ...], int] = defaultdict(count().__next__)
        self.cell_of_row: list[Integers] = [np.zeros(0, np.int64)]
        self.gaps = Tally()
        self.accepted_per_position: dict[int, Counter[int]] = defaultdict(Counter)
        self.tokens_by_bin: Floats = np.zeros(0)
        self.errors, self.invalid_reasons = Counter[str](), Counter[str]()

    def add(self, batch: Batch) -> None:
        numbers = {name: _column(batch[name]) for name in NUMBER_FIELDS}
        skipped = (numbers["scheduled_s"] < (self.skip_s or -np.inf)).tolist()
        keys = zip(*(batch[name] for name in LABEL_FIELDS), skipped, strict=True)
        cells = np.fromiter(map(self.cells.__getitem__, keys), np.int64, len(skipped))
        self.cell_of_row.append(cells)
        names = [name or own for name, own in zip(batch["conversation"], batch["id"], strict=True)]
        numbers["conversation"] = np.fromiter(map(hash, names), np.int64, len(names)).astype(float)
        has_no_text = _column([text is not None and (not text or text.isspace()) for text in batch["text"]])
        numbers["blank"] = has_no_text * (numbers["tool_calls"] == 0) if has_no_text.any() else has_no_text
        numbers |= self._add_acceptance(batch, cells) | self._add_chunks(batch, numbers, cells)
        for name, column in numbers.items():
            self.numbers[name].append(column)
        if batch["status"].count("ok") < len(cells):
            outcomes = zip(batch["status"], batch["error"], strict=True)
            _count(
                self.errors,
                (error or status for status, error in outcomes if status not in ("ok", "gave_up")),
            )
        _count(self.invalid_reasons, filter(None, batch["invalid_reason"]))

    def _add_acceptance(self, batch: Batch, cells: Integers) -> dict[str, Floats]:
        acceptances = batch["acceptance"]
        if not any(acceptances):
            return dict.fromkeys(ACCEPTANCE_FIELDS, _column(acceptances))
        for cell, acceptance in zip(cells.tolist(), acceptances, strict=True):
            if acceptance and acceptance.accepted_per_position:
                counts = self.accepted_per_position[cell]
                for position, accepted in enumerate(acceptance.accepted_per_position):
                    counts[position] += accepted
        return {
            name: _column([getattr(each, name, None) for each in acceptances]) for name in ACCEPTANCE_FIELDS
        }

    def _add_chunks(self, batch: Batch, numbers: dict[str, Floats], cells: Integers) -> dict[str, Floats]:
        all_chunks = np.fromiter(map(len, batch["chunk_ms"]), np.int64, len(cells))
        found = {"chunks": all_chunks + numbers["untimed_chunks"]}
        found |= {name: np.zeros(len(cells)) for name in ("gaps", "late_chunks")}
        found |= {name: np.full(len(cells), np.nan) for name in STREAM_COLUMNS}
        streamed = (all_chunks > 0) & (np.array(batch["status"], dtype=object) == "ok")
        if not streamed.any():
            return found
        chunks = all_chunks[streamed]
        firsts = np.cumsum(chunks) - chunks
        times_ms = np.fromiter(
            chain.from_iterable(compress(batch["chunk_ms"], streamed)), float, chunks.sum()
        )
        gaps_ms = np.diff(times_ms, prepend=0)
        found["second_chunk_ms"][streamed] = times_ms[firsts + (chunks > 1)]
        last_ms = np.fmax(times_ms[firsts + chunks - 1], numbers["last_untimed_chunk_ms"][streamed])
        found["last_chunk_ms"][streamed] = last_ms

        starts_burst = gaps_ms > SAME_BURST_MS
        starts_burst[firsts] = True
        burst_starts = np.append(np.flatnonzero(starts_burst), len(times_ms))
        first_bursts = np.searchsorted(burst_starts, firsts)
        timed_bursts = np.diff(first_bursts, append=len(burst_starts) - 1)
        found["bursts"][streamed] = timed_bursts * found["chunks"][streamed] / chunks
        found["first_burst_chunks"][streamed] = burst_starts[first_bursts + 1] - firsts

        # ITL is the gap between two bursts of a timed reply, unless the client read the second one late.
        is_late = _late_chunks(batch, streamed, firsts, gaps_ms)
        is_gap = starts_burst & ~is_late & np.repeat(numbers["chunks_timed"][streamed] == 1, chunks)
        is_gap[firsts] = False
        found["late_chunks"][streamed] = np.add.reduceat(is_late, firsts, dtype=np.int64)
        found["gaps"][streamed] = gaps = np.add.reduceat(is_gap, firsts, dtype=np.int64)
        keys = np.rint(gaps_ms[is_gap] * 1000).astype(np.int64) + np.repeat(cells[streamed] << GAP_BITS, gaps)
        weights = numbers["sample_weight"][streamed].astype(np.int64)
        self.gaps.add(np.repeat(keys, np.repeat(weights, gaps)) if weights.max() > 1 else keys)

        # A chunk's own token count is unknown, so a request's tokens are spread evenly over its chunks.
        sent_s, tokens = (np.nan_to_num(numbers[name][streamed]) for name in ("sent_s", "output_tokens"))
        per_chunk = tokens / found["chunks"][streamed]
        self._add_to_timeline(np.repeat(sent_s, chunks) + times_ms / 1000, np.repeat(per_chunk, chunks))
        if (untimed := numbers["untimed_chunks"][streamed].astype(np.int64)).any():
            from_s, to_s = sent_s + times_ms[firsts + chunks - 1] / 1000, sent_s + last_ms / 1000
            self._add_to_timeline(_evenly_spaced(from_s, to_s, untimed), np.repeat(per_chunk, untimed))
        return found

    def _add_to_timeline(self, times_s: Floats, tokens: Floats) -> None:
        bins = np.maximum(times_s / TIMELINE_BIN_S, 0).astype(np.int64)
        first, last = bins.min(), bins.max()
        if last >= len(self.tokens_by_bin):
            self.tokens_by_bin = np.pad(self.tokens_by_bin, (0, 2 * last + 1 - len(self.tokens_by_bin)))
        self.tokens_by_bin[first : last + 1] += np.bincount(bins - first, tokens)

    def finish(self) -> Columns:
        keys, counts = self.gaps.counted()
        cells, firsts = np.unique(keys >> GAP_BITS, return_index=True)
        gaps = zip(np.split(keys % (1 << GAP_BITS), firsts)[1:], np.split(counts, firsts)[1:], strict=True)
        return Columns(
            numbers={name: _joined(self.numbers.pop(name)) for name in list(self.numbers)},
            cell_of_row=np.concatenate(self.cell_of_row),
            labels={name: self._label(name, place) for place, name in enumerate((*LABEL_FIELDS, "skipped"))},
            gaps_us=dict(zip(cells.tolist(), gaps, strict=True)),
            accepted_per_position=dict(self.accepted_per_position),
            tokens_by_bin=np.trim_zeros(self.tokens_by_bin, "b"),
            errors=self.errors,
            invalid_reasons=self.invalid_reasons,
        )

    def _label(self, name: str, place: int) -> Label:
        unnamed = BASE_MODEL if name == "adapter" else None
        values = (unnamed if key[place] in (None, "") else key[place] for key in self.cells)
        code_of_value: dict[Any, int] = {}
        codes = [code_of_value.setdefault(value, len(code_of_value)) for value in values]
        return Label(code_of_value, np.array(codes, dtype=np.int64))


def _late_chunks(batch: Batch, streamed: Mask, firsts: Integers, gaps_ms: Floats) -> Mask:
    """`firsts` is where the chunks of each `streamed` record begin in `gaps_ms`."""
    is_late, rows = np.zeros(len(gaps_ms), bool), np.flatnonzero(streamed)
    for place in np.flatnonzero(np.array(batch["merged_chunks"])[rows]).tolist():
        row, first = rows[place], firsts[place]
        if (late := batch["late_chunks"][row]) is None:
            merged = np.flatnonzero(gaps_ms[first + 1 : first + len(batch["chunk_ms"][row])] == 0)
            late = [*merged, *(merged + 1)]
        is_late[first:][late] = True
    return is_late


def _evenly_spaced(starts: Floats, ends: Floats, counts: Integers) -> Floats:
    """For each start, that many points after it, of which the last is at its end."""
    steps_left = np.repeat(np.cumsum(counts), counts) - np.arange(counts.sum()) - 1
    return np.repeat(ends, counts) - steps_left * np.repeat((ends - starts) / np.maximum(counts, 1), counts)


def _column(values: Sequence[Any]) -> Floats:
    """Most fields hold one value throughout a run. Such a column takes no time and no memory."""
    if values[0] == values[-1] and values.count(values[0]) == len(values):
        return np.broadcast_to(np.array(values[0], dtype=float), len(values))
    return np.array(values, dtype=float)


def _joined(parts: list[Floats]) -> Floats:
    if not parts:
        return np.zeros(0)
    if all(part.strides == (0,) for part in parts) and len(np.unique([part[0] for part in parts])) == 1:
        return np.broadcast_to(parts[0][0], sum(map(len, parts)))
    return np.concatenate(parts)


def _count(counts: Counter[str], messages: Iterable[str]) -> None:
    for message in messages:
        if message in counts or len(counts) < MAX_DISTINCT_MESSAGES:
            counts[message] += 1
