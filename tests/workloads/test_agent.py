import os

import pytest

from llmbench.config.workload import AgentConfig
from llmbench.core.plan import Conversation, Lane, Plan, Source, Turn
from llmbench.workloads.build import build_plan
from llmbench.workloads.prefixes import with_ideal_reuse
from llmbench.workloads.prompts import PromptBuilder, input_tokens


def served(plan, tokenizer):
    """The tokens of each prompt, and the share of them that a cache of all prompts and answers would serve."""
    builder, prompts, cached, reused = PromptBuilder(plan, tokenizer, True), [], [[]], 0
    for task in plan.conversations:
        start = "yes" if plan.endpoints[0] == "chat" else " yes"
        answers = [start + " yes" * (turn.max_tokens - 1) for turn in task.turns]
        for index, answer in enumerate(answers):
            prompt = builder.build(task, index, answers)
            text = prompt if isinstance(prompt, str) else tokenizer.render_chat(prompt)
            prompts.append(tokenizer.encode(text))
            reused += max(len(os.path.commonprefix([prompts[-1], each])) for each in cached)  # noqa: RUF071
            cached.append(tokenizer.encode(text + answer))
    return prompts, reused / sum(map(len, prompts))


@pytest.mark.parametrize("endpoint", ["chat", "completions"])
@pytest.mark.parametrize(
    "values", [{}, {"branches": 3, "steps": [3, 5]}, {"system_len": 0, "input_len": [40, 90]}]
)
def test_the_context_grows_as_planned_and_the_ideal_hits_are_what_prompts_share(tokenizer, endpoint, values):
    plan = build_plan(AgentConfig(num_prompts=4, endpoint=endpoint, **values), 0)
    prompts, share = served(plan, tokenizer)
    calls = [(task, index) for task in plan.conversations for index in range(len(task.turns))]
    assert list(map(len, prompts)) == [input_tokens(*call, None) for call in calls]
    # With no system prompt, the template's own default one is shared too.
    leeway = 0.03 if "system_len" in values else 0.01
    assert with_ideal_reuse(plan, tokenizer).source.ideal_prefix_reuse == pytest.approx(share, abs=leeway)


def test_tasks_share_a_system_message_and_pause_for_tools(tokenizer):
    plan = build_plan(AgentConfig(num_prompts=2, tool_delay_s=[1, 2]), 0)
    builder = PromptBuilder(plan, tokenizer, True)
    one, other = (builder.build(task, 0, []) for task in plan.conversations)
    assert (one[0], one[0]["role"], tokenizer.count(one[0]["content"])) == (other[0], "system", 512)
    assert one[1] != other[1]
    first, *later = plan.conversations[0].turns
    assert first.think_s == 0
    assert len({turn.think_s for turn in later if 1 <= turn.think_s <= 2}) == 3


def test_branches_start_from_the_first_call_and_join_at_the_last():
    task = build_plan(AgentConfig(steps=4, branches=2), 0).conversations[0]
    assert [task.waits_for(index) for index in range(6)] == [(), (0,), (1,), (0,), (3,), (2, 4)]
    assert task.history(4) == [0, 3]


@pytest.mark.parametrize("whole", [False, True])
def test_the_ideal_hits_of_transcripts_leave_out_recorded_answers(tokenizer, whole):
    def task(number):
        messages = [
            {"role": "system", "content": "You are a careful agent. " * 40},
            {"role": "user", "content": f"{number} is the task. " * 10},
        ]
        turns, start = [], 0
        for step in range(3):
            answer = {"role": "assistant", "content": f"I will call tool {step} for {number}. " * 8}
            turns.append(
                Turn(messages[0 if whole else start :], 4, answer=[answer], whole=whole, endpoint="chat")
            )
            start = len(messages) + 1
            messages += [answer, {"role": "tool", "content": f"Result {step} of {number}. " * 20}]
        return Conversation(str(number), tuple(turns))

    plan = Plan.of(Lane(tuple(map(task, range(3))), Source("", "")))
    ideal = with_ideal_reuse(plan, tokenizer).source.ideal_prefix_reuse
    assert ideal == pytest.approx(served(plan, tokenizer)[1], abs=0.015)
