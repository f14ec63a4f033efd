"""Under a heavy load only a sample of the streams is timed, and the others are read in large pieces."""

import sys
import time
from itertools import count

import numpy as np
import pytest

from llmbench.core.plan import Conversation, Turn
from llmbench.load import batch_reader, foresight, stream, stream_sample
from llmbench.load.batch_reader import BatchReader
from llmbench.load.stream_sample import StreamSampler
from tests.load.support import Load, PlainBodies, certified, singles
from tests.measure.made_records import checks_of, summary_of
from tests.scripted import DONE, delta, usage

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="kernel stamps need Linux")
WEIGHT, TOKENS = 2, 60
NEVER_S = 60  # a test that waits this long for a skimmed stream to be read has failed


class Skimming:
    """Makes every second request a timed one, and lets a script wait for the client."""

    def __init__(self, monkeypatch, serve):
        self._serve, self._monkeypatch, self._tapes, self._tickets = serve, monkeypatch, {}, {}
        adopt, blank_record = BatchReader.adopt, PlainBodies.blank_record
        lots = (0.25 if number % 2 else 0.75 for number in count())

        def adopting(reader, connection, transport, ticket):
            ticket.lot, reader._sampler.weight = next(lots), WEIGHT
            adopt(reader, connection, transport, ticket)
            address = connection.getsockname()
            self._tickets[address], self._tapes[address] = ticket, connection.tape

        def forced_record(bodies, conversation, turn):
            record = blank_record(bodies, conversation, turn)
            record.asked_output_tokens = conversation.turns[turn].max_tokens if self.forces_length else None
            return record

        self.forces_length = True
        monkeypatch.setattr(batch_reader, "MIN_STREAMS_TO_BATCH", 0)
        monkeypatch.setattr(foresight, "MIN_REPLIES_TO_TRUST", 2)
        monkeypatch.setattr(BatchReader, "adopt", adopting)
        monkeypatch.setattr(PlainBodies, "blank_record", forced_record)
        monkeypatch.setattr(StreamSampler, "follow_load", lambda *_: None)

    def never_wake_skimmed_streams(self):
        self._monkeypatch.setattr(batch_reader, "MAX_UNREAD_S", 4 * NEVER_S)

    def load(self, script, conversations, tls=False, **options):
        def opened_script(call):
            address = call.connection.getpeername()
            self._tapes.pop(address, None)
            while address not in self._tapes and len(call.writes) < 1000:
                call.send(b":\n\n")
                time.sleep(0.002)
            call.tape, call.ticket = self._tapes[address], self._tickets[address]
            script(call)

        context, ca_pem = certified() if tls else (None, None)
        server = self._serve(opened_script, tls=context)
        load = Load(server, conversations, ca_pem=ca_pem, **{"idle_timeout_s": 4 * NEVER_S} | options)
        return load, [(load.by_id[call.body["user"]], call) for call in server.calls]


@pytest.fixture
def skimming(monkeypatch, serve):
    return Skimming(monkeypatch, serve)


def send_tokens(call, tokens, gap_s=lambda index: 0.001):
    """Each token waits to be read, except in an untimed stream, which is skimmed after its second token."""
    for index in range(tokens):
        time.sleep(gap_s(index))
        call.send(delta(content="a"))
        must_skim = index > 0 and not call.ticket.is_timed
        while call.ticket.timed_bytes is None and (must_skim or call.tape.data.count(b"content") <= index):
            if call.stopping.wait(0.001):
                return


def finish(call, tokens=TOKENS):
    time.sleep(0.001)
    call.send(delta("length", content="a") + usage(tokens) + DONE, last=True)


def whole_reply(call):
    send_tokens(call, TOKENS - 1)
    finish(call)


@pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])
def test_a_skimmed_stream_takes_few_reads_and_keeps_its_text_and_its_first_and_last_times(skimming, tls):
    load, pairs = skimming.load(whole_reply, singles(4, TOKENS, every_s=0), tls)
    assert sorted((record.chunks_timed, record.sample_weight) for record, _ in pairs) == [
        *[(False, 1)] * 2,
        *[(True, WEIGHT)] * 2,
    ]
    for record, call in pairs:
        assert (record.text, len(record.chunk_ms) + record.untimed_chunks) == ("a" * TOKENS, TOKENS)
        assert load.is_timed_by(record, record.e2el_ms, call.writes[-1])
        assert all(map(load.is_timed_by, [record] * TOKENS, record.chunk_ms, call.writes[-TOKENS:]))
        if not record.chunks_timed:
            assert (record.first_answer_ms, len(record.chunk_ms)) == (None, 2)
            assert len(call.tape.starts) - len(call.writes[:-TOKENS]) < TOKENS / 3


def test_the_sampled_gaps_are_those_that_the_server_left(skimming):
    def script(call):
        send_tokens(call, 19, lambda index: 0.03 if index % 10 == 5 else 0.003)
        finish(call, 20)

    load, pairs = skimming.load(script, singles(20, 20, every_s=0))
    writes = np.array([call.writes[-20:] for record, call in pairs if record.chunks_timed])
    shortest_ms = 1000 * (writes[:, 1:, 0] - writes[:, :-1, 1])
    longest_ms = 1000 * (writes[:, 1:, 1] - writes[:, :-1, 0])
    summary = summary_of(load.records)
    assert (summary["timed_stream_share"], summary["num_itl_samples"]) == (0.5, 10 * 19)
    for key, percent in (("median_itl_ms", 50), ("p99_itl_ms", 99)):
        low_ms, high_ms = (np.percentile(each.repeat(WEIGHT), percent) for each in (shortest_ms, longest_ms))
        assert low_ms - 0.1 <= summary[key] <= high_ms + 0.1


def test_a_reply_that_ends_early_and_is_read_late_keeps_the_time_of_its_end(skimming):
    load, pairs = skimming.load(whole_reply, singles(2, 10 * TOKENS, every_s=0), idle_timeout_s=1.2)
    assert load.statuses == ["ok"] * 2
    for record, call in pairs:
        assert load.is_timed_by(record, record.e2el_ms, call.writes[-1])
        assert load.is_timed_by(record, 1000 * (record.ended_s - record.sent_s), call.writes[-1])


