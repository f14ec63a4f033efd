import errno
import gzip
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import zlib

import pytest

from llmbench.core.errors import UserError
from llmbench.recorder import journal, relay
from llmbench.recorder.proxy import record as record_until_stopped
from tests.scripted import DONE, delta, usage

BODY = {
    "model": "m",
    "stream": True,
    "max_tokens": 3,
    "messages": [{"role": "user", "content": "Hello there"}],
}
FIRST, REST = delta(content="One"), delta("stop", content=" two") + usage(2, 9) + DONE


def test_a_stream_passes_unbuffered_and_unchanged(serve, record):
    seen = threading.Event()

    def script(call):
        call.head = call.head.replace(
            b"\r\n\r\n", b"\r\nX-Request-Id: 7\r\nSet-Cookie: a=1\r\nSet-Cookie: b=2\r\n\r\n"
        )
        call.send(FIRST)
        assert seen.wait(30)
        call.send(REST, last=True)

    server = serve(script)
    proxy = record(server.url + "/v1")
    reply = proxy.open(
        BODY, "/v1/chat/completions?a=%2F", {"Authorization": "Bearer k", "X-Own": "1"}
    ).getresponse()
    assert reply.read(len(FIRST)) == FIRST
    seen.set()
    assert reply.read() == REST
    assert (reply.headers["X-Request-Id"], reply.headers.get_all("Set-Cookie")) == ("7", ["a=1", "b=2"])
    proxy.send(BODY, "/chat/completions")
    first, second = server.calls
    assert (first.path, first.body, second.path) == (
        "/v1/chat/completions?a=%2F",
        BODY,
        "/v1/chat/completions",
    )
    assert first.headers.keys() == {"Host", "Accept-Encoding", "Content-Length", "Authorization", "X-Own"}
    assert "Cookie" not in second.headers


def test_other_routes_pass_and_are_not_recorded(serve, record):
    proxy = record(serve())
    assert json.loads(proxy.send(None, "/v1/models", method="GET").body)["data"][0]["id"] == "scripted"
    assert (proxy.rows(), proxy.journal.lost) == ([], {})


def test_an_error_passes_as_it_is_and_is_named_in_the_replay(serve, record):
    def script(call):
        return call.refuse(429, b"slow down") if call.number else call.send(FIRST + REST, last=True)

    proxy = record(serve(script))
    proxy.send(BODY)
    reply = proxy.send(BODY)
    assert (reply.status, reply.body) == (429, b"slow down")
    assert "Left out 1 of 2 rows that got HTTP 429 (line 3)." in proxy.plan().source.notes


def test_a_stream_that_the_server_cuts_is_cut_for_the_client_too(serve, record):
    proxy = record(serve(lambda call: call.send(FIRST)))
    with pytest.raises(http.client.IncompleteRead) as cut:
        proxy.send(BODY)
    assert cut.value.partial == FIRST
    assert proxy.rows()[0]["turns"][0]["recorded"] == {"status": "error"}


def test_a_server_that_hangs_up_or_is_away_is_no_success(serve, record, tmp_path):
    with pytest.raises(http.client.RemoteDisconnected):
        record(serve(lambda call: None)).send(BODY)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        proxy = record(f"http://127.0.0.1:{unused.getsockname()[1]}", path=tmp_path / "away.jsonl")
        assert proxy.send(BODY).status == 502


@pytest.mark.parametrize("events", [0, 2])
def test_a_client_that_leaves_ends_the_servers_work_and_leaves_again_in_the_replay(serve, record, events):
    arrived, hung_up = threading.Event(), threading.Event()

    def script(call):
        if events:
            call.send(FIRST * events)
        arrived.set()
        if call.connection.recv(1) == b"":
            hung_up.set()

    proxy = record(serve(script))
    connection = proxy.open(BODY | {"max_tokens": 50})
    assert arrived.wait(30)
    if events:
        with connection.getresponse() as reply:
            reply.read(len(FIRST) * events)
    connection.close()
    assert hung_up.wait(30)
    (turn,) = proxy.plan().turns()
    assert (turn.recorded.status, turn.max_tokens, turn.cancel_after_tokens) == (
        "gave_up",
        50,
        events or None,
    )
    assert (turn.cancel_after_s is None) == bool(events)


