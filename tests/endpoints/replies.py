"""Writes one known answer as each API would send it."""

import json
from dataclasses import dataclass

from tests.scripted import DONE, delta, event

GENERATING = ("chat", "completions", "responses", "messages")


@dataclass
class Answer:
    """Each piece is one event."""

    texts: tuple = ("Hé", "llo ", "世界")
    thoughts: tuple = ()
    arguments: tuple = ()
    """Those of one call of the tool `weather`."""
    prompt_tokens: int = 30
    cached_tokens: int = 16
    is_cut_short: bool = False

    @property
    def output_tokens(self):
        return len(self.texts + self.thoughts + self.arguments)

    def events(self, endpoint):
        return list(STREAMS[endpoint](self))

    def whole(self, endpoint):
        return json.dumps(WHOLES[endpoint](self)).encode()


def named(kind, **fields):
    return f"event: {kind}\n".encode() + event(type=kind, **fields)


def _chat_usage(answer):
    return {
        "prompt_tokens": answer.prompt_tokens,
        "completion_tokens": answer.output_tokens,
        "total_tokens": answer.prompt_tokens + answer.output_tokens,
        "prompt_tokens_details": {"cached_tokens": answer.cached_tokens},
    }


def _chat_finish(answer):
    return "length" if answer.is_cut_short else "tool_calls" if answer.arguments else "stop"


