import threading
import time
from contextlib import nullcontext

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmbench.core.plan import Conversation, Turn
from llmbench.load import coordinator
from llmbench.load.coordinator import measure_clock
from llmbench.load.shard import split, usable_workers
from llmbench.load.worker import Worker
from tests.commands import attached, llmbench
from tests.load.support import Load, mix_of, plan_of, shard_of, singles
from tests.scripted import steady


def worker_processes():
    return [each for each in psutil.Process().children() if "llmbench.load" in " ".join(each.cmdline())]


@pytest.mark.slow
def test_one_worker_and_two_send_the_same_requests_on_the_same_schedule(serve, tmp_path, monkeypatch):
    monkeypatch.setattr("llmbench.runner.freshness.salt_of", lambda _: 7)  # both runs draw the same prompts
    seen = {}
    for workers in (1, 2):
        server = serve()
        load = [
            "workload=poisson",
            "workload.rate=60",
            "workload.num_prompts=24",
            f"client.workers={workers}",
        ]
        result = llmbench(*attached(server), *load, folder=tmp_path / str(workers))
        assert {record["worker"] for record in result.records} == set(range(workers))
        prompts = sorted(call.body["prompt"] for call in server.calls)
        assert len({tuple(prompt[:16]) for prompt in prompts}) == 24
        seen[workers] = (prompts, {record["id"]: record["scheduled_s"] for record in result.records})
    assert seen[1] == seen[2]


@pytest.mark.slow
def test_workers_share_each_tenants_cap_and_one_origin(serve):
    """Request 0 holds a slot until all others are done, so worker 0's must use the slot that worker 1 began with."""
    others_done = threading.Semaphore(0)

    def script(call):
        for _ in range(7 if call.body["user"] == "open:0/0" else 0):
            others_done.acquire(timeout=10)
        steady(0.02)(call)
        if call.body["user"].startswith("open"):
            others_done.release()

    chats = [Conversation(str(index), (Turn("a", 1), Turn("b", 1))) for index in range(9)]
    server = serve(script)
    load = Load(
        server, mix_of(open=plan_of(singles(8, every_s=0.01), 2), closed=plan_of(chats, 3)), workers=2
    )
    assert load.statuses == ["ok"] * 26
    assert max(load.by_id[f"open:{index}/0"].sent_s for index in range(8)) < load.by_id["open:0/0"].ended_s
    for tenant, cap in (("open", 2), ("closed", 3)):
        calls = [call for call in server.calls if call.body["user"].startswith(tenant)]
        assert max(sum(each.arrived <= call.arrived < each.ended for each in calls) for call in calls) <= cap
    for call in server.calls:
        record = load.by_id[call.body["user"]]
        slack_s = load.result.workers[record.worker].clock_uncertainty_s + 1e-5
        assert record.sent_s - slack_s <= call.arrived - load.origin <= record.ended_s + slack_s
        assert record.worker == load.by_id[f"{record.conversation}/0"].worker
    assert {record.worker for record in load.records} == {0, 1}


@pytest.mark.slow
def test_a_lost_workers_records_are_kept_and_its_slots_go_to_the_others(serve):
    """Requests 4 and 6 are worker 0's, and hold both slots when it dies."""
    killed = []

    def script(call):
        return call.at(60) if call.body["user"] in ("4/0", "6/0") else steady()(call)

    def kill_one(load):
        seen = {call.body["user"] for call in server.calls} & {"4/0", "6/0"}
        seen |= {record.id for record in load.records} & {"0/0", "2/0"}
        if len(seen) == 4 and not killed:
            killed.append(min(worker_processes(), key=lambda each: each.pid).kill())

    server = serve(script)
    load = Load(server, singles(10, every_s=0.02), concurrency=2, workers=2, watch=kill_one)
    assert "worker 0 was lost" in load.result.stop_reason
    assert "with 2 of its 5 requests recorded" in load.result.stop_reason
    assert sorted(int(record.conversation) for record in load.records) == [0, 1, 2, 3, 5, 7, 9]


@pytest.mark.slow
def test_a_drain_and_then_a_stop_reach_every_worker(serve):
    """The first two requests outlast the drain. Without it, the next two would be sent before the stop."""
    server = serve(lambda call: call.at(60))
    load = Load(
        server,
        [Conversation(str(index), (Turn("a", 1, at_s=index // 2 * 1.0),)) for index in range(4)],
        workers=2,
        drain=lambda _: len(server.calls) == 2,
        watch=lambda load: "told to" if time.monotonic() > load.origin + 1.3 else None,
    )
    assert (load.statuses, load.result.stop_reason) == (["cancelled"] * 2, "told to")


@pytest.mark.slow
def test_a_worker_whose_clock_is_ahead_starts_on_the_common_origin(serve, monkeypatch):
    class Ahead(Worker):
        def clock(self):
            return super().clock() + 5

        def run(self, origin_s):
            return super().run(origin_s - 5)

        def tell(self, command, *arguments):
            getattr(self, command)(*arguments)

    monkeypatch.setattr(coordinator, "_open_workers", lambda *_, **__: nullcontext([Ahead(), Ahead()]))
    server = serve()
    load = Load(server, singles(2, every_s=0), workers=2)
    for call in server.calls:
        record = load.by_id[call.body["user"]]
        assert record.sent_s - 0.01 <= call.arrived - load.origin <= record.ended_s + 0.01
    assert [each.clock_offset_s for each in load.result.workers] == pytest.approx([5, 5], abs=0.01)


def test_another_hosts_clock_is_measured_within_its_uncertainty():
    class Distant:
        def clock(self):
            time.sleep(0.002)
            return time.monotonic() + 1234

    offset_s, uncertainty_s = measure_clock(Distant())
    assert offset_s == pytest.approx(1234, abs=uncertainty_s)
    assert uncertainty_s >= 0.001


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 40), st.none() | st.integers(1, 12), st.integers(1, 8), st.booleans())
def test_shards_hold_every_conversation_once_and_in_order(count, cap, workers, is_open_loop):
    whole = shard_of(plan_of(singles(count, every_s=1 if is_open_loop else None), cap))
    lanes = [shard.lanes[0] for shard in split(whole, usable_workers(whole, workers))]
    ids = [[int(each.id) for each in lane.conversations] for lane in lanes]
    assert sorted(each for part in ids for each in part) == list(range(count))
    assert all(part and part == sorted(part) for part in ids)
    assert ids == [list(lane.positions) for lane in lanes]
    if not is_open_loop:
        assert sum(lane.steps[0][1] for lane in lanes) == min(cap or count, count)
