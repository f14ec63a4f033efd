"""When each request goes. The clock is simulated, so every time is exact."""

import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmbench.core.plan import Conversation, Stage, Turn
from tests.load.simulated import LEAD_S, Simulation
from tests.load.support import mix_of, plan_of, singles

any_workers = pytest.mark.parametrize("workers", [1, 3])


def conversation(*turns, name="c"):
    return Conversation(name, tuple(Turn("hi", 1, **fields) for fields in turns))


def answers_in(sent):
    return json.loads(sent.body)["answers"]


def test_an_open_loop_sends_on_schedule_however_slow_the_replies_and_prepares_ahead():
    run = Simulation(plan_of(singles(4, every_s=0.5)), lambda _: 100)
    assert list(run.times().values()) == list(run.times("due_s").values()) == [0, 0.5, 1, 1.5]
    assert [each.sent_s - each.handed_over_s for each in run.sent.values()] == pytest.approx([LEAD_S] * 4)


@any_workers
def test_a_cap_delays_sends_in_order_and_keeps_their_scheduled_times(workers):
    run = Simulation(plan_of(singles(6, every_s=0.1), concurrency=3), workers=workers)
    assert run.times("due_s") == {f"{index}/0": index / 10 for index in range(6)}
    expected = dict(zip(sorted(run.sent), [0, 0.1, 0.2, 1, 1.1, 1.2], strict=True))
    assert run.times() == run.times("ready_s") == expected


@any_workers
def test_a_closed_loop_schedules_a_request_when_its_slot_frees(workers):
    run = Simulation(plan_of(singles(7), concurrency=3), workers=workers)
    assert sorted(run.times().values()) == sorted(run.times("due_s").values()) == [0, 0, 0, 1, 1, 1, 2]


@any_workers
def test_a_closed_loop_starts_nothing_from_its_duration_on(workers):
    run = Simulation(plan_of(singles(100), concurrency=3, duration_s=2), workers=workers)
    assert sorted(run.times().values()) == [0, 0, 0, 1, 1, 1]


def test_a_closed_loops_user_keeps_its_slot_through_think_time():
    plan = plan_of([conversation({}, {"think_s": 5}), conversation({}, name="d")], concurrency=1)
    run = Simulation(plan)
    assert run.times() == {"c/0": 0, "c/1": 6, "d/0": 7}
    assert answers_in(run.sent["c/1"]) == ["to c/0"]


def test_an_open_loops_cap_counts_requests_and_not_think_time():
    plan = plan_of([conversation({"at_s": 0}, {"think_s": 1.5}), conversation({"at_s": 2}, name="d")], 1)
    run = Simulation(plan)
    assert run.times() == {"c/0": 0, "d/0": 2, "c/1": 3}
    assert run.sent["c/1"].due_s == 2.5


def test_a_timed_turn_waits_for_the_last_and_owns_the_delay():
    second = Simulation(plan_of([conversation({"at_s": 0}, {"at_s": 0.1})])).sent["c/1"]
    assert (second.due_s, second.ready_s) == (0.1, 1)


def test_an_agents_steps_run_in_parallel_and_join():
    steps = [{}, {"think_s": 0.5}, {"after": (0,)}, {"after": (1, 2), "think_s": 0.25}, {"after": ()}]
    run = Simulation(plan_of([conversation(*steps)], 1), lambda key: 3 if key == "c/2" else 1)
    assert run.times() == {"c/0": 0, "c/1": 1.5, "c/2": 1, "c/3": 4.25, "c/4": 0}
    assert answers_in(run.sent["c/3"]) == ["to c/0", "to c/1", "to c/2"]


def test_a_closed_loops_slot_is_held_until_the_slowest_branch_ends():
    plan = plan_of([conversation({}, {"after": (0,)}, {"after": (0,)}), conversation({}, name="d")], 1)
    assert Simulation(plan, lambda key: 5 if key == "c/1" else 1).times()["d/0"] == 6


@pytest.mark.parametrize("status", ["error", "gave_up"])
def test_only_the_turns_that_carry_a_lost_answer_are_skipped(status):
    steps = [{}, {}, {}, {}, {"after": (0,)}, {"after": (3,), "whole": True}]
    run = Simulation(plan_of([conversation(*steps)]), lambda key: (1, status if key == "c/1" else "ok"))
    assert run.skipped == {"c/2": status, "c/3": status}
    assert run.times() == {"c/0": 0, "c/1": 1, "c/4": 1, "c/5": 2}


