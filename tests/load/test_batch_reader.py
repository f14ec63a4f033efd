"""Many streams at once, so that their middles are read in passes."""

import random
import sys
import time

import pytest

from llmbench.load.batch_reader import BatchReader
from tests.load.support import Load, singles
from tests.scripted import DONE, delta, steady

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="kernel stamps need Linux")
STREAMS = 24


def with_calls(load, server):
    return [(load.by_id[call.body["user"]], call) for call in server.calls]


def test_each_chunk_keeps_its_time(serve):
    server = serve(steady(0.1, 0.15))
    load = Load(server, singles(STREAMS, tokens=8), concurrency=STREAMS)
    apart = [(record, call) for record, call in with_calls(load, server) if not record.merged_chunks]
    assert len(apart) >= 12
    for record, call in apart:
        for milliseconds, write in zip(record.chunk_ms, call.writes, strict=True):
            assert load.is_timed_by(record, milliseconds, write)


def test_the_text_is_whole_however_chunks_and_writes_are_cut(serve):
    def words(call):
        return [f" {call.number}:{index}" + "x" * (index**3 // 4) for index in range(30)]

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
                time.sleep(chance.choice([0, 0.02, 0.02]))
        call.send(delta("stop") + DONE, last=True)

    server = serve(script)
    load = Load(server, singles(2 * STREAMS), concurrency=STREAMS)
    assert load.statuses == ["ok"] * 2 * STREAMS
    for record, call in with_calls(load, server):
        assert (record.text, len(record.chunk_ms)) == ("".join(words(call)), 30)


@pytest.mark.parametrize("ending", ["close", "reset", "bad framing", "silence"])
def test_a_stream_that_breaks_in_its_middle_fails_alone(serve, ending):
    def script(call):
        for index in range(8):
            call.at(0.2 + 0.03 * index)
            call.send(delta(content="a"))
        call.at(0.6)
        if call.body["user"] != "3/0":
            call.send(delta("stop") + DONE, last=True)
        elif ending == "reset":
            call.reset()
        elif ending != "close":
            call.raw(b"zz\r\ndata: {}\n\n\r\n" if ending == "bad framing" else b"")
            call.at(60)

    load = Load(serve(script), singles(STREAMS), concurrency=STREAMS, idle_timeout_s=2)
    broken = load.by_id["3/0"]
    assert (broken.status, broken.text) == ("timeout" if ending == "silence" else "error", "a" * 8)
    assert load.statuses.count("ok") == STREAMS - 1


def test_when_passes_fall_behind_the_first_and_last_tokens_keep_their_times(serve, monkeypatch):
    read_until = BatchReader._read_until

    def one_slow_read(reader, _):
        reader._unread, later = reader._unread[-1:], reader._unread[:-1]
        read_until(reader, float("inf"))
        reader._unread = later
        time.sleep(0.01)

    monkeypatch.setattr(BatchReader, "_read_until", one_slow_read)

    def script(call):
        call.raw(b"")
        call.at(0.1)
        call.send(delta(role="assistant"))
        steady(0.3, 0.1)(call)

    server = serve(script)
    load = Load(server, singles(60, tokens=16, every_s=0.03))
    pairs = with_calls(load, server)
    assert sum(record.merged_chunks for record, _ in pairs) > 100
    assert all(load.is_timed_by(record, record.e2el_ms, call.writes[-1]) for record, call in pairs)
    assert sum(load.is_timed_by(record, record.ttft_ms, call.writes[1]) for record, call in pairs) >= 50
    assert load.result.workers[0].p99_loop_delay_ms > 150
