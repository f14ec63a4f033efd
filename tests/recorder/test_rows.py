import json
import random

import pytest

from llmbench.config.workload import TraceConfig
from llmbench.core.plan import Synthetic
from llmbench.recorder import rows
from llmbench.recorder.journal import Journal
from llmbench.recorder.relay import Capture
from llmbench.recorder.rows import RowMaker
from llmbench.sources.saved import read_trace, write_trace
from llmbench.workloads.build import build_plan
from tests.scripted import DONE, delta, usage

TOOLS = [
    {
        "type": "function",
        "function": {"name": "look", "parameters": {"properties": {"key": {"type": "string"}}}},
    }
]
CALL = {"id": "c1", "type": "function", "function": {"name": "look", "arguments": "{}"}}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


class Traffic:
    """Writes rows for requests with known times, as the proxy would."""

    def __init__(self, path, text=False):
        self.path, self._rows = path, RowMaker(text)
        self._journal = Journal(path, self._rows)

    def add(self, at_s, body, reply, endpoint="chat", ended_by="reply"):
        """The reply's first read comes after 100 ms, and its last after 500 ms."""
        start_s = self._rows._origin_s + at_s
        reads = [(start_s + (0.5 if index else 0.1), data) for index, data in enumerate(reply)]
        request = json.dumps({"model": "m"} | body).encode()
        self._journal._write(
            Capture(endpoint, request, None, start_s, start_s + 0.5, 200, None, reads, 0, ended_by)
        )

    def chat(self, at_s, messages, prompt_tokens, answer="Yes", **fields):
        first = delta(content=answer) if answer else delta(tool_calls=[CALL])
        counts = usage(10, prompt_tokens) if prompt_tokens else b""
        self.add(
            at_s, {"messages": messages, "stream": True} | fields, [first, delta("stop") + counts + DONE]
        )

    def plan(self, **values):
        return build_plan(TraceConfig(path=str(self.path), **values), 0)


def converse(traffic):
    opening = [said("system", "Guard the swordfish."), said("user", "Where is it?")]
    with_result = [
        *opening,
        said("assistant", None, tool_calls=[CALL]),
        said("tool", "Pond", tool_call_id="c1"),
    ]
    last = [*with_result, said("assistant", "Yes"), said("user", "Thanks")]
    fields = {"tools": TOOLS, "temperature": 0.5, "stop": []}
    traffic.chat(5, opening, 100, answer=None, **fields)
    traffic.chat(6, [said("user", "Another user")], 8)
    traffic.chat(7, with_result, 130, **fields)
    traffic.chat(12, last, 150, **fields)
    return [opening, with_result, last]


def test_with_text_a_replay_sends_the_same_requests_with_the_same_pauses(tmp_path):
    traffic = Traffic(tmp_path / "t.jsonl", text=True)
    prompts = converse(traffic)
    task, other = traffic.plan().conversations
    assert [(turn.prompt, turn.whole) for turn in task.turns] == [(prompt, True) for prompt in prompts]
    assert [(turn.at_s, turn.think_s) for turn in task.turns] == [(0, 0), (None, 1.5), (7, 4.5)]
    assert (other.turns[0].at_s, task.model, task.category) == (1, "m", "m")
    first = task.turns[0]
    assert (first.max_tokens, first.exact_output, first.sampling) == (
        10,
        True,
        {"tools": TOOLS, "temperature": 0.5},
    )
    assert (first.recorded.ttft_ms, first.recorded.e2el_ms, first.recorded.prompt_tokens) == (100, 500, 100)


def test_without_text_the_file_has_none_and_later_turns_grow_from_the_live_answer(tmp_path):
    traffic = Traffic(tmp_path / "t.jsonl")
    converse(traffic)
    assert not [
        word for word in ("swordfish", "Where", "Pond", "look", "Yes") if word in traffic.path.read_text()
    ]
    turns = traffic.plan().conversations[0].turns
    assert [(turn.prompt.length, turn.prompt.follows) for turn in turns] == [
        (100, False),
        (20, True),
        (10, True),
    ]
    assert turns[0].sampling == {"temperature": 0.5}
    assert traffic.plan().source.ideal_prefix_reuse == pytest.approx((110 + 140) / (100 + 8 + 130 + 150))


