"""Replies are built from known token times. Whatever their spelling and chunking, a figure is right or flagged."""

import asyncio
import random
from dataclasses import dataclass, replace
from itertools import product
from types import SimpleNamespace

import pytest

from llmbench.core.records import Record
from llmbench.core.redaction import Secrets
from llmbench.endpoints.target import Request, Route
from llmbench.load.exchange import Exchange
from llmbench.load.recording import note_answer, note_times
from llmbench.load.tape import Tape
from tests.endpoints.replies import named
from tests.measure.made_records import checks_of, summary_of
from tests.scripted import DONE, delta, event

NO_TOKENIZER = SimpleNamespace(secrets=Secrets(), bodies=SimpleNamespace(count_tokens=lambda _: None))
WORDS = (" a", " the", " token", " of", " buffering", ",", " is")


@dataclass(frozen=True)
class Truth:
    ttft_ms: float
    gap_ms: float
    prompt: int
    cached: int
    answer: int
    reasoning: int
    shows_reasoning: bool

    @property
    def output(self):
        return self.answer + self.reasoning

    @property
    def hidden(self):
        return 0 if self.shows_reasoning else self.reasoning


def openai(t):
    counts = {"prompt_tokens": t.prompt, "completion_tokens": t.output, "total_tokens": t.prompt + t.output}
    return counts | {
        "prompt_tokens_details": {"cached_tokens": t.cached},
        "completion_tokens_details": {"reasoning_tokens": t.reasoning},
    }


def without(usage, *names):
    return {name: value for name, value in usage.items() if name not in names}


def last_event(usage):
    return event(choices=[], usage=usage)


def anthropic(t):
    return {
        "input_tokens": t.prompt - t.cached,
        "cache_read_input_tokens": t.cached,
        "output_tokens": t.output,
    }


def responses(t):
    names = {"prompt": "input", "completion": "output"}
    return {
        "_".join(names.get(word, word) for word in name.split("_")): value
        for name, value in openai(t).items()
    }


def with_thinking(t):
    return anthropic(t) | {"output_tokens_details": {"thinking_tokens": t.reasoning}}


DETAILS = ("prompt_tokens_details", "completion_tokens_details")
CHAT_ENDINGS = {
    "openai": lambda t: last_event(openai(t)),
    "reasoning outside": lambda t: last_event(openai(t) | {"completion_tokens": t.answer}),
    "reasoning outside, no total": lambda t: last_event(
        without(openai(t), "total_tokens") | {"completion_tokens": t.answer}
    ),
    "reasoning in the total alone": lambda t: last_event(
        without(openai(t), DETAILS[1]) | {"completion_tokens": t.answer}
    ),
    "cache outside": lambda t: last_event(openai(t) | {"prompt_tokens": t.prompt - t.cached}),
    "deepseek": lambda t: last_event(without(openai(t), DETAILS[0]) | {"prompt_cache_hit_tokens": t.cached}),
    "flat details": lambda t: last_event(
        without(openai(t), *DETAILS) | {"cached_tokens": t.cached, "reasoning_tokens": t.reasoning}
    ),
    "litellm": lambda t: last_event(openai(t) | {"cache_read_input_tokens": t.cached}),
    "input and output": lambda t: last_event(responses(t)),
    "anthropic's names": lambda t: last_event(with_thinking(t)),
    "floats": lambda t: last_event(openai(t) | {"completion_tokens": float(t.output)}),
    "groq": lambda t: event(choices=[{"delta": {}}], x_groq={"usage": openai(t)}),
    "in the choice": lambda t: event(choices=[{"delta": {}, "usage": openai(t)}]),
    "then zeros": lambda t: last_event(openai(t)) + last_event({"prompt_tokens": 0, "completion_tokens": 0}),
    "on every event": lambda t: last_event(openai(t)),
    "none": lambda t: b"",
}


def output_event(spelling, text, is_thought, tokens_so_far):
    if spelling == "responses":
        return named(f"response.{'reasoning' if is_thought else 'output'}_text.delta", delta=text)
    if spelling == "messages":
        return named("content_block_delta", delta={"thinking" if is_thought else "text": text})
    usage = {"completion_tokens": tokens_so_far} if spelling == "on every event" else None
    return event(choices=[{"delta": {"reasoning" if is_thought else "content": text}}], usage=usage)


def ending(spelling, truth):
    if spelling == "responses":
        return named("response.completed", response={"status": "completed", "usage": responses(truth)})
    if spelling == "messages":
        return named("message_delta", delta={"stop_reason": "end_turn"}, usage=with_thinking(truth))
    return delta("stop") + CHAT_ENDINGS[spelling](truth) + DONE


# How many tokens the first event holds, how many each later one, and how many events a proxy holds back.
CHUNKINGS = {
    "a token an event": lambda draw: (1, lambda: 1, 1),
    "speculation": lambda draw: (1, lambda: draw.randint(1, 5), 1),
    "large first event": lambda draw: (draw.randint(12, 20), lambda: 1, 1),
    "one event": lambda draw: (10_000, lambda: 1, 1),
    "all buffered": lambda draw: (1, lambda: 1, 10_000),
    "buffered in blocks": lambda draw: (1, lambda: 1, draw.randint(10, 25)),
}


