"""The server notes the clock around each write, so these hold however busy the machine is."""

import sys
import threading
import time
from types import SimpleNamespace

import pytest

from llmbench.load import sockets
from tests.load.support import Load, Ticks, certified
from tests.scripted import DONE, delta, usage

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="kernel stamps need Linux")


class Stall:
    """A script and a watch. The client's event loop is blocked from before the first token until well after."""

    SECONDS = 0.06

    def __init__(self, headers_first=False, before=lambda: None):
        self._headers_first, self._before = headers_first, before
        self._asked, self._began, self._wrote, self._ended = (threading.Event() for _ in range(4))
        self._ticks_after = 0

    def script(self, call):
        call.raw(b"") if self._headers_first else None
        self._asked.set()
        self._began.wait(30)
        call.send(delta(content="a"))
        self._wrote.set()
        self._ended.wait(30)
        call.send(delta("length", content="b") + usage(2) + DONE, last=True)

    def watch(self, _):
        if self._began.is_set():
            self._ticks_after += 1
            if self._ticks_after == 5:  # the first token has been read
                self._ended.set()
        elif self._asked.is_set():
            self._before()
            self._began.set()
            self._wrote.wait(30)
            time.sleep(self.SECONDS)


@linux_only
@pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])
@pytest.mark.parametrize("headers_first", [False, True], ids=["token with the headers", "headers first"])
def test_a_stalled_client_still_gets_the_true_times(serve, tls, headers_first):
    context, ca_pem = certified()
    stall = Stall(headers_first)
    server = serve(stall.script, tls=context if tls else None)
    load = Load(server, ca_pem=ca_pem, watch=stall.watch)
    assert load.is_timed_by(load.only, load.only.ttft_ms, server.calls[0].writes[0])
    assert load.is_timed_by(load.only, load.only.e2el_ms, server.calls[0].writes[1])
    assert load.result.workers[0].clock == "kernel"
    assert load.result.workers[0].max_loop_delay_ms >= 45


def test_without_kernel_stamps_the_run_says_so_and_shows_the_stall(serve, monkeypatch):
    monkeypatch.setattr(sockets, "HAS_KERNEL_STAMPS", False)
    stall = Stall()
    load = Load(serve(stall.script), watch=stall.watch)
    assert load.result.workers[0].clock == "process"
    assert load.result.workers[0].max_loop_delay_ms >= 45
    assert (load.only.status, load.only.text) == ("ok", "ab")
    assert load.only.ttft_ms >= 60


def step_real_time(monkeypatch, step_s, in_stamps):
    real_time, timespec = time.time, sockets.TIMESPEC

    def unpack(stamp):
        seconds, nanoseconds = timespec.unpack(stamp)
        return seconds + step_s, nanoseconds

    monkeypatch.setattr(time, "time", lambda: real_time() + step_s)
    if in_stamps:
        monkeypatch.setattr(sockets, "TIMESPEC", SimpleNamespace(unpack=unpack))


@linux_only
@pytest.mark.parametrize("step_s", [-3600, 3600])
def test_stamps_stay_exact_after_the_real_time_clock_is_stepped(serve, monkeypatch, step_s):
    stall = Stall(before=lambda: step_real_time(monkeypatch, step_s, in_stamps=True))
    server = serve(stall.script)
    load = Load(server, watch=stall.watch)
    assert load.is_timed_by(load.only, load.only.ttft_ms, server.calls[0].writes[0])


@linux_only
@pytest.mark.parametrize("step_s", [-3600, 3600])
def test_a_stamp_from_before_a_step_gives_way_to_the_time_of_the_read(serve, monkeypatch, step_s):
    stall = Stall(before=lambda: step_real_time(monkeypatch, step_s, in_stamps=False))
    load = Load(serve(stall.script), watch=stall.watch)
    assert 60 <= load.only.ttft_ms <= load.only.e2el_ms < 60_000
    assert load.result.workers[0].clock == "process"


def test_chunks_that_share_a_read_are_counted(serve):
    record = Load(
        serve(lambda call: call.send(delta(content="a") * 3 + delta("stop") + DONE, last=True))
    ).only
    assert (len(record.chunk_ms), record.merged_chunks) == (3, 2)


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize("answers", [True, False])
def test_reasoning_starts_the_clock_and_the_answer_has_its_own(serve, field, answers):
    ticks = Ticks()

    def script(call):
        call.send(delta(role="assistant", content="") + b":\n\n")
        call.at(0.05)
        call.send(delta(**{field: "hm"}))
        ticks.wait()
        call.send(delta("stop", **{"content" if answers else field: "so"}) + usage(2) + DONE, last=True)

    record = Load(serve(script), watch=ticks).only
    assert 50 <= record.ttft_ms < record.e2el_ms
    assert record.first_answer_ms == (record.e2el_ms if answers else None)
    assert len(record.chunk_ms) == 2


def test_reasoning_that_is_never_streamed_is_noted(serve):
    counts = usage(9, completion_tokens_details={"reasoning_tokens": 8})
    record = Load(serve(lambda call: call.send(delta("stop", content="a") + counts + DONE, last=True))).only
    assert record.hidden_reasoning_tokens == 8


def test_tool_call_fragments_are_output(serve):
    fragment = delta(tool_calls=[{"index": 0, "function": {"arguments": "{"}}])
    record = Load(
        serve(lambda call: call.send(fragment * 2 + delta("tool_calls") + usage(7) + DONE, last=True))
    ).only
    assert (record.status, len(record.chunk_ms), record.output_tokens) == ("ok", 2, 7)


@pytest.mark.parametrize(
    ("body", "tokens", "source"),
    [
        (delta(content=" ") * 100 + usage(100), 100, "usage"),
        (delta(content=" ") * 100, 100, "chunks"),
        (delta(content="a b c ") * 2, 6, "tokenizer"),
    ],
    ids=["usage", "chunks", "tokenizer"],
)
def test_a_record_says_where_its_token_count_came_from(serve, body, tokens, source):
    record = Load(serve(lambda call: call.send(body + DONE, last=True))).only
    assert (record.output_tokens, record.token_source) == (tokens, source)


def test_an_event_split_over_writes_takes_the_time_of_its_end(serve):
    whole = delta("stop", content="中")

    def script(call):
        call.send(whole[: whole.index(b"\xe4") + 1])
        call.at(0.05)
        call.send(whole[whole.index(b"\xe4") + 1 :] + DONE, last=True)

    record = Load(serve(script)).only
    assert record.text == "中"
    assert record.ttft_ms >= 50