@pytest.mark.parametrize(
    ("forces_length", "lengths"),
    [(True, [TOKENS]), (True, [TOKENS // 3, TOKENS // 4]), (False, [TOKENS, TOKENS, TOKENS, 9, 8])],
    ids=["forced", "several tokens an event", "not forced"],
)
@pytest.mark.parametrize("waiter", ["closed loop", "later turn"])
def test_whatever_waits_for_a_reply_sees_its_end_at_once(skimming, forces_length, lengths, waiter):
    def script(call):
        send_tokens(call, lengths[call.number % len(lengths)] - 1)
        finish(call)

    skimming.forces_length = forces_length
    skimming.never_wake_skimmed_streams()
    if waiter == "closed loop":
        load, pairs = skimming.load(script, singles(6, TOKENS), concurrency=2)
    else:
        turns = (Turn("hi", TOKENS, at_s=0), Turn("more", TOKENS), Turn("again", TOKENS))
        load, pairs = skimming.load(script, [Conversation(name, turns) for name in "ab"])
    assert load.statuses == ["ok"] * 6
    assert all(record.sent_s - record.ready_s < NEVER_S / 4 for record in load.records)
    if lengths == [TOKENS]:  # once replies have been seen to keep to their length, their middles are skipped
        assert any(len(call.tape.starts) < len(call.writes) - TOKENS / 2 for _, call in pairs)


def test_a_user_who_gives_up_after_some_tokens_does_so_at_once(skimming, serve):
    def script(call):
        for _ in range(5):
            call.send(delta(content="a"))
            time.sleep(0.003)
        call.at(NEVER_S)

    skimming.never_wake_skimmed_streams()
    load = Load(serve(script), [Conversation("a", (Turn("hi", 500, at_s=0, cancel_after_tokens=5),))])
    assert (load.only.status, len(load.only.chunk_ms), load.only.chunks_timed) == ("gave_up", 5, True)


def test_a_reply_that_ends_shortly_before_its_timeout_is_not_cut_off(skimming, monkeypatch):
    skimming.never_wake_skimmed_streams()
    monkeypatch.setattr(stream, "MAX_UNREAD_S", 4 * NEVER_S)
    load, _ = skimming.load(whole_reply, singles(1, 10 * TOKENS, every_s=0), total_timeout_s=NEVER_S / 2)
    assert (load.only.status, load.only.chunks_timed) == ("ok", False)


def test_a_pause_before_the_final_event_is_no_part_of_the_latency(skimming):
    def script(call):
        send_tokens(call, TOKENS - 1)
        call.send(delta("length", content="a"))
        while call.tape.data.count(b"content") < TOKENS and not call.stopping.wait(0.002):
            pass
        time.sleep(0.05)
        call.send(usage(TOKENS) + DONE, last=True)

    skimming.never_wake_skimmed_streams()
    load, pairs = skimming.load(script, singles(2, TOKENS, every_s=0))
    assert all(load.is_timed_by(record, record.e2el_ms, call.writes[-2]) for record, call in pairs)


def test_a_skimmed_stream_never_makes_the_server_wait(skimming):
    """More is sent than the sockets' buffers hold, in a reply that is expected to go on much longer."""

    def script(call):
        send_tokens(call, 4)
        for _ in range(800):
            call.send(delta(content="a" * 10_000))
        call.connection.close()

    skimming.never_wake_skimmed_streams()
    load, _ = skimming.load(script, singles(1, 1_000_000, every_s=0))
    assert len(load.only.text) == 4 + 800 * 10_000
    assert load.only.ended_s < NEVER_S / 4


def test_a_buffering_proxy_is_found_from_the_openings_of_skimmed_streams(skimming):
    def script(call):
        for burst in range(1, 4):
            time.sleep(0.15)
            call.send(delta(content="a") * 15)
            while call.ticket.timed_bytes is None and call.tape.data.count(b"content") < 15 * burst:
                time.sleep(0.002)
        time.sleep(0.15)
        call.send(delta(content="a") * 14 + delta("length", content="a") + usage(TOKENS) + DONE, last=True)

    load, _ = skimming.load(script, singles(6, TOKENS, every_s=0))
    skimmed = [record for record in load.records if record.untimed_chunks]
    assert len(skimmed) == 3
    assert "buffering" in checks_of(summary_of(skimmed))


def weight_at(sampler, streams, gap_s=0.01):
    for _ in range(40):
        timed = streams // sampler.weight
        sampler.follow_load(0.05, round(timed * 0.05 / gap_s), timed, streams)
    return sampler.weight


@pytest.fixture
def idle_core(monkeypatch):
    monkeypatch.setattr(stream_sample, "core_demand_s", lambda: 0)


def test_the_sample_keeps_its_size_as_the_load_grows_and_takes_every_stream_at_an_ordinary_load(idle_core):
    sampler = StreamSampler(is_secure=False)
    assert [weight_at(sampler, streams) for streams in (100, 260)] == [1, 1]
    assert [round(streams / weight_at(sampler, streams), -1) for streams in (510, 1020, 4000)] == [40, 40, 40]
    assert weight_at(sampler, 260) == 1
    assert weight_at(sampler, 40, gap_s=0.0005) == 1  # a sample of so few streams would be too small


def test_a_full_core_begins_to_sample_at_a_lower_load(monkeypatch):
    monkeypatch.setattr(stream_sample, "core_demand_s", time.monotonic)
    monkeypatch.setattr(stream_sample, "BUSY_FOR_S", 0)
    sampler = StreamSampler(is_secure=False)
    assert (weight_at(sampler, 39), weight_at(sampler, 260)) == (1, 7)
