"""The server notes the clock around each write, so these hold however busy the machine is."""

import ssl
import sys
import time

import pytest
import trustme

from llmbench.load import sockets
from tests.load.support import Load
from tests.scripted import DONE, delta, steady, usage

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="kernel stamps need Linux")


def stall_once(server, for_s):
    """Blocks the client's event loop from just after the request until past its first token."""
    stalled = []

    def watch(_):
        if server.calls and not stalled:
            stalled.append(time.sleep(for_s))

    return watch


def two_tokens(call):
    call.at(0.2)
    call.send(delta(content="a"))
    call.at(1.0)
    call.send(delta("length", content="b") + usage(2) + DONE, last=True)


@linux_only
@pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])
@pytest.mark.parametrize("headers_first", [False, True], ids=["token with the headers", "headers first"])
def test_a_stalled_client_still_gets_the_true_times(serve, tls, headers_first):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)

    def script(call):
        call.raw(b"") if headers_first else None
        two_tokens(call)

    server = serve(script, tls=context if tls else None)
    load = Load(server, ca_pem=authority.cert_pem.bytes().decode(), watch=stall_once(server, 0.4))
    assert load.is_timed_by(load.only, load.only.ttft_ms, server.calls[0].writes[0])
    assert load.is_timed_by(load.only, load.only.e2el_ms, server.calls[0].writes[1])
    assert load.result.workers[0].clock == "kernel"
    assert load.result.workers[0].max_loop_delay_ms >= 350


def test_without_kernel_stamps_the_run_says_so_and_shows_the_stall(serve, monkeypatch):
    monkeypatch.setattr(sockets, "HAS_KERNEL_STAMPS", False)
    server = serve(two_tokens)
    load = Load(server, watch=stall_once(server, 0.4))
    assert load.result.workers[0].clock == "process"
    assert load.result.workers[0].max_loop_delay_ms >= 350
    assert (load.only.status, load.only.text) == ("ok", "ab")
    assert load.only.ttft_ms >= 400


@linux_only
@pytest.mark.parametrize("step_s", [-3600, 3600])
def test_a_stepped_real_time_clock_cannot_move_a_time(serve, monkeypatch, step_s):
    real_time = time.time
    monkeypatch.setattr(
        time, "time", lambda: real_time() + step_s
    )  # the kernel's stamps stay where they were
    record = Load(serve(steady(0.05, 0.05))).only
    assert 50 <= record.ttft_ms <= record.e2el_ms < 10_000


def test_chunks_that_share_a_read_are_counted(serve):
    record = Load(
        serve(lambda call: call.send(delta(content="a") * 3 + delta("stop") + DONE, last=True))
    ).only
    assert (len(record.chunk_ms), record.merged_chunks) == (3, 2)


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize("answers", [True, False])
def test_reasoning_starts_the_clock_and_the_answer_has_its_own(serve, field, answers):
    def script(call):
        call.send(delta(role="assistant", content="") + b":\n\n")
        call.at(0.05)
        call.send(delta(**{field: "hm"}))
        call.at(0.5)
        call.send(delta("stop", **{"content" if answers else field: "so"}) + usage(2) + DONE, last=True)

    record = Load(serve(script)).only
    assert 50 <= record.ttft_ms < 500 <= record.e2el_ms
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
        call.at(0.2)
        call.send(whole[whole.index(b"\xe4") + 1 :] + DONE, last=True)

    record = Load(serve(script)).only
    assert record.text == "中"
    assert record.ttft_ms >= 200
