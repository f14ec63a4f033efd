"""A plan's arrivals, users, turns and routes, in simulated time. Each step of the model here takes one second."""

import pytest

from llmbench.core.errors import UserError
from llmbench.core.plan import Conversation, Lane, Plan, Recorded, Source, Stage, Synthetic, Turn
from llmbench.predict.asks import asks_of, require_predictable
from llmbench.predict.forecast import lengths_beyond
from llmbench.predict.profile import Range
from llmbench.predict.traffic import Fleet, Traffic
from tests.predict.scripted_servers import exact_profile, linear_model

MODEL = linear_model(1, 0, 0)


def turn(output=2, prompt=None, **fields):
    fields = {"exact_output": True, "endpoint": "chat", "stream": True} | fields
    return Turn(prompt or Synthetic(10, 0), output, **fields)


def plan_of(*conversations, **lane):
    talks = (each if isinstance(each, list) else [each] for each in conversations)
    numbered = tuple(Conversation(str(number), tuple(turns)) for number, turns in enumerate(talks))
    return Plan.of(Lane(numbered, Source("test", "test"), **lane))


def records_of(plan, replicas=1, routing="round_robin", **profile):
    fleet = Fleet(exact_profile(MODEL, **profile), MODEL, replicas, routing)
    records = Traffic(plan, asks_of(plan, None), fleet, times_chunks=True).records()
    return sorted(records, key=lambda each: each.id)


def test_a_record_has_the_times_and_counts_of_a_real_one():
    [record] = records_of(plan_of(turn(3, at_s=5)))
    assert (record.status, record.prompt_tokens, record.output_tokens, record.timed) == ("ok", 10, 3, True)
    assert (record.scheduled_s, record.sent_s, record.ended_s) == (5, 5, 8)
    assert (record.ttft_ms, record.e2el_ms, record.chunk_ms) == (1000, 3000, [1000, 2000, 3000])


def test_a_closed_loop_keeps_its_users_busy_until_its_duration():
    records = records_of(plan_of(*[turn()] * 9, concurrency=1, duration_s=5))
    assert [each.sent_s for each in records] == [0, 2, 4]


def test_stages_change_the_users_and_label_the_requests():
    stages = (Stage("one", 0, 3.5, concurrency=1), Stage("two", 3.5, 4.5, concurrency=2))
    records = records_of(plan_of(*[turn()] * 9, concurrency=2, duration_s=4.5, stages=stages))
    assert [(each.sent_s, each.stage) for each in records] == [(0, 0), (2, 0), (3.5, 1), (4, 1)]


def test_an_open_loops_cap_delays_a_request_but_not_its_scheduled_time():
    records = records_of(plan_of(turn(at_s=0), turn(at_s=0.5), concurrency=1))
    assert (records[1].scheduled_s, records[1].sent_s) == (0.5, 2)


def test_a_turn_waits_for_the_turns_that_it_names_and_then_thinks():
    turns = [turn(at_s=0), turn(5, after=(0,)), turn(1, after=(0,)), turn(after=(1, 2), think_s=0.5)]
    records = records_of(plan_of(turns))
    assert [each.sent_s for each in records] == [0, 2, 2, 7.5]


def test_a_user_who_gives_up_frees_the_server_and_sends_no_turn_that_needs_the_answer():
    follows = turn(prompt=Synthetic(5, 1, follows=True))
    first, second, other = records_of(plan_of([turn(50, cancel_after_s=2.5), follows], turn(), concurrency=1))
    assert (first.status, first.ended_s, len(first.chunk_ms)) == ("gave_up", 3, 3)
    assert (second.status, second.sent_s, other.sent_s) == ("gave_up", None, 3)


@pytest.mark.parametrize(
    ("routing", "replicas"),
    [("round_robin", [0, 1, 1, 0]), ("sticky", [0, 0, 1, 0]), ("least_loaded", [0, 0, 1, 1])],
)
def test_routing(routing, replicas):
    plan = plan_of([turn(1, at_s=0), turn(50)], turn(at_s=2), turn(at_s=9))
    assert [each.replica for each in records_of(plan, 2, routing)] == replicas


def test_a_cache_serves_shared_blocks_and_a_conversations_history_on_their_own_replica():
    def opening(stream, at_s):
        return turn(4, Synthetic(50, stream, (7, 8), 16), at_s=at_s)

    plan = plan_of([opening(1, 0), turn(prompt=Synthetic(5, 3, follows=True))], opening(2, 20))
    assert [each.cached_tokens for each in records_of(plan, prefix_cache=True)] == [0, 54, 32]
    assert [each.cached_tokens for each in records_of(plan, 2, "sticky", prefix_cache=True)] == [0, 54, 0]
    assert [each.cached_tokens for each in records_of(plan, prefix_cache=False)] == [None] * 3
    [reason] = lengths_beyond(exact_profile(MODEL, prefix_cache=None), asks_of(plan, None))
    assert "never saw whether the server caches" in reason


def test_lengths_beyond_the_profiles_are_named():
    profile = exact_profile(MODEL, range=Range(100, 200, 4, 800))
    for prompt, output, found in (
        (120, 100, ""),
        (130, 1, "a prompt has 130"),
        (100, 200, "answer have 300"),
    ):
        reasons = lengths_beyond(profile, asks_of(plan_of(turn(output, Synthetic(prompt, 0))), None))
        assert (found in reasons[0]) if found else not reasons


def test_recorded_lengths_need_no_tokenizer():
    plan = plan_of(
        turn(99, "hello", exact_output=False, recorded=Recorded(prompt_tokens=31, output_tokens=7))
    )
    require_predictable(plan, None, ignores_eos=False)
    assert asks_of(plan, None)[0][0][:2] == (31, 7)


@pytest.mark.parametrize(
    ("unknown", "message"),
    [
        (turn(exact_output=False), "sampling.ignore_eos=true"),
        (turn(prompt="hello"), "engine.tokenizer"),
        (turn(endpoint="embeddings"), "text generation alone"),
    ],
)
def test_what_the_model_cannot_know_is_refused(unknown, message):
    with pytest.raises(UserError, match=message):
        require_predictable(plan_of(unknown), None, ignores_eos=False)
