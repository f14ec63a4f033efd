"""The rerank API of Cohere and Jina, which vLLM, SGLang and llama.cpp also serve."""

from typing import Any

import msgspec
from msgspec import Struct

from llmbench.endpoints.base import Batch, Endpoint, Fields
from llmbench.endpoints.decoder import ReplyDecoder, json_reader
from llmbench.endpoints.usage import Usage

KEPT_RANKS = 20


class _Result(Struct):
    index: int | None = None
    relevance_score: float | None = None
    score: float | None = None  # SGLang
    meta_info: Usage | None = None


class _Meta(Struct):
    tokens: Usage | None = None


class _Reply(Struct):
    results: list[_Result] = []
    data: list[_Result] = []  # Voyage
    usage: Usage | None = None
    meta: _Meta | None = None  # Cohere
    error: Any = None
    message: Any = None


_read_reply = json_reader(_Reply | list[_Result])


class _Decoder(ReplyDecoder):
    def take_whole(self, body: bytes, end: int) -> None:
        whole = _read_reply(body)
        if isinstance(whole, list):  # SGLang sends the results alone, each with its own count
            tokens = sum(each.meta_info.prompt_tokens or 0 for each in whole if each.meta_info)
            whole = _Reply(whole, usage=Usage(prompt_tokens=tokens))
        results = whole.results or whole.data
        if error := whole.error or (not results and whole.message):
            self.fail(error)
        if any(each.relevance_score is None and each.score is None for each in results):
            self.fail("a result has no score")
        self.add_results(len(results), whole.usage or (whole.meta and whole.meta.tokens), end)
        ranked = sorted(
            (-(each.relevance_score or each.score or 0), place if each.index is None else each.index)
            for place, each in enumerate(results)
        )
        self.reply.ranking = [index for _, index in ranked[:KEPT_RANKS]]


def _read_prompt(body: Fields) -> Batch:
    texts = [each["text"] if isinstance(each, dict) else each for each in body.pop("documents")]
    return Batch(msgspec.convert(texts, list[str]), msgspec.convert(body.pop("query"), str))


ENDPOINT = Endpoint(
    path="/rerank",
    takes="batch",
    write_prompt=lambda batch: {"query": batch.query, "documents": batch.inputs},
    read_prompt=_read_prompt,
    decoder=_Decoder,
    takes_query=True,
)