def timed_events(spelling, chunking, truth, draw):
    """An event leaves when its last token is made, and arrives when the last event held back with it leaves."""
    size, later_size, held = CHUNKINGS[chunking](draw)
    events, made = [], truth.hidden
    while made < truth.output:
        is_thought = made < truth.reasoning
        size = min(size, (truth.reasoning if is_thought else truth.output) - made)
        made += size
        text = "".join(draw.choices(WORDS, k=size))
        events.append(
            (truth.ttft_ms + (made - 1) * truth.gap_ms, output_event(spelling, text, is_thought, made))
        )
        size = 10_000 if chunking == "one event" else later_size()
    groups = [events[start : start + held] for start in range(0, len(events), held)]
    writes = [(group[-1][0], b"".join(data for _, data in group)) for group in groups]
    return [*writes, (writes[-1][0], ending(spelling, truth))]


async def record_of(number, spelling, writes, draw):
    tape = Tape(number, 1 << 30)
    for at_ms, data in writes:
        cut = draw.randrange(len(data))
        for part in filter(None, (data[:cut], data[cut:])):
            tape.note_read(number + at_ms / 1000)
            tape.data += part
    exchange = Exchange(number, tape, sent_s=number, ended_s=tape.heard_s, http_status=200)
    endpoint = spelling if spelling in ("responses", "messages") else "chat"
    record = Record(str(number), "cancelled", endpoint=endpoint, scheduled_s=number, ready_s=number)
    await note_answer(record, exchange, Request(Route(""), b"", 0), NO_TOKENIZER)
    note_times(record, exchange, 0)
    return record


def summarised(spelling, chunking, truth, draw):
    async def records():
        return [
            await record_of(10 * number, spelling, timed_events(spelling, chunking, truth, draw), draw)
            for number in range(3)
        ]

    return summary_of(asyncio.run(records()), prefix_sharing=True)


def truths(draw):
    for reasoning, shows in [(0, True), (40, True), (40, False), (draw.randint(5, 25), True)]:
        prompt = draw.randint(20, 500)
        # A total that is larger by a number that equals both counts would fit either explanation.
        cached = draw.choice([count for count in range(prompt) if count != reasoning])
        times = (draw.uniform(60, 400), draw.uniform(8, 40))
        yield Truth(*times, prompt, cached, draw.randint(26, 38), reasoning, shows)


@pytest.mark.parametrize(
    ("spelling", "chunking"), list(product([*CHAT_ENDINGS, "responses", "messages"], CHUNKINGS))
)
def test_each_figure_is_right_or_flagged(spelling, chunking):
    draw = random.Random(f"{spelling} {chunking}")
    for truth in truths(draw):
        if spelling == "reasoning outside, no total" and chunking != "a token an event":
            # Such a usage is ambiguous unless the reasoning outnumbers the answer or the events the tokens.
            truth = replace(truth, reasoning=truth.reasoning and 40)
        summary = summarised(spelling, chunking, truth, draw)
        checks = set(checks_of(summary))
        assert summary["completed"] == 3
        if spelling == "none":
            assert "token_counts" in checks
            continue
        totals = [summary[key] for key in ("total_input_tokens", "cached_tokens", "total_output_tokens")]
        assert totals == [3 * truth.prompt, 3 * truth.cached, 3 * truth.output], truth
        flags = checks & {"buffering", "large_first_chunk", "hidden_reasoning"}
        assert summary["median_e2el_ms"] == pytest.approx(
            truth.ttft_ms + (truth.output - 1) * truth.gap_ms, abs=0.01
        )
        assert flags or summary["median_ttft_ms"] == pytest.approx(truth.ttft_ms, abs=0.01), truth
        assert flags or summary["median_tpot_ms"] == pytest.approx(truth.gap_ms, rel=0.001), truth
        if "buffering" not in checks:  # the figure that an SLO is judged by
            assert summary["median_decode_tpot_ms"] == pytest.approx(truth.gap_ms, rel=0.25), truth
        if chunking in ("a token an event", "speculation") and not truth.hidden:
            assert not flags | (checks & {"token_counts", "implausible_usage"}), truth


@pytest.mark.parametrize(
    ("completion", "total", "output"), [(5, 55, 45), (45, 55, 45), (45, None, 45), (5, None, 45)]
)
def test_reasoning_is_counted_once(completion, total, output):
    usage = {"prompt_tokens": 10, "completion_tokens": completion, "total_tokens": total}
    usage["completion_tokens_details"] = {"reasoning_tokens": 40}
    writes = [(10 * (at + 1), output_event("openai", " a", at < 40, at)) for at in range(45)]
    writes.append((450, delta("stop") + last_event(usage) + DONE))
    summary = summary_of([asyncio.run(record_of(0, "openai", writes, random.Random(0)))])
    assert (summary["total_output_tokens"], summary["median_tpot_ms"]) == (output, pytest.approx(10))


def test_the_servers_own_count_of_the_first_event_is_used():
    writes = [(100 + 20 * at, output_event("on every event", " a", False, 20 + at)) for at in range(12)]
    record = asyncio.run(
        record_of(0, "on every event", [*writes, (320, delta("stop") + DONE)], random.Random(0))
    )
    assert record.first_chunk_tokens == 20
    assert summary_of([record])["median_decode_tpot_ms"] == pytest.approx(20)
