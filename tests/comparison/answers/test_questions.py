"""Which questions a paired sweep asks."""

from llmbench.comparison.answers.questions import STOCK, as_asked, choose_questions, own_copies, under_load
from llmbench.core.plan import Conversation, Lane, Plan, Source, Synthetic, Turn


def plan_of(*prompts, adapter=None, **fields):
    turns = [Turn(prompt, 200, **{"endpoint": "chat"} | fields) for prompt in prompts]
    conversations = (Conversation(str(at), (turn, turn), adapter=adapter) for at, turn in enumerate(turns))
    return Plan.of(Lane(tuple(conversations), Source("test", "test")))


def asked_of(baseline, variant):
    questions = choose_questions(baseline)
    own = own_copies(variant, questions)
    return [as_asked(each, own[each.like.id], logprobs=True) for each in questions if each.like.id in own]


def test_the_workload_s_own_text_comes_first_and_once_and_stock_questions_stand_in_for_the_rest():
    plan = plan_of("One", "Two", "One", Synthetic(50, 1))
    prompts = [each.turns[0].prompt for each in asked_of(plan, plan)]
    assert (sorted(prompts[:2]), prompts[2:], len(set(STOCK))) == (["One", "Two"], STOCK, 64)


def test_a_variant_asks_one_short_greedy_turn_with_its_own_adapter_and_settings():
    own = {"temperature": 1.0, "presence_penalty": 1.0, "extra_body": {"user": "a"}}
    variant = plan_of("One", adapter="tuned", sampling=own, at_s=9.0, cancel_after_tokens=1)
    first = asked_of(plan_of("One"), variant)[0]
    (turn,) = first.turns
    assert (first.adapter, turn.max_tokens, turn.at_s, turn.cancel_after_tokens) == ("tuned", 24, None, None)
    assert (turn.sampling["temperature"], turn.sampling["presence_penalty"]) == (0, 1)
    assert turn.sampling["extra_body"] == {"user": "a", "logprobs": True, "top_logprobs": 10}


def test_a_variant_with_another_workload_is_asked_nothing():
    assert asked_of(plan_of("One"), plan_of("Two")) == []


def test_copies_that_no_cache_knows_fill_the_load_where_there_are_more_users_than_questions():
    plan = plan_of("One")
    (lane,) = under_load(asked_of(plan, plan)[:6], users=20).lanes
    assert lane.concurrency == len({each.turns[0].prompt for each in lane.conversations}) == 20