def test_an_answer_that_the_client_changed_is_not_taken_from_the_cache(tmp_path):
    traffic, question = Traffic(tmp_path / "t.jsonl"), said("user", "word " * 200)
    traffic.chat(0, [question], 200)
    traffic.chat(1, [question, said("assistant", "Edited"), said("user", "More")], 230)
    first, second = (turn.prompt for turn in traffic.plan().conversations[0].turns)
    assert (second.follows, second.length, second.blocks[:11]) == (False, 230, first.blocks[:11])


@pytest.mark.parametrize(("ended_by", "prompt_tokens"), [("reply", 105), ("client", 130)])
def test_a_prompt_that_cannot_hold_the_live_answer_keeps_its_own_length(tmp_path, ended_by, prompt_tokens):
    """The first answer had reasoning that the history leaves out, or its user gave up."""
    traffic, question = Traffic(tmp_path / "t.jsonl"), said("user", "Q")
    reply = [delta(content="Yes"), usage(10, 100) + (delta("stop") + DONE) * (ended_by == "reply")]
    traffic.add(0, {"messages": [question], "stream": True, "max_tokens": 20}, reply, ended_by=ended_by)
    traffic.chat(1, [question, said("assistant", "Yes"), said("user", "More")], prompt_tokens)
    second = traffic.plan().conversations[0].turns[1].prompt
    assert (second.follows, second.length) == (False, prompt_tokens)


def test_two_answers_to_one_history_run_in_parallel(tmp_path):
    traffic, start = Traffic(tmp_path / "t.jsonl"), [said("user", "Q")]
    traffic.chat(0, start, 9)
    for at_s, text in ((1, "left"), (1.1, "right")):
        traffic.chat(at_s, [*start, said("assistant", "Yes"), said("user", text)], 30)
    (task,) = traffic.plan().conversations
    assert [task.waits_for(turn) for turn in range(3)] == [(), (0,), (0,)]


def test_a_window_cuts_requests_and_keeps_a_later_turns_whole_length(tmp_path):
    traffic = Traffic(tmp_path / "t.jsonl")
    converse(traffic)
    assert [(turn.at_s, turn.prompt.length) for turn in traffic.plan(start_s=1.5, duration_s=2).turns()] == [
        (0, 130)
    ]


def test_hashes_differ_between_recordings_and_between_models(tmp_path):
    hashes = []
    for name in "ab":
        traffic = Traffic(tmp_path / name)
        for model in "xxy":
            traffic.chat(0, [said("user", "The same")], 9, model=model)
        hashes += [
            json.loads(line)["turns"][0]["prompt"]["blocks"][0]
            for line in traffic.path.open().readlines()[1:]
        ]
    assert (hashes[0] == hashes[1], len(set(hashes))) == (True, 4)


@pytest.mark.parametrize("seed", range(4))
def test_shared_text_becomes_about_as_many_shared_tokens(tmp_path, seed):
    """Tenants whose tokens are 2 to 7 bytes long, each with a system prompt of its own."""
    draw, traffic = random.Random(seed), Traffic(tmp_path / "t.jsonl")

    def words(count, size):
        return " ".join("".join(draw.choices("abcdef", k=size)) for _ in range(count))

    tenants = [(size, count := draw.randint(50, 900), words(count, size)) for size in (1, 3, 6)]
    seen, shared, total = set(), 0, 0
    for at_s in range(40):
        (size, system_tokens, system), own = draw.choice(tenants), draw.randint(20, 900)
        traffic.chat(at_s, [said("system", system), said("user", words(own, size))], system_tokens + own)
        shared, total = shared + system_tokens * (size in seen), total + system_tokens + own
        seen.add(size)
    plan = traffic.plan()
    assert sum(turn.prompt.length for turn in plan.turns()) == total
    assert plan.source.ideal_prefix_reuse == pytest.approx(shared / total, abs=0.03)


def test_replies_without_usage_give_estimated_lengths_and_a_warning(tmp_path):
    traffic = Traffic(tmp_path / "t.jsonl")
    traffic.chat(0, [said("user", "a" * 2000)], 1000)
    assert traffic.plan().source.warnings == {}
    traffic.chat(1, [said("user", "b" * 4000)], None)
    assert [turn.prompt.length for turn in traffic.plan().turns()] == [1000, pytest.approx(2000, rel=0.01)]
    assert (
        "1 of 2 recorded replies had no token counts" in traffic.plan().source.warnings["estimated_lengths"]
    )


