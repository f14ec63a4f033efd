import statistics
import time

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmbench.load.pool import measure_clock
from llmbench.load.shard import split, usable_workers
from llmbench.plan import Conversation, Turn
from tests.commands import attached, llmbench
from tests.load.support import Load, plan_of, shard_of, singles
from tests.scripted import steady


def worker_processes():
    return [each for each in psutil.Process().children() if "llmbench.load" in " ".join(each.cmdline())]


def test_1_2_and_4_workers_send_the_same_requests_on_the_same_schedule(serve, tmp_path):
    seen = {}
    for workers in (1, 2, 4):
        server = serve()
        load = [
            "workload=poisson",
            "workload.rate=15",
            "workload.num_prompts=24",
            f"client.workers={workers}",
        ]
        result = llmbench(*attached(server), *load, folder=tmp_path / str(workers))
        assert {record["worker"] for record in result.records} == set(range(workers))
        scheduled = sorted(record["scheduled_s"] for record in result.records)
        lags = [
            arrived - due
            for arrived, due in zip(sorted(call.arrived for call in server.calls), scheduled, strict=True)
        ]
        assert statistics.median(lags) - min(lags) < 0.03  # under half of the mean gap
        prompts = sorted(call.body["prompt"] for call in server.calls)
        assert len({tuple(prompt[:16]) for prompt in prompts}) == 24
        seen[workers] = (prompts, {record["id"]: record["scheduled_s"] for record in result.records})
    assert seen[1] == seen[2] == seen[4]


def test_workers_honour_the_cap_in_total_and_keep_a_conversation(serve):
    server = serve(steady(0.1))
    conversations = [Conversation(str(index), (Turn("a", 1), Turn("b", 1))) for index in range(9)]
    load = Load(server, conversations, concurrency=3, workers=2)
    assert server.most_at_once() == 3
    assert all(load.by_id[f"{index}/0"].worker == load.by_id[f"{index}/1"].worker for index in range(9))
    assert all(abs(each.clock_offset_s) <= each.clock_uncertainty_s for each in load.result.workers)


def test_a_lost_worker_is_reported_and_the_others_finish(serve):
    killed = []

    def kill_one(load):
        if len(load.records) >= 4 and not killed:
            killed.append(worker_processes()[0].kill())

    load = Load(serve(), singles(40, every_s=0.05), workers=2, watch=kill_one)
    assert "was lost" in load.result.stop_reason
    assert len(load.result.workers) == 1
    assert 20 < len(load.records) < 40


def test_a_stop_reaches_every_worker(serve):
    server = serve(lambda call: call.at(60))
    load = Load(
        server,
        singles(8),
        concurrency=2,
        workers=2,
        watch=lambda _: "told to" if len(server.calls) == 2 else None,
    )
    assert (load.statuses, load.result.stop_reason) == (["cancelled"] * 2, "told to")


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