def _chat_call(arguments):
    return {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": arguments}}


def _chunk(data, kind="chat.completion.chunk"):
    return event(id="1", object=kind, created=0, model="m", **json.loads(data[5:]))


def _chat_stream(answer):
    yield _chunk(delta(role="assistant", content=""))
    yield from (_chunk(delta(reasoning_content=piece)) for piece in answer.thoughts)
    yield from (_chunk(delta(content=piece)) for piece in answer.texts)
    for index, piece in enumerate(answer.arguments):
        call = {"function": {"arguments": piece}} if index else _chat_call(piece)
        yield _chunk(delta(tool_calls=[call | {"index": 0}]))
    yield _chunk(delta(_chat_finish(answer)))
    yield _chunk(event(choices=[], usage=_chat_usage(answer))) + DONE


def _chat_whole(answer):
    message = {"role": "assistant", "content": "".join(answer.texts), "reasoning": "".join(answer.thoughts)}
    if answer.arguments:
        message["tool_calls"] = [_chat_call("".join(answer.arguments))]
    choice = {"index": 0, "message": message, "finish_reason": _chat_finish(answer)}
    head = {"id": "1", "object": "chat.completion", "created": 0, "model": "m"}
    return head | {"choices": [choice], "usage": _chat_usage(answer)}


def _completions_stream(answer):
    for text, finish in [*((piece, None) for piece in answer.texts), ("", _chat_finish(answer))]:
        yield _chunk(event(choices=[{"index": 0, "text": text, "finish_reason": finish}]), "text_completion")
    yield _chunk(event(choices=[], usage=_chat_usage(answer)), "text_completion") + DONE


def _completions_whole(answer):
    choice = {"index": 0, "text": "".join(answer.texts), "finish_reason": _chat_finish(answer)}
    return _chat_whole(answer) | {"object": "text_completion", "choices": [choice]}


def _responses_items(answer):
    """Each item as it begins and as it ends, with the name and pieces of its deltas."""
    if answer.thoughts:
        item = {"type": "reasoning", "id": "r", "summary": []}
        content = [{"type": "reasoning_text", "text": "".join(answer.thoughts)}]
        yield item, item | {"content": content}, "reasoning_text", answer.thoughts
    if answer.texts:
        item = {"type": "message", "id": "m", "role": "assistant", "status": "completed", "content": []}
        content = [{"type": "output_text", "text": "".join(answer.texts), "annotations": []}]
        yield item, item | {"content": content}, "output_text", answer.texts
    if answer.arguments:
        item = {"type": "function_call", "id": "f", "call_id": "call_1", "name": "weather", "arguments": ""}
        yield (
            item,
            item | {"arguments": "".join(answer.arguments)},
            "function_call_arguments",
            answer.arguments,
        )


def _responses_whole(answer):
    return {
        **{"id": "1", "object": "response", "created_at": 0, "model": "m"},
        **{"parallel_tool_calls": True, "tool_choice": "auto", "tools": []},
        "status": "incomplete" if answer.is_cut_short else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if answer.is_cut_short else None,
        "output": [ended for _, ended, _, _ in _responses_items(answer)],
        "usage": {
            "input_tokens": answer.prompt_tokens,
            "input_tokens_details": {"cached_tokens": answer.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": answer.output_tokens,
            "output_tokens_details": {"reasoning_tokens": len(answer.thoughts)},
            "total_tokens": answer.prompt_tokens + answer.output_tokens,
        },
    }


def _responses_stream(answer):
    final = _responses_whole(answer)
    opening = final | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
    yield named("response.created", sequence_number=0, response=opening)
    for index, (begun, ended, name, pieces) in enumerate(_responses_items(answer)):
        at = {"sequence_number": 0, "output_index": index}
        inside = at | {"item_id": begun["id"], "content_index": 0, "logprobs": []}
        yield named("response.output_item.added", item=begun, **at)
        if name == "output_text":
            yield named("response.content_part.added", part=ended["content"][0] | {"text": ""}, **inside)
        yield from (named(f"response.{name}.delta", delta=piece, **inside) for piece in pieces)
        yield named("response.output_item.done", item=ended, **at)
    yield named(f"response.{final['status']}", sequence_number=0, response=final)


def _messages_blocks(answer):
    """Each block as it begins, with the type and field of its deltas and their pieces."""
    if answer.thoughts:
        yield (
            {"type": "thinking", "thinking": "", "signature": ""},
            "thinking_delta",
            "thinking",
            answer.thoughts,
        )
    if answer.texts:
        yield {"type": "text", "text": ""}, "text_delta", "text", answer.texts
    if answer.arguments:
        block = {"type": "tool_use", "id": "call_1", "name": "weather", "input": {}}
        yield block, "input_json_delta", "partial_json", answer.arguments


def _messages_whole(answer):
    content = [
        block | ({field: "".join(pieces)} if field in block else {"input": json.loads("".join(pieces))})
        for block, _, field, pieces in _messages_blocks(answer)
    ]
    written = min(4, answer.prompt_tokens - answer.cached_tokens)
    return {
        **{"id": "1", "type": "message", "role": "assistant", "model": "m", "content": content},
        "stop_reason": "max_tokens"
        if answer.is_cut_short
        else "tool_use"
        if answer.arguments
        else "end_turn",
        "usage": {
            "input_tokens": answer.prompt_tokens - answer.cached_tokens - written,
            "cache_creation_input_tokens": written,
            "cache_read_input_tokens": answer.cached_tokens,
            "output_tokens": answer.output_tokens,
        },
    }


def _messages_stream(answer):
    final = _messages_whole(answer)
    opening = final | {"content": [], "stop_reason": None, "usage": final["usage"] | {"output_tokens": 1}}
    yield named("message_start", message=opening)
    for index, (block, kind, field, pieces) in enumerate(_messages_blocks(answer)):
        yield named("content_block_start", index=index, content_block=block) + named("ping")
        yield from (
            named("content_block_delta", index=index, delta={"type": kind, field: each}) for each in pieces
        )
        yield named("content_block_stop", index=index)
    usage = {"output_tokens": answer.output_tokens}
    yield named("message_delta", delta={"stop_reason": final["stop_reason"]}, usage=usage) + named(
        "message_stop"
    )


def embeddings(count, tokens=7):
    data = [{"object": "embedding", "index": index, "embedding": [0.5, -0.25]} for index in range(count)]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "model": "m", "data": data, "usage": usage}


def ranking(count, tokens=7):
    results = [{"index": index, "relevance_score": 1 / (1 + index)} for index in range(count)]
    return {"results": results, "usage": {"total_tokens": tokens}}


STREAMS = dict(
    zip(GENERATING, (_chat_stream, _completions_stream, _responses_stream, _messages_stream), strict=True)
)
WHOLES = {
    **dict(
        zip(GENERATING, (_chat_whole, _completions_whole, _responses_whole, _messages_whole), strict=True)
    ),
    "embeddings": lambda answer: embeddings(len(answer.texts), answer.prompt_tokens),
    "rerank": lambda answer: ranking(len(answer.texts), answer.prompt_tokens),
}