def test_credentials_in_a_body_are_never_written(tmp_path):
    traffic = Traffic(tmp_path / "t.jsonl", text=True)
    remote = {"type": "mcp", "authorization": "hunter2", "headers": {"X": "hunter2"}}
    remote["server_url"] = "https://example.com/s/hunter2/mcp?t=hunter2"
    fields = {
        "api_key": "hunter2",
        "api_base": "https://me:hunter2@example.com/v1",
        "data_sources": [{"parameters": {"authentication": {"connection_string": "hunter2"}}}],
    }
    sampling = {"temperature": 0.699999988079071, "seed": 2**62, "stop": ["<end of a long turn>"]}
    traffic.chat(0, [said("user", "Hi")], 9, tools=[*TOOLS, remote], **fields, **sampling)
    assert "hunter2" not in traffic.path.read_text()
    kept = next(traffic.plan().turns()).sampling
    assert (kept["tools"][0], {key: kept[key] for key in sampling}) == (TOOLS[0], sampling)


def test_credentials_in_headers_and_queries_are_never_written(serve, record):
    proxy = record(serve(), text=True)
    body = {"max_tokens": 2, "messages": [said("user", "Hi")]}
    proxy.send(body, "/v1/chat/completions?key=hunter2", {"Authorization": "Bearer hunter2"})
    assert (len(proxy.rows()), "hunter2" in proxy.path.read_text()) == (1, False)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"response_format": {"type": "json_object"}}, (70, False)),
        ({"text": {"format": {"type": "json_object"}}}, (70, False)),
        ({"text": {"format": {"type": "text"}, "verbosity": "low"}}, (10, True)),
        ({"output_config": {"effort": "high"}}, (10, True)),
    ],
)
def test_the_recorded_length_is_forced_unless_a_schema_ends_the_answer(tmp_path, fields, expected):
    traffic = Traffic(tmp_path / "t.jsonl", text=True)
    traffic.chat(0, [said("user", "Hi")], 9, max_tokens=70, **fields)
    (turn,) = traffic.plan().turns()
    assert (turn.max_tokens, turn.exact_output) == expected


@pytest.mark.parametrize("text", [False, True])
def test_each_request_keeps_its_endpoint_and_an_export_replays_the_same(tmp_path, text):
    traffic = Traffic(tmp_path / "t.jsonl", text)
    converse(traffic)
    vectors = {"data": [{"embedding": [1]}] * 2, "usage": {"prompt_tokens": 12}}
    traffic.add(20, {"input": ["a", "b"]}, [json.dumps(vectors).encode()], "embeddings")
    plan = traffic.plan()
    last = plan.conversations[-1].turns[0]
    assert (plan.endpoints[0], last.endpoint, last.max_tokens) == ("chat", "embeddings", 0)
    assert last.inputs == (("a", "b") if text else Synthetic(6, 4, count=2))
    write_trace(plan, tmp_path / "plan.jsonl")
    assert build_plan(TraceConfig(path=str(tmp_path)), 0).conversations == plan.conversations


def test_a_recording_can_be_read_while_its_last_row_is_half_written(tmp_path):
    traffic = Traffic(tmp_path / "t.jsonl")
    converse(traffic)
    whole = traffic.path.read_bytes()
    last_row = whole.rindex(b"\n", 0, -1) + 1
    for end in [*range(last_row + 1, len(whole) - 2, 9), len(whole) - 2]:
        traffic.path.write_bytes(whole[:end])
        assert len(read_trace(traffic.path).requests) == 3, end


def test_only_the_latest_conversations_are_remembered(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "REMEMBERED_REQUESTS", 2)
    traffic = Traffic(tmp_path / "t.jsonl")
    for at_s, text in enumerate("abc"):
        traffic.chat(at_s, [said("user", text)], 9)
    for at_s, text in enumerate("ca", 5):
        traffic.chat(at_s, [said("user", text), said("assistant", "Yes"), said("user", "More")], 30)
    assert [len(each.turns) for each in traffic.plan().conversations] == [1, 1, 2, 1]
