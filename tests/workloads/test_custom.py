import sys

import pytest
from msgspec.structs import replace

from llmbench.config.compose import CommandLine, compose
from llmbench.config.workload import MixConfig, PythonConfig
from llmbench.core.errors import UserError
from llmbench.core.plan import Conversation, Turn
from llmbench.workloads.build import build_plan
from llmbench.workloads.custom import save_conversations


def give(items):
    yield from items


def planned(items, **values):
    return build_plan(PythonConfig(_target_=f"{__name__}.give", args={"items": items}, **values), 0)


def test_a_function_gives_texts_messages_and_rows_and_the_workloads_keys_apply():
    messages = [{"role": "system", "content": "s"}, {"role": "user", "content": "b"}]
    plan = planned(["a", messages, {"prompt": "c", "max_tokens": 3, "category": "x"}], output_len=9, rate=2)
    assert [(turn.prompt, turn.max_tokens) for turn in plan.turns()] == [("a", 9), (messages, 9), ("c", 3)]
    assert (plan.is_open_loop, plan.source.name, plan.source.location) == (True, f"{__name__}.give", None)


def test_conversation_objects_keep_their_turns():
    task = Conversation("t", (Turn("a", 1), Turn("b", 2, after=()), Turn("c", 3, after=(0, 1))))
    plan = planned([task])
    settled = tuple(replace(turn, endpoint="chat", stream=True) for turn in task.turns)
    assert (plan.conversations, plan.lanes[0].concurrency) == ((replace(task, turns=settled),), 4)


def test_a_module_in_the_working_folder_can_be_a_tenants_workload(tmp_path, monkeypatch):
    (tmp_path / "own_traffic.py").write_text("def make(n):\n    return [f'Say {at}' for at in range(n)]\n")
    monkeypatch.chdir(tmp_path)
    paths = list(sys.path)
    mix = MixConfig(tenants={"own": {"workload": {"_target_": "own_traffic.make", "args": {"n": 3}}}})
    assert (build_plan(mix, 0).num_requests, sys.path) == (3, paths)


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ([], "must be 1 to"),
        (["a", 7], "Conversation 1 is '7'"),
        (["a", {"prompt": "b", "max_tokens": -1}], r"give, item 1\b"),
        ([Conversation("a", (Turn("a", 1),)), Conversation("b", ())], r"give, item 1\b"),
        (None, "give failed with TypeError"),
    ],
)
def test_a_bad_item_is_named_by_its_index(items, message):
    with pytest.raises(UserError, match=message):
        planned(items)


@pytest.mark.parametrize("items", [["a", "b"], [Conversation(name, (Turn(name, 5),)) for name in "ab"]])
def test_saved_conversations_replay_through_their_overrides(items, tmp_path):
    overrides = save_conversations(items, tmp_path / "a folder's name, odd")
    plan = build_plan(compose(CommandLine([*overrides, "workload.rate=5"])).jobs[0].config.workload, 0)
    assert ([turn.prompt for turn in plan.turns()], plan.is_open_loop) == (["a", "b"], True)
