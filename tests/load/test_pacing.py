import pytest

from llmbench.load import lookahead
from llmbench.plan import Conversation, Turn
from tests.commands import wait_for
from tests.load.support import Load, singles
from tests.scripted import steady


def until_all_arrived(server, count):
    def script(call):
        wait_for(lambda: len(server.calls) == count, 30)
        steady()(call)

    return script


def test_an_open_loop_never_waits_for_a_reply_nor_sends_early(serve):
    server = serve()
    server.script = until_all_arrived(server, 10)
    load = Load(server, singles(10, every_s=0.05))
    assert load.statuses == ["ok"] * 10
    assert [load.by_id[f"{index}/0"].scheduled_s for index in range(10)] == pytest.approx(
        [0.05 * index for index in range(10)]
    )
    for call in server.calls:
        assert call.arrived >= load.origin + load.by_id[call.body["user"]].scheduled_s


def test_the_server_sees_200_at_once(serve):
    server = serve()
    server.script = until_all_arrived(server, 200)
    assert Load(server, singles(200), concurrency=200).statuses == ["ok"] * 200


def test_a_cap_delays_sends_and_keeps_their_scheduled_times(serve):
    server = serve(steady(0.2))
    load = Load(server, singles(5, tokens=1, every_s=0.04), concurrency=1)
    assert server.most_at_once() == 1
    for index in range(5):
        record = load.by_id[f"{index}/0"]
        assert record.scheduled_s == pytest.approx(0.04 * index)
        assert record.sent_s >= record.ready_s >= 0.2 * index


def test_a_closed_loop_schedules_a_request_when_its_slot_frees(serve):
    server = serve(steady(0.1))
    load = Load(server, singles(9), concurrency=3)
    scheduled = sorted(record.scheduled_s for record in load.records)
    assert server.most_at_once() == 3
    assert scheduled[:3] == [0, 0, 0]
    assert set(scheduled[3:]) <= {record.ended_s for record in load.records}


def test_a_closed_loop_starts_nothing_after_its_duration(serve):
    load = Load(serve(steady(0.05)), singles(1000), concurrency=2, duration_s=0.4)
    assert (
        max(record.scheduled_s for record in load.records)
        < 0.4
        <= max(record.ended_s for record in load.records)
    )
    assert load.result.stop_reason is None


def test_a_later_turn_carries_the_live_answer_after_its_think_time(serve):
    server = serve(steady(0.02))
    load = Load(server, [Conversation("c", (Turn("a", 2), Turn("b", 2, think_s=0.2)))])
    first, second = load.records
    assert server.calls[1].body["answers"] == [first.text] == [" w0 end"]
    assert second.sent_s >= second.scheduled_s == pytest.approx(first.ended_s + 0.2, abs=1e-5)


def test_a_timed_turn_waits_for_the_last_and_owns_the_delay(serve):
    first, second = Load(
        serve(steady(0.3)), [Conversation("c", (Turn("a", 1, at_s=0), Turn("b", 1, at_s=0.1)))]
    ).records
    assert (second.scheduled_s, second.ready_s) == (0.1, first.ended_s)


def test_bodies_past_the_lookahead_are_all_sent_in_order(serve, monkeypatch):
    monkeypatch.setattr(lookahead, "MAX_BODIES", 4)
    server = serve()
    Load(server, singles(30, every_s=0.002), concurrency=1)
    assert [call.body["user"] for call in server.calls] == [f"{index}/0" for index in range(30)]
