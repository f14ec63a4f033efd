"""Traces of lengths whose requests wait for one another: AIPerf's sessions and WEKA's."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from itertools import count

from msgspec.structs import replace

from llmbench.config.workload import MAX_INPUT_TOKENS, MAX_OUTPUT_TOKENS, MAX_SPAN_S, TraceConfig
from llmbench.core.plan import Recorded, Synthetic, Turn
from llmbench.sources.columns import NamedRow, block_ids
from llmbench.sources.files import FieldError
from llmbench.sources.nested import Row, as_mapping, parse_cell
from llmbench.sources.requests import Reading, Request, lengths_turn

AIPERF_BLOCK_TOKENS = 512
ADDED_TOKENS_NOTE = (
    "A row without a time continues its session, and its input length is what it adds to the history."
)
WEKA_NAMES = {"input_len": "in", "output_len": "out", "hash_ids": "hash_ids", "think_s": "think_time"}


class _Lengths:
    """Makes the turn of a row of lengths, and numbers the blocks in order of appearance."""

    def __init__(self, reading: Reading) -> None:
        assert isinstance(reading.workload, TraceConfig)
        self.reading, self.workload = reading, reading.workload
        self._numbers: dict[Hashable, int] = defaultdict(count().__next__)

    def turn(self, row: NamedRow, block_size: int, scope: Hashable = None) -> Turn:
        inputs = row.number("input_len", 0, MAX_INPUT_TOKENS, whole=True) or self.workload.input_len
        outputs = row.number("output_len", 0, MAX_OUTPUT_TOKENS, whole=True) or self.workload.output_len
        stream = self.reading.ledger.rows - 1
        turn = lengths_turn(stream, "completions", Recorded(prompt_tokens=inputs, output_tokens=outputs))
        ids = block_ids(row.names.get("hash_ids", ""), row.get("hash_ids"))
        blocks = tuple(self._numbers[scope, each] for each in ids)
        recipe = Synthetic(
            inputs or 0, stream, blocks, (self.workload.block_size or block_size) * bool(blocks)
        )
        return replace(turn, prompt=recipe, max_tokens=outputs, exact_output=True, think_s=row.pause_s())


class AiperfReader(_Lengths):
    """A row without a time continues its session after `delay` ms, and counts only the tokens that it adds."""

    def __init__(self, reading: Reading) -> None:
        super().__init__(reading)
        self._open: dict[str | None, tuple[list[str], tuple[int, ...]]] = {}
        """For each session: the id of its last request, and its first block."""
        reading.ledger.unused_fields |= reading.unused_columns("endpoint", "max_tokens", "ttft_ms", "e2el_ms")

    def __call__(self, raw: Row) -> Request:
        row = NamedRow(self.reading.file.plain(raw), self.reading.columns)
        turn, session = self.turn(row, AIPERF_BLOCK_TOKENS), row.label("session")
        recipe = turn.prompt
        assert isinstance(recipe, Synthetic)
        if session is None or session not in self._open or row.get("time") is not None:
            after, opening = None, recipe.blocks[:1]
        else:
            after, opening = self._open[session]
            if not recipe.blocks or recipe.blocks[:1] != opening:  # or else it holds its history already
                turn = replace(turn, prompt=replace(recipe, follows=True))
                self.reading.ledger.remarks[ADDED_TOKENS_NOTE] = None
        self._open[session] = ([str(recipe.stream)], opening)
        return Request(
            (turn,),
            row.get("time"),
            category=row.label("category"),
            adapter=row.label("adapter"),
            after=after,
        )


def weka_requests(trace: Row) -> Iterator[Row]:
    """A trace's requests and its subagents', each with the trace itself under `trace`."""
    trace.setdefault("id", object())
    if not isinstance(requests := parse_cell(trace.get("requests")), list):
        raise FieldError("requests", "must be a list")
    for request in map(as_mapping, requests):
        if request.get("type") != "subagent":
            yield request | {"trace": trace}
            continue
        for inner in weka_requests(trace | {"requests": request.get("requests") or []}):
            at_s, spawned_s = (
                NamedRow({"t": parse_cell(each.get("t"))}, {"t": "t"}).number("t", 0, MAX_SPAN_S) or 0
                for each in (inner, request)
            )
            # Some files count a subagent's times from its own start.
            yield inner | {"t": at_s + spawned_s if at_s < spawned_s else at_s, "trace": trace}


class WekaReader(_Lengths):
    """Each trace is one agent's session, whose times count from its own start and whose block ids are its own."""

    def __call__(self, raw: Row) -> Request:
        trace = raw["trace"]
        names = WEKA_NAMES | {name: name for name in ("t", "api_time", "ttft", "block_size")}
        row = NamedRow(
            {
                name: parse_cell(cell)
                for name, cell in (raw | {"block_size": trace.get("block_size")}).items()
            },
            names,
        )
        session = trace["id"] if isinstance(trace["id"], Hashable) else str(trace["id"])
        scope = None if trace.get("hash_id_scope") == "global" else session
        turn = self.turn(row, row.number("block_size", 1, MAX_INPUT_TOKENS, whole=True) or 1, scope)
        at_s, took_s, ttft_s = (row.number(name, 0, MAX_SPAN_S) for name in ("t", "api_time", "ttft"))
        if at_s is None:
            raise FieldError("t", "has no value")
        request = Request((turn,), at_s, session=session)
        if took_s is not None:
            request.end, request.first_token = at_s + took_s, ttft_s and at_s + ttft_s
            request.after_tool = "tool_result" in str(raw.get("input_types"))
        return request