def test_a_client_that_leaves_after_the_last_event_did_not_give_up(serve, record):
    proxy = record(serve(lambda call: (call.send(FIRST + REST), call.connection.recv(1))))
    connection = proxy.open(BODY)
    with connection.getresponse() as reply:
        reply.read(len(FIRST + REST))
    connection.close()
    assert next(proxy.plan().turns()).recorded.status == "ok"


def test_a_compressed_reply_passes_compressed_and_is_still_counted(serve, record):
    answer = {"choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}]}
    packed = gzip.compress(
        json.dumps(answer | {"usage": {"prompt_tokens": 9, "completion_tokens": 4}}).encode()
    )

    def script(call):
        call.head = b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nContent-Length: %d\r\n\r\n" % len(packed)
        call.raw(packed)

    proxy = record(serve(script))
    assert proxy.send(BODY | {"stream": False}).body == packed
    (turn,) = proxy.plan().turns()
    assert (turn.prompt.length, turn.max_tokens, turn.stream, turn.recorded.ttft_ms) == (9, 4, False, None)


def test_a_compressed_stream_has_its_ttft(serve, record):
    packer, seen = zlib.compressobj(wbits=31), threading.Event()

    def script(call):
        call.head = call.head.replace(b"\r\n\r\n", b"\r\nContent-Encoding: gzip\r\n\r\n")
        call.send(packer.compress(FIRST) + packer.flush(zlib.Z_SYNC_FLUSH))
        assert seen.wait(30)
        time.sleep(0.05)
        call.send(packer.compress(REST) + packer.flush(), last=True)

    proxy = record(serve(script))
    reply = proxy.open(BODY).getresponse()
    first = reply.read(1)
    seen.set()
    assert gzip.decompress(first + reply.read()) == FIRST + REST
    recorded = next(proxy.plan().turns()).recorded
    assert recorded.ttft_ms <= recorded.e2el_ms - 50


def test_headers_that_are_meant_for_the_proxy_end_there(serve, record):
    server = serve(lambda call: call.send(FIRST + REST, last=True))
    headers = {
        "Proxy-Authorization": "Basic a",
        "Connection": "keep-alive, X-Hop",
        "X-Hop": "1",
        "X-Own": "1",
    }
    record(server).send(BODY, headers=headers)
    assert server.calls[0].headers.keys() & headers.keys() == {"X-Own"}


@pytest.mark.parametrize("text", [False, True])
def test_a_body_with_half_an_emoji_or_nan_keeps_its_lengths(serve, record, text):
    proxy = record(serve(lambda call: call.send(FIRST + REST, last=True)), text=text)
    proxy.send(BODY | {"messages": [{"role": "user", "content": "Cut \ud83d"}], "top_p": float("nan")})
    recorded = next(proxy.plan().turns()).recorded
    assert (recorded.prompt_tokens, recorded.output_tokens) == (9, 2)


def test_a_file_that_was_there_becomes_private_before_it_gets_text(serve, record, tmp_path):
    (path := tmp_path / "empty.jsonl").touch()
    path.chmod(0o644)
    record(serve(), text=True, path=path)
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_body_that_cannot_be_read_or_kept_still_passes(serve, record, monkeypatch):
    monkeypatch.setattr(relay, "MAX_KEPT_BYTES", 1000)
    server = serve(lambda call: call.send(FIRST + REST, last=True))
    proxy, large = record(server), BODY | {"user": "x" * 2_000_000}
    for body in ({"messages": 7}, large, BODY):
        assert proxy.send(body).body == FIRST + REST
    assert server.calls[1].body == large
    assert (len(proxy.rows()), proxy.journal.lost) == (1, {journal.UNREADABLE: 1, journal.TOO_LARGE: 1})
    assert "48 MiB" in journal.TOO_LARGE


def test_a_full_disk_loses_rows_but_no_request_and_leaves_the_file_whole(serve, record, monkeypatch, capsys):
    proxy, write, room = record(serve()), os.write, [10]

    def write_until_full(file, data):
        if not room:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(file, data[: room.pop()])

    monkeypatch.setattr(journal, "MAX_HOLD_S", 30)
    proxy.send(BODY)
    with monkeypatch.context() as full:
        full.setattr(os, "write", write_until_full)
        assert [proxy.send(BODY).body.endswith(DONE) for _ in range(2)] == [True, True]
    proxy.send(BODY)
    assert (proxy.plan().num_requests, proxy.journal.lost.total()) == (2, 2)
    assert capsys.readouterr().err.count("No space left on device") == 1


def test_a_disk_that_hangs_holds_up_no_request_and_fills_no_memory(serve, record, monkeypatch):
    monkeypatch.setattr(journal, "MAX_WAITING_BYTES", 2.5 * journal.ROW_OVERHEAD_BYTES)
    proxy, write, recovered = record(serve()), os.write, threading.Event()
    monkeypatch.setattr(os, "write", lambda *args: recovered.wait(60) and write(*args))
    replies = [proxy.send(BODY).body.endswith(DONE) for _ in range(3)]
    recovered.set()
    assert (replies, len(proxy.rows()), proxy.journal.lost.total()) == ([True] * 3, 2, 1)


def test_a_row_is_in_the_file_before_its_reply_ends(serve, record, monkeypatch):
    monkeypatch.setattr(journal, "MAX_HOLD_S", 30)
    proxy, write = record(serve()), os.write
    monkeypatch.setattr(os, "write", lambda *args: threading.Event().wait(0.1) or write(*args))
    proxy.send(BODY)
    assert len(proxy.path.read_text().splitlines()) == 2


@pytest.mark.parametrize(
    ("upstream", "name", "message"),
    [
        ("localhost:8000", "new.jsonl", "must be a URL"),
        ("http://user:secret@127.0.0.1:1", "new.jsonl", "no credentials"),
        ("http://127.0.0.1:1", "old.jsonl", "exists already"),
        ("http://127.0.0.1:1", "new.jsonl.gz", "compress it later"),
    ],
)
def test_a_mistake_is_refused_before_listening(tmp_path, upstream, name, message):
    (tmp_path / "old.jsonl").write_text("yesterday")
    with pytest.raises(UserError, match=message):
        record_until_stopped(upstream, tmp_path / name, port=0)
    assert (tmp_path / "old.jsonl").read_text() == "yesterday"


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_command_listens_on_loopback_and_keeps_its_rows_when_stopped(serve, tmp_path, number):
    output = tmp_path / "day.jsonl"
    command = [
        sys.executable,
        "-m",
        "llmbench",
        "record",
        "--upstream",
        serve().url,
        "--port",
        "0",
        "--output",
        output,
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            host, port = process.stdout.readline().split()[2].removeprefix("http://").split(":")
            for _ in range(3):
                connection = http.client.HTTPConnection(host, int(port))
                connection.request("POST", "/v1/chat/completions", json.dumps(BODY))
                connection.getresponse().read()
            while output.read_text().count("\n") < 4:  # only a frozen machine has to wait here
                threading.Event().wait(0.05)
        finally:
            process.send_signal(number)
        said = process.stdout.read()
    assert (host, output.read_text().count("\n")) == ("127.0.0.1", 4)
    assert (process.returncode, "Recorded 3 requests" in said) == (
        (0, True) if number == signal.SIGINT else (-9, False)
    )
