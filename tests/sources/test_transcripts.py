import json

import pytest

from llmbench.config.workload import DatasetConfig
from llmbench.core.errors import UserError
from llmbench.workloads.build import build_plan
from llmbench.workloads.prompts import PromptBuilder


def plan_of(path, **values):
    return build_plan(DatasetConfig(path=path, **values), 0)


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def calls(*ids, **more):
    listed = [
        {"id": each, "type": "function", "function": {"name": "look", "arguments": "{}"}} for each in ids
    ]
    return {"role": "assistant", "tool_calls": listed, **more}


def result(call_id, **more):
    return said("tool", f"found {call_id}", tool_call_id=call_id, **more)


def sent(plan):
    task, builder = plan.conversations[0], PromptBuilder(plan, None, False)
    return [builder.build(task, turn, ["live"] * turn) for turn in range(len(task.turns))]


def pauses(plan):
    return [turn.think_s for turn in plan.turns()]


TASK = [
    *(
        said("system", "S"),
        said("user", "Q1"),
        calls("a", "b"),
        result("a"),
        result("b"),
        calls("c"),
        result("c"),
    ),
    *(said("assistant", "A1"), said("user", "Q2"), said("assistant", "A2")),
]


def test_each_call_of_an_agent_carries_its_true_history(write):
    assert sent(plan_of(write([{"messages": TASK}]))) == [TASK[:2], TASK[:5], TASK[:7], TASK[:9]]


def test_a_run_that_ends_with_a_tools_result_replays_each_call_that_was_made(write):
    run = [TASK[1], *(each for name in "abc" for each in (calls(name), result(name)))]
    plan = plan_of(write([{"messages": run}]))
    assert sent(plan) == [run[:1], run[:3], run[:5]]
    assert "workload.split_turns=false" in " ".join(plan.source.notes)
    assert sent(plan_of(write([{"messages": run}]), split_turns=False)) == [run]


@pytest.mark.parametrize(
    "row", [{"messages": TASK[:5]}, {"messages": TASK[:9]}, {"messages": TASK[:7], "max_tokens": 9}]
)
def test_a_history_that_awaits_its_answer_is_one_request(write, row):
    assert sent(plan_of(write([row]))) == [row["messages"]]


def test_a_call_waits_for_the_slowest_tool_or_for_the_configured_delay(write):
    task = [*TASK[:3], result("a", duration_ms=300), result("b", delay_s=1.5), *TASK[5:]]
    path = write([{"messages": task}])
    assert pauses(plan_of(path)) == [0, 1.5, 0, 0]
    assert pauses(plan_of(path, tool_delay_s=0.25, think_s=9)) == [0, 0.25, 0.25, 9]
    assert pauses(plan_of(path, tool_delay_s=0, think_s=9)) == [0, 0, 0, 9]
    assert sent(plan_of(path))[1] == TASK[:5]


@pytest.mark.parametrize(
    "times",
    [
        (1700000001, 1700000003.5),
        (1700000001000, 1700000003500),
        (1700000001000000, 1700000003500000),
        ("2024-05-01T10:00:01Z", "2024-05-01 10:00:03.5"),
    ],
)
def test_the_messages_own_times_give_the_delay(write, times):
    task = [TASK[1], calls("a", timestamp=times[0]), result("a", timestamp=times[1]), TASK[7]]
    assert pauses(plan_of(write([{"messages": task}]))) == [0, 2.5]


def test_sharegpts_function_calls_become_tool_calls_that_a_server_accepts(write):
    call = json.dumps({"name": "look", "arguments": {"for": "x"}})
    talk = [("human", "Q"), ("function_call", call), ("observation", {"n": 1}), ("gpt", "A")]
    plan = plan_of(write([{"conversations": [{"from": who, "value": text} for who, text in talk]}]))
    _, answer, reply = sent(plan)[1]
    assert answer["tool_calls"][0]["function"] == {"name": "look", "arguments": '{"for":"x"}'}
    assert reply == said("tool", '{"n":1}', tool_call_id=answer["tool_calls"][0]["id"])


def test_aiperfs_turns_are_all_the_users_and_keep_their_delays(write):
    plan = plan_of(write([{"session_id": "a", "turns": [{"text": "Q1"}, {"text": "Q2", "delay": 500}]}]))
    assert sent(plan)[1] == [said("user", "Q1"), said("assistant", "live"), said("user", "Q2")]
    assert pauses(plan) == [0, 0.5]


def steps(*rows):
    return [
        {"session_id": "task", "step": name, "messages": [said("user", name)], "after": after}
        for name, after in rows
    ]


def test_steps_run_in_parallel_and_join_in_whatever_order_the_rows_come(write):
    plan = plan_of(
        write(steps(("join", ["x", "y"]), ("plan", []), ("x", "plan"), ("y", ["plan"]), ("end", "join")))
    )
    (task,) = plan.conversations
    assert [prompt[0]["content"] for prompt in sent(plan)] == ["plan", "x", "y", "join", "end"]
    assert [task.waits_for(turn) for turn in range(5)] == [(), (0,), (0,), (1, 2), (3,)]
    assert all(len(prompt) == 1 for prompt in sent(plan))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (steps(("a", []), ("b", "c")), "line 2, field after: 'c' is not a step"),
        (steps(("a", "b"), ("b", "a")), "wait for each other"),
        (steps(("a", []), ("a", [])), "line 2: the step 'a' appears twice"),
        ([{"messages": [TASK[1], calls("a"), result("a", delay_s=-1), TASK[7]]}], "line 1.*negative"),
        (
            [{"messages": [TASK[1], {"role": "assistant", "tool_calls": [{}]}]}],
            "message 2 has a tool call with no name",
        ),
    ],
)
def test_a_bad_task_gives_its_line(write, rows, message):
    with pytest.raises(UserError, match=message):
        plan_of(write(rows))
