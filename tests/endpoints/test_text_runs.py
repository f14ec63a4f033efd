import json
import random

import pytest

from llmbench.endpoints import ENDPOINTS, decoder
from llmbench.endpoints.text_runs import find_text_run
from tests.scripted import DONE, delta, event, usage

TEXTS = [" the", "a", "", "é日本", 'say "a","b"', "back\\", "\n\ndata: ", '"content": "', "\0"]
ODD_EVENTS = [
    b": ping\n\n",
    b"event: error\n",
    b"data: {broken\n\n",
    b'data: {"choices": [{"index": 0, "delta": {"content": "a", "b"}, "finish_reason": null}]}\n\n',
    delta(reasoning="hm"),
    delta(content="x", reasoning_content="y"),
    delta("stop", content="end"),
    usage(7),
    event(error={"message": "no"}),
]
SHAPES = {
    "chat": lambda text: delta(content=text),
    "completions": lambda text: event(id="1", choices=[{"text": text, "finish_reason": None}]),
    "escaped and compact": lambda text: (
        b"data:%s\n\n" % json.dumps({"choices": [{"delta": {"content": text}}]}, separators=",:").encode()
    ),
    "an unknown field": lambda text: delta(content=text, musing="..."),
    "reasoning beside the text": lambda text: delta(content=text, reasoning="hm"),
    "a text elsewhere": lambda text: event(note={"text": text}, choices=[{"delta": {"content": "same"}}]),
}


def decoded(body, slice_bytes):
    reader = ENDPOINTS["chat"].decoder()
    for start in range(0, len(body), slice_bytes):
        reader.feed(body[start : start + slice_bytes])
    return reader.finish(), reader.textless_ends


@pytest.mark.parametrize("shape", SHAPES)
def test_a_reply_is_the_same_whether_its_events_are_read_in_runs_or_one_by_one(shape, monkeypatch):
    runs = []

    def finding(*arguments):
        runs.append(find_text_run(*arguments))
        return runs[-1]

    for chance in map(random.Random, range(60)):
        events = [SHAPES[shape](chance.choice(TEXTS)) for _ in range(chance.randrange(10, 120))]
        for odd in chance.sample(ODD_EVENTS, chance.randrange(3)):
            events.insert(chance.randrange(len(events)), odd)
        body, slice_bytes = b"".join(events) + DONE, chance.randrange(1100, 6000)
        monkeypatch.setattr(decoder, "find_text_run", finding)
        in_runs = decoded(body, slice_bytes)
        monkeypatch.setattr(decoder, "find_text_run", lambda *_: None)
        assert in_runs == decoded(body, slice_bytes)
    assert any(runs) == (shape not in ("reasoning beside the text", "a text elsewhere"))
