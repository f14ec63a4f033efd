from collections import Counter

import pytest
from msgspec.structs import replace

from llmbench.comparison.blocks import CountedShape, TimedShape, cut_block, refuse_uncuttable
from llmbench.core.errors import UserError
from llmbench.core.plan import Conversation, Lane, Plan, Source, Stage, Synthetic, Turn
from llmbench.core.records import Record
from llmbench.workloads.variation import on_lap


def plan_of(prompts, gap_s=None, name="", **options):
    conversations = [
        Conversation(f"{name}{index}", (Turn(prompt, 4, at_s=gap_s and index * gap_s),))
        for index, prompt in enumerate(prompts)
    ]
    return Plan.of(Lane(tuple(conversations), Source("test", "text"), **options))


def cut(plan, shape, number=0):
    return cut_block(plan, shape, number, on_lap)


def prompts(block):
    return [each.turns[0].prompt for each in block.plan.conversations]


def end(block, conversation, scheduled_s, ended_s):
    block.note(Record("", "ok", conversation=conversation.id, scheduled_s=scheduled_s, ended_s=ended_s))


def test_the_rounds_cover_a_long_plan_evenly():
    plan = plan_of(map(str, range(1000)), concurrency=4)
    tenths = Counter(
        int(prompts(cut(plan, CountedShape(4, False), number))[0]) // 100 for number in range(50)
    )
    assert all(4 <= tenths[tenth] <= 6 for tenth in range(10))


def test_a_short_plan_comes_round_with_new_prompts_behind_the_same_system_prompt():
    system = {"role": "system", "content": "Be brief."}
    plan = plan_of([[system, {"role": "user", "content": each}] for each in "abc"], concurrency=2)
    sent = prompts(cut(plan, CountedShape(4, True)))
    assert len({each[1]["content"] for each in sent}) == len(sent) > 6
    assert all(each[0] == system for each in sent)


def test_later_laps_keep_a_synthetic_prefix_and_draw_the_rest_afresh():
    plan = plan_of([Synthetic(64, stream, (7,), 32) for stream in range(3)], concurrency=2)
    sent = prompts(cut(plan, CountedShape(4, True)))
    assert {each.blocks for each in sent} == {(7,)}
    assert len({each.stream for each in sent}) == len(sent) > 6


def test_a_padded_block_ends_with_its_last_measured_request_and_spans_their_time_per_user():
    block = cut(plan_of(map(str, range(100)), concurrency=2), CountedShape(2, True))
    lead_in, _, first, second, lead_out, late, *_ = block.plan.conversations
    for conversation, times_s in ((lead_in, (0, 1)), (first, (1, 2)), (lead_out, (2, 3))):
        end(block, conversation, *times_s)
        assert block.ending(times_s[1]) is None
    end(block, second, 1.5, 4.5)
    assert block.ending(4.5) == "cancel"
    end(block, late, 3, 4.6)  # cancelled, and no part of the block
    saved, records = block.placed(3, 10.0)
    assert (saved.span_s, saved.load_s, saved.lead_in_s) == (2, 4.5, 1)
    assert [(each.round, each.scheduled_s) for each in records] == [(3, 11), (3, 11.5)]


@pytest.mark.parametrize("number", range(5))
def test_a_window_keeps_the_gaps_between_arrivals_across_the_end_of_the_plan(number):
    block = cut(plan_of("abcde", gap_s=0.5), TimedShape(1.0, 2.0), number)
    times_s = {each.id: each.turns[0].at_s for each in block.plan.conversations}
    first_s = min(times_s.values())
    assert list(times_s.values()) == pytest.approx([first_s + 0.5 * step for step in range(14)])
    assert block.measured == {name for name, at_s in times_s.items() if 1 <= at_s < 3}


@pytest.mark.parametrize(("service_s", "span_s"), [(0.1, 2), (1.0, 4)])
def test_a_server_that_falls_behind_gets_a_span_longer_than_the_window(service_s, span_s):
    block, free_s = cut(plan_of(map(str, range(50)), gap_s=0.5), TimedShape(1.0, 2.0)), 0
    for conversation in block.plan.conversations:
        free_s = max(free_s, conversation.turns[0].at_s) + service_s
        end(block, conversation, conversation.turns[0].at_s, free_s)
    assert block.span_s == pytest.approx(span_s)


def test_a_closed_tenant_is_measured_by_when_it_began_and_holds_the_block_open():
    chat, batch = plan_of("abcdefgh", gap_s=1.0, name="c"), plan_of("xyz", name="b", concurrency=1)
    lanes = (replace(chat.lanes[0], tenant="chat"), replace(batch.lanes[0], tenant="batch"))
    block = cut(Plan(lanes, chat.source), TimedShape(1.0, 2.0, 1.0))
    parts = {lane.tenant: lane for lane in block.plan.lanes}
    for conversation in parts["chat"].conversations:
        end(block, conversation, conversation.turns[0].at_s, conversation.turns[0].at_s + 0.1)
    early, inside, straddling, *_ = parts["batch"].conversations
    for conversation, times_s in ((early, (0, 1.2)), (inside, (1.2, 2.4)), (straddling, (2.4, 3.6))):
        assert block.ending(times_s[0]) is None
        end(block, conversation, *times_s)
    assert block.ending(3.6) == "cancel"
    assert {each for each in block.measured if each.startswith("b")} == {inside.id, straddling.id}


def test_stages_are_refused_with_the_way_out():
    plan = plan_of("ab", gap_s=1.0, stages=(Stage("1", 0, 2, rate=1),))
    with pytest.raises(UserError, match=r"workload\.stages.*repeat="):
        refuse_uncuttable(plan)
