"""The middles of streams are read in passes. Each test also shows that the batch reader did the reading."""

import random
import sys
import threading
import time

import pytest

from llmbench.load.http import MAX_REPLY_BYTES
from tests.load.batches import Batches
from tests.load.support import singles
from tests.measure.made_records import summary_of
from tests.scripted import DONE, delta

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="kernel stamps need Linux")
plain_and_tls = pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])
STREAMS = 4


@pytest.fixture
def batches(monkeypatch, serve):
    return Batches(monkeypatch, serve)


@plain_and_tls
def test_each_chunk_keeps_its_time_however_late_it_is_read(batches, tls):
    def script(call):
        for _ in range(12):
            batches.send_alone(call, delta(content="a"))
        call.send(delta("stop") + DONE, last=True)

    batches.stall_s = 0.01
    load, pairs = batches.load(script, singles(STREAMS), tls)
    for record, call in pairs:
        assert record.merged_chunks == 0
        for milliseconds, write in zip(record.chunk_ms, call.writes[-13:-1], strict=True):
            assert load.is_timed_by(record, milliseconds, write)
    assert batches.other_reads <= 5 * STREAMS  # the rest took the quick way


@pytest.mark.slow
@plain_and_tls
def test_the_text_is_whole_however_chunks_and_writes_are_cut(batches, tls):
    def words(call):
        return [f" {call.number}:{index}" + "x" * index**3 for index in range(30)]

    def script(call):
        chance = random.Random(call.number)
        for word in words(call):
            event = delta(content=word)
            cut = chance.choice([None, None, None, chance.randrange(1, len(event))])
            parts = [event] if cut is None else [event[:cut], event[cut:]]
            size_line = chance.choice([b"%x"] * 4 + [b"%X", b"0%x", b"%x;name=value"])
            wire = b"".join(size_line % len(part) + b"\r\n" + part + b"\r\n" for part in parts)
            cut = chance.choice([0, 0, 0, chance.randrange(len(wire))])
            for piece in filter(None, (wire[:cut], wire[cut:])):
                call.raw(piece)
                time.sleep(chance.choice([0, 0.004, 0.004]))
        call.send(delta("stop") + DONE, last=True)

    load, pairs = batches.load(script, singles(3 * STREAMS), tls, concurrency=STREAMS)
    assert load.statuses == ["ok"] * 3 * STREAMS
    assert len(batches.reads) == STREAMS  # each connection was handed back, and used again
    for record, call in pairs:
        assert (record.text, len(record.chunk_ms)) == ("".join(words(call)), 30)


@plain_and_tls
@pytest.mark.parametrize("ending", ["close", "reset", "bad framing"])
def test_a_stream_that_breaks_in_its_middle_fails_alone(batches, tls, ending):
    def script(call):
        for _ in range(4):
            batches.send_alone(call, delta(content="a"))
        if call.body["user"] != "3/0":
            call.send(delta("stop") + DONE, last=True)
        elif ending == "reset":
            call.reset()
        elif ending == "bad framing":
            call.raw(b"zz\r\ndata: {}\n\n\r\n")
            call.at(60)

    load, _ = batches.load(script, singles(STREAMS), tls, idle_timeout_s=20)
    assert (load.statuses, load.by_id["3/0"].text) == (["ok"] * 3 + ["error"], "aaaa")


@pytest.mark.slow
def test_a_stream_that_falls_silent_times_out_and_one_that_flows_does_not(batches):
    def script(call):
        for _ in range(20 if call.body["user"] == "0/0" else 3):
            batches.send_alone(call, delta(content="a"))
            time.sleep(0.05)
        call.send(delta("stop") + DONE, last=True) if call.body["user"] == "0/0" else call.at(60)

    load, _ = batches.load(script, singles(2), idle_timeout_s=0.8)
    assert (load.statuses, load.by_id["1/0"].text) == (["ok", "timeout"], "aaa")


def test_a_tls_session_that_the_server_ends_mid_reply_is_an_error_at_once(batches):
    def script(call):
        batches.send_alone(call, delta(content="a"))
        call.connection.unwrap()  # it waits for the client's goodbye, and keeps the connection open

    load, _ = batches.load(script, singles(), tls=True, idle_timeout_s=20)
    assert (load.only.status, load.only.text) == ("error", "a")


def test_an_endless_stream_of_small_chunks_is_cut_off(batches, monkeypatch):
    monkeypatch.setattr("llmbench.load.http.MAX_REPLY_BYTES", MAX_REPLY_BYTES >> 16)

    def script(call):
        for _ in range(100):
            batches.send_alone(call, delta(content="a" * 300))

    _, [(record, call)] = batches.load(script, singles(tokens=1))
    assert "cut off" in record.error
    assert len(call.writes) < 100


@pytest.mark.slow
def test_a_client_that_cannot_keep_up_reports_its_delay_and_gives_no_itl_rather_than_one_of_zero(batches):
    began = threading.Barrier(STREAMS)

    def script(call):
        batches.send_alone(call, delta(content="a"))
        began.wait(30)
        batches.stall_s = 0.1
        for _ in range(39):
            call.send(delta(content="a"))
            time.sleep(0.005)
        call.send(delta("stop", content="a") + DONE, last=True)

    load, pairs = batches.load(script, singles(STREAMS))
    assert all(len(record.chunk_ms) == 41 and record.merged_chunks >= 10 for record, _ in pairs)
    assert all(len(record.late_chunks) >= 10 for record, _ in pairs)
    assert all(load.is_timed_by(record, record.e2el_ms, call.writes[-1]) for record, call in pairs)
    assert load.result.workers[0].p99_loop_delay_ms >= 90
    summary = summary_of(load.records)
    assert (summary["median_itl_ms"], summary["p99_itl_ms"]) == (None, None)
    assert "too late" in summary["unknown"]["median_itl_ms"]
