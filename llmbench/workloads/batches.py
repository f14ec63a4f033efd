"""Turns a workload's prompts into texts to embed, or into queries and documents to rank."""

import dataclasses
from collections.abc import Callable

from msgspec.structs import replace

from llmbench.config.workload import (
    AgentConfig,
    DatasetConfig,
    PoissonConfig,
    RecordingConfig,
    WorkloadConfig,
)
from llmbench.core.errors import UserError
from llmbench.core.plan import Conversation, Lane, Synthetic, Turn
from llmbench.endpoints import ENDPOINTS
from llmbench.workloads.prompts import plain_text
from llmbench.workloads.variation import salt_of

DEFAULT_QUERY_TOKENS = 16
DEFAULT_DOCUMENTS = 8
# Planned as the output length, so that a timed closed loop has enough of these quick requests.
MIN_EQUIVALENT_TOKENS = 4


def batch_size_of(workload: WorkloadConfig) -> int | None:
    """The number of texts in each request, or None if the endpoint takes no batches.

    Refuses keys that would have no effect.
    """
    endpoint = ENDPOINTS.get(workload.endpoint or "")
    if isinstance(workload, PoissonConfig) and workload.query_len and not (endpoint and endpoint.takes_query):
        raise UserError(
            "workload.query_len is the length of a query to rank by: set workload.endpoint=rerank"
        )
    if endpoint is None or endpoint.takes != "batch":
        if workload.batch_size is not None:
            names = " or ".join(name for name, each in ENDPOINTS.items() if each.takes == "batch")
            raise UserError(f"workload.batch_size needs workload.endpoint={names}")
        return None
    if isinstance(workload, AgentConfig):
        raise UserError(f"An agent needs answers, and workload.endpoint={workload.endpoint} generates none")
    if workload.output_len not in (None, type(workload).output_len):
        raise UserError(
            f"workload.output_len has no effect on {workload.endpoint}, which generates no tokens"
        )
    return workload.batch_size or (DEFAULT_DOCUMENTS if endpoint.takes_query else 1)


def load_batches(workload: WorkloadConfig, size: int, load: Callable[[WorkloadConfig], Lane]) -> Lane:
    """`num_prompts` and `rate` count requests, each of `size` texts. Only a row's first turn is used."""
    name = str(workload.endpoint)
    takes_query = ENDPOINTS[name].takes_query
    # A data set needs the name to find its texts or documents. Other readers would take it as the rows' own.
    hint = name if isinstance(workload, DatasetConfig) else None
    workload = dataclasses.replace(workload, endpoint=hint, output_len=max(size, MIN_EQUIVALENT_TOKENS))
    lane = load(workload)
    if any(turn.inputs is not None for turn in lane.turns()):
        if any(turn.inputs is None or bool(turn.prompt) != takes_query for turn in lane.turns()):
            raise UserError(
                f"Some rows of {lane.source.name} are not for {name}. Leave workload.endpoint out"
            )
        if workload.batch_size is not None:
            raise UserError(
                f"The rows of {lane.source.name} are batches already. Leave workload.batch_size out"
            )
        return lane.map_turns(lambda turn: replace(turn, max_tokens=0, endpoint=name))
    if lane.is_synthetic:
        query_len = getattr(workload, "query_len", None) or DEFAULT_QUERY_TOKENS
        rows = [_synthetic(each, size, query_len if takes_query else 0) for each in lane.conversations]
        lane = replace(lane, conversations=tuple(rows))
    else:
        lane = _text_batches(lane, workload, size, takes_query, load)
    return lane.map_turns(lambda turn: replace(turn, endpoint=name))


def _synthetic(row: Conversation, size: int, query_len: int) -> Conversation:
    recipe = row.turns[0].prompt
    if not isinstance(recipe, Synthetic):
        raise UserError("Rows of text and rows of lengths can't be batched together")
    query = Synthetic(query_len, recipe.stream ^ salt_of("query")) if query_len else ""
    return _request(row, query, replace(recipe, count=size))


def _text_batches(
    lane: Lane, workload: WorkloadConfig, size: int, takes_query: bool, load: Callable[[WorkloadConfig], Lane]
) -> Lane:
    """Requests take the file's texts in order. A query is ranked against the texts that follow it."""
    step = size + takes_query
    rows, pool = _requests_and_pool(lane, workload, step, load)
    texts = [plain_text(prompt) for each in pool if not isinstance(prompt := each.turns[0].prompt, Synthetic)]
    sends_each_once = (len(rows) - 1) * step < len(texts)

    def text_at(place: int) -> str:
        lap, at = divmod(place, len(texts))
        return f"{lap:06d} {texts[at]}" if lap and workload.unique_prompts else texts[at]

    # When each text is sent once, the last batch of embeddings is the short remainder.
    places = range(len(rows) * step)[: len(texts) if sends_each_once and not takes_query else None]
    requests = []
    for index, row in enumerate(rows):
        batch = [text_at(place) for place in places[index * step : (index + 1) * step]]
        request = _request(row, batch[0] if takes_query else "", tuple(batch[takes_query:]))
        requests.append(request if step == 1 else replace(request, category=None))
    notes = tuple(note for note in lane.source.notes if "output_len" not in note)
    lane = replace(lane, conversations=tuple(requests), source=replace(lane.source, notes=notes))
    lane = lane.noting(
        f"{len(requests):,} requests take {step} texts each, from the rows' first prompts in order."
    )
    if sends_each_once or workload.unique_prompts:
        return lane
    repeats = (
        f"The {len(texts):,} texts repeat to fill the batches, so cache hits may make the server look faster. "
        "Set workload.unique_prompts=true to start each repeat differently."
    )
    return lane.noting(repeated_prompts=repeats)


def _requests_and_pool(
    lane: Lane, workload: WorkloadConfig, step: int, load: Callable[[WorkloadConfig], Lane]
) -> tuple[tuple[Conversation, ...], tuple[Conversation, ...]]:
    """The rows whose times the requests take, and the rows whose texts fill them."""
    count = max(workload.num_prompts or 0, 0)
    keeps_times = isinstance(workload, RecordingConfig) and workload.keep_times and not workload.stages
    if keeps_times and lane.is_open_loop and lane.source.time_unit is not None:
        rate = workload.rate and workload.rate * step
        pool = load(dataclasses.replace(workload, rate=rate, num_prompts=count * step)).conversations
        return pool[::step], pool
    every_row = dataclasses.replace(
        workload, num_prompts=0, duration_s=None, stages=[], rate=None, concurrency=1
    )
    pool = load(every_row).conversations
    sends_all = len(lane.conversations) == len(pool) and not (count or workload.duration_s or workload.stages)
    return lane.conversations[: -(-len(pool) // step) if sends_all else None], pool


def _request(row: Conversation, query: str | Synthetic, inputs: tuple[str, ...] | Synthetic) -> Conversation:
    return replace(row, turns=(Turn(query, 0, at_s=row.turns[0].at_s, inputs=inputs),))
