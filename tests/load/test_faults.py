import time

import pytest

from llmbench.core.plan import Conversation, Turn
from llmbench.load.http import MAX_ERROR_BYTES, MAX_REPLY_BYTES
from tests.load.support import Load, Ticks, certified, singles
from tests.scripted import DONE, delta, event, steady


def test_a_refusal_keeps_the_servers_message_and_is_never_retried(serve):
    def script(call):
        return call.refuse(503, {"error": {"message": "busy"}}) if call.number % 2 else steady()(call)

    server = serve(script)
    load = Load(server, singles(8), concurrency=1)
    assert load.statuses == ["ok", "error"] * 4
    assert len(server.calls) == 8
    failed = load.by_id["1/0"]
    assert (failed.error, failed.ttft_ms, failed.output_tokens) == ("HTTP 503: busy", None, None)


def test_a_redirect_is_a_failure_that_gives_the_new_address(serve):
    def script(call):
        call.head = b"HTTP/1.1 307 Go\r\nLocation: /v2/chat\r\nContent-Length: 0\r\n\r\n"
        call.raw(b"")

    server = serve(script)
    error = Load(server).only.error
    assert error.startswith("HTTP 307")
    assert "/v2/chat" in error
    assert len(server.calls) == 1


@pytest.mark.parametrize("ending", ["close", "reset", "bad framing"])
def test_a_connection_cut_mid_reply_is_an_error(serve, ending):
    ticks = Ticks()

    def script(call):
        for text in "ab":
            call.send(delta(content=text))
            ticks.wait()
        {"close": lambda: None, "reset": call.reset, "bad framing": lambda: call.raw(b"zz\r\n")}[ending]()

    record = Load(serve(script), watch=ticks, idle_timeout_s=20).only
    assert (record.status, record.text, record.output_tokens, record.ttft_ms) == ("error", "ab", None, None)


def test_an_error_event_before_a_cut_is_the_message(serve):
    ticks = Ticks()

    def script(call):
        call.send(delta(content="a"))
        ticks.wait()
        call.send(event(error={"message": "out of memory"}))

    assert Load(serve(script), watch=ticks).only.error == "out of memory"


def test_a_reply_ended_by_closing_is_whole(serve):
    def script(call):
        call.head = b"HTTP/1.0 200 OK\r\n\r\n"
        call.raw(delta(content="a"))
        call.at(0.05)
        call.raw(delta("stop", content="b") + DONE)

    record = Load(serve(script)).only
    assert (record.status, record.text) == ("ok", "ab")


@pytest.mark.slow
def test_a_silent_stream_times_out_and_a_slow_live_one_does_not(serve):
    def script(call):
        return steady(0.0, 0.05)(call) if call.body["user"] == "0/0" else call.at(60)

    load = Load(serve(script), singles(2, tokens=20), concurrency=2, idle_timeout_s=0.8)
    assert load.statuses == ["ok", "timeout"]
    assert "client.idle_timeout_s" in load.by_id["1/0"].error
    assert load.result.stop_reason is None


def test_a_stream_that_only_pings_meets_the_total_limit(serve):
    def script(call):
        while not call.stopping.wait(0.02):
            call.send(b":\n\n")

    record = Load(serve(script), total_timeout_s=0.15).only
    assert record.status == "timeout"
    assert "client.total_timeout_s" in record.error


def test_a_handshake_that_never_ends_meets_the_connect_limit(serve):
    server = serve()
    server.shutdown()  # it still listens, and accepts nothing
    server.url = server.url.replace("http", "https")
    record = Load(server, connect_timeout_s=0.1).only
    assert (record.status, record.sent_s) == ("timeout", None)
    assert "client.connect_timeout_s" in record.error


def test_an_untrusted_certificate_is_named(serve):
    assert "certificate" in Load(serve(tls=certified()[0])).only.error


@pytest.mark.slow
@pytest.mark.parametrize(("status", "limit"), [(200, MAX_REPLY_BYTES), (500, MAX_ERROR_BYTES)])
def test_an_endless_body_is_cut_off(serve, status, limit):
    def script(call):
        call.head = call.head.replace(b"200", b"%d" % status)
        call.send(b"data: ")
        while True:
            call.send(b"x" * 65536)

    server = serve(script)
    record = Load(server).only
    assert record.status == "error"
    assert len(record.error) < 2100
    assert ("cut off" if status == 200 else "HTTP 500") in record.error
    assert len(server.calls[0].writes) * 65536 < limit + (32 << 20)  # what the sockets' buffers can hold


def test_a_server_that_dies_ends_the_run(serve):
    def script(call):
        steady()(call)
        if call.number == 4:
            server.stop()

    server = serve(script)
    load = Load(server, singles(1000, every_s=0.02))
    assert 5 <= load.statuses.count("ok") <= len(load.records) < 200
    assert "stopped answering" in load.result.stop_reason


def test_a_server_that_hangs_ends_the_run(serve):
    load = Load(serve(lambda call: call.at(60)), singles(1000), concurrency=2, idle_timeout_s=0.1)
    assert load.statuses.count("timeout") >= 3  # the first two were in flight together, and count as one
    assert len(load.records) < 12
    assert "stopped answering" in load.result.stop_reason


@pytest.mark.slow
def test_a_user_who_gives_up_just_before_a_timeout_says_nothing_about_the_server(serve):
    """The client is stalled past both limits, so that their timers fire together."""
    server = serve(lambda call: call.at(60))
    load = Load(
        server,
        [Conversation("0", (Turn("a", 2, cancel_after_s=0.2),))],
        watch=lambda _: (
            time.sleep(0.7) if server.calls and time.monotonic() < server.calls[0].arrived + 0.7 else None
        ),
        idle_timeout_s=0.6,
    )
    assert (load.only.status, load.result.stop_reason) == ("gave_up", None)


def test_a_stop_keeps_what_finished_and_cancels_the_rest(serve):
    server = serve(lambda call: steady()(call) if call.number < 2 else call.at(60))
    load = Load(
        server, singles(10), concurrency=1, watch=lambda _: "told to" if len(server.calls) > 2 else None
    )
    assert load.statuses == ["ok", "ok", "cancelled"]
    assert load.result.stop_reason == "told to"


def test_a_failed_turn_cancels_those_that_need_its_answer(serve):
    server = serve(lambda call: call.refuse(500, b"no"))
    load = Load(server, [Conversation("0", (Turn("a", 2), Turn("b", 2)))])
    assert load.statuses == ["error", "cancelled"]
    assert len(server.calls) == 1