@any_workers
def test_stages_raise_and_lower_the_number_of_users(workers):
    stages = (
        Stage("low", 0, 4, concurrency=1),
        Stage("ramp", 4, 10, concurrency=2, to_concurrency=4),
        Stage("pause", 10, 12, concurrency=0),
        Stage("again", 12, 14, concurrency=2),
        Stage("off", 14, 15, concurrency=0),
    )
    run = Simulation(plan_of(singles(500), 4, 15, stages=stages), lambda _: 0.37, workers)
    moments_s = (0.01, 3.99, 4.01, 6.01, 8.01, 9.99, 10.5, 11.99, 12.01, 14.5)
    assert [run.at_once(each) for each in moments_s] == [1, 1, 2, 3, 4, 4, 0, 0, 2, 0]
    assert set(run.sent) == {f"{index}/0" for index in range(len(run.sent))}
    assert run.lasted_s == pytest.approx(15)


@any_workers
def test_each_tenant_has_its_own_loop_and_cap(workers):
    plan = mix_of(
        chat=plan_of(singles(8, every_s=0.25)),
        capped=plan_of(singles(3, every_s=0.25), concurrency=1),
        batch=plan_of(singles(50), concurrency=2, duration_s=3),
    )
    run = Simulation(plan, workers=workers)
    assert [run.most_at_once(name) for name in ("chat", "capped", "batch")] == [4, 1, 2]
    assert [run.times()[key] for key in ("chat:7/0", "capped:2/0", "batch:5/0")] == [1.75, 2, 2]
    assert len(run.sent) == 8 + 3 + 6


@any_workers
@pytest.mark.parametrize(("every_s", "cap"), [(None, 3), (0.01, 3), (0.2, None)])
def test_a_drain_finishes_the_conversations_in_flight_and_starts_none(workers, every_s, cap):
    starts = [every_s and index * every_s for index in range(3)] + [every_s and 50] * 9
    plan = plan_of(
        [conversation({"at_s": at_s}, {}, name=str(name)) for name, at_s in enumerate(starts)], cap
    )
    run = Simulation(plan, workers=workers, drain_at_s=0.5)
    assert set(run.sent) == {f"{name}/{turn}" for name in range(3) for turn in range(2)}
    assert run.lasted_s < 3


def test_a_worker_that_runs_out_gives_its_users_to_the_others():
    run = Simulation(plan_of(singles(20), concurrency=2), lambda key: 0.1 if int(key[:-2]) % 2 else 1, 2)
    assert run.lasted_s == pytest.approx(6)  # with one user for each worker it would be 10


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(0, 10**6), st.integers(1, 6), st.integers(2, 4))
def test_a_shared_cap_gives_the_same_times_on_several_workers_as_on_one(seed, cap, workers):
    chance = random.Random(seed)
    times_s = sorted(chance.uniform(0, 10) for _ in range(30))
    takes_s = {f"{index}/0": chance.expovariate(1) for index in range(30)}
    plan = plan_of([conversation({"at_s": at_s}, name=str(index)) for index, at_s in enumerate(times_s)], cap)
    assert Simulation(plan, takes_s.get, workers).times() == Simulation(plan, takes_s.get).times()


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(0, 10**6), st.integers(1, 6), st.integers(1, 4), st.booleans())
def test_slow_messages_never_break_the_cap_nor_lose_a_request(seed, cap, workers, is_open_loop):
    chance = random.Random(seed)
    turns = [
        [{"at_s": index / 5 if is_open_loop else None}, *[{}] * chance.randrange(3)] for index in range(20)
    ]
    plan = plan_of([conversation(*each, name=str(index)) for index, each in enumerate(turns)], cap)
    run = Simulation(plan, lambda _: chance.expovariate(1), workers, message_s=0.07)
    assert len(run.sent) == plan.num_requests
    assert run.most_at_once() <= cap
    assert all(each.due_s <= each.ready_s <= each.sent_s for each in run.sent.values())
