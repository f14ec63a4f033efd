import random
from pathlib import Path

import pytest
from msgspec.structs import replace

from llmbench.config.workload import PoissonConfig, SpecBenchConfig, TraceConfig
from llmbench.core.errors import UserError
from llmbench.core.plan import Conversation, Images, Lane, Plan, Recorded, Source, Stage, Synthetic, Turn
from llmbench.sources.saved import read_trace, write_trace
from llmbench.workloads.build import build_plan
from llmbench.workloads.fitting import assign_adapters
from llmbench.workloads.options import route

HEADER = {"llmbench_trace": 1, "endpoint": "chat"}
ROW = {"id": "a", "turns": [{"prompt": "Hi", "max_tokens": 4}]}


def random_plan(seed):
    draw = random.Random(seed)

    def text():
        return "".join(draw.choices('a é中😀"\\\n\r\u2028\0{', k=draw.randint(1, 9)))

    def maybe(value):
        return draw.choice([None, value])

    def turn(at_s):
        blocks = tuple(draw.choices([0, 1, 2**32 + 1, 2**63 - 1], k=draw.randint(0, 3)))
        recipe = Synthetic(draw.randint(1, 99), draw.randint(0, 99), blocks, draw.randint(1, 32))
        prompt = draw.choice([text(), [{"role": "user", "content": text(), "name": text()}], recipe])
        sampling = maybe({"top_p": 1 - draw.random(), "logit_bias": {"3": -1.5}, "stop": [text()]})
        exact, think_s = draw.random() < 0.5, draw.choice([0.0, draw.random()])
        return Turn(prompt, draw.randint(1, 99), exact, at_s, think_s, maybe(text()), sampling)

    is_open, at_s, conversations = draw.random() < 0.5, 0.0, []
    for index in range(draw.randint(1, 6)):
        at_s += draw.choice([0, draw.expovariate(1)])
        later = [turn(maybe(at_s + draw.random()) if is_open else None) for _ in range(draw.randint(0, 2))]
        first = replace(turn(at_s if is_open else None), think_s=0.0)
        conversations.append(Conversation(f"{index}{text()}", (first, *later), maybe(text()), maybe(text())))
    source = Source(text(), "table", notes=(text(),), warnings={"sample_data": text()})
    pacing = (maybe(3), None) if is_open else (draw.randint(1, 9), maybe(2.5))
    endpoint = draw.choice(["chat", "completions"])
    lane = Lane(tuple(conversations), source, draw.getrandbits(63), *pacing)
    return Plan.of(lane.map_turns(lambda turn: replace(turn, endpoint=endpoint, stream=True)))


def test_any_plan_replays_as_the_same_plan(tmp_path):
    for seed in range(200):
        plan, path = random_plan(seed), tmp_path / f"plan.jsonl{('', '.gz', '.zst')[seed % 3]}"
        write_trace(plan, path)
        replayed = build_plan(TraceConfig(path=str(path)), seed=12345)
        assert read_trace(path) == plan, seed
        assert without_sources(replayed) == without_sources(plan), seed
        assert replayed.digest() == plan.digest()


def with_every_field(plan, seed):
    """Adds parallel steps, images, other endpoints, cancellations, recorded latencies and stages."""
    draw = random.Random(seed)
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    extras = [
        {"answer": [{"role": "assistant", "tool_calls": [call]}], "whole": True},
        {"images": Images(2, 64, 32, 7), "endpoint": "responses", "stream": False},
        {"prompt": "", "max_tokens": 0, "endpoint": "embeddings", "inputs": Synthetic(9, 1, count=4)},
        {"prompt": "query", "max_tokens": 0, "endpoint": "rerank", "inputs": ("a", "b")},
        {"prompt": Synthetic(9, 2, follows=True), "cancel_after_s": 0.5, "cancel_after_tokens": 3},
        {"recorded": Recorded("ok", 12.5, 80.0, 40, 7, 32)},
    ]

    def enriched(turn, index):
        after = tuple(draw.sample(range(index), draw.randint(0, index))) if index else None
        return replace(turn, after=after, **draw.choice(extras))

    conversations = tuple(
        replace(each, model="m", turns=tuple(map(enriched, each.turns, range(9))))
        for each in plan.conversations
    )
    stages = (Stage("up", 0, 50, rate=1, to_rate=2),)
    if not plan.is_open_loop:
        stages = (Stage("up", 0, 2.5, concurrency=1, to_concurrency=plan.lanes[0].concurrency),)
    corpus = draw.choice([None, "Real text."])
    lane = replace(plan.lanes[0], conversations=conversations, stages=stages, corpus=corpus)
    return Plan.of(
        route(lane.map_turns(lambda turn: replace(turn, endpoint=turn.endpoint or "chat")), TraceConfig())
    )


def without_sources(plan):
    return [replace(lane, source=None) for lane in plan.lanes]


def test_mixes_agents_stages_and_every_other_field_replay_as_the_same_plan(tmp_path):
    for seed in range(100):
        plan = with_every_field(random_plan(seed), seed)
        if seed % 2:
            other = with_every_field(random_plan(-seed - 1000), seed)
            lanes = (
                replace(lane, tenant=name).map_conversations(
                    lambda c, name=name: replace(c, id=name + c.id, tenant=name)
                )
                for name, lane in (("chat", plan.lanes[0]), ("batch", other.lanes[0]))
            )
            plan = Plan(tuple(lanes), Source("mix", "mix"))
        write_trace(plan, tmp_path / "plan.jsonl")
        assert read_trace(tmp_path / "plan.jsonl").lanes == plan.lanes, seed
        replayed = build_plan(TraceConfig(path=str(tmp_path)), seed=1)
        assert without_sources(replayed) == without_sources(plan), seed


def test_a_saved_plans_stages_follow_a_speedup_and_give_way_to_another_rate(tmp_path):
    plan = build_plan(PoissonConfig(rate=1, num_prompts=5), 0)
    write_trace(
        Plan.of(replace(plan.lanes[0], stages=(Stage("all", 0, 10, rate=1),))), tmp_path / "plan.jsonl"
    )
    assert build_plan(TraceConfig(path=str(tmp_path), speedup=2), 0).stages == (Stage("all", 0, 5, rate=2),)
    assert build_plan(TraceConfig(path=str(tmp_path), rate=9), 0).stages == ()


def test_traces_that_the_first_release_wrote_still_load():
    folder = Path(__file__).parents[1] / "saved" / "traces"
    text = build_plan(TraceConfig(path=str(folder / "text.jsonl")), 0)
    talk, question = text.conversations
    assert [(turn.answer, turn.think_s) for turn in talk.turns] == [("The Nile.", 0.5), ("Baikal.", 0.5)]
    assert (talk.adapter, question.turns[0].at_s, text.digest()[:12]) == ("geo", 1.5, "b4cbf61eea29")
    assert question.turns[0].sampling["extra_body"]["tools"][0]["function"]["name"] == "weather"
    synthetic = build_plan(TraceConfig(path=str(folder / "synthetic.jsonl")), 0)
    assert (synthetic.lanes[0].concurrency, synthetic.seed, synthetic.digest()[:12]) == (2, 5, "f927e18be05f")


def test_a_run_folder_replays_with_its_warnings_and_its_base_model_share(tmp_path):
    workload = SpecBenchConfig(base_share=0.5)
    plan = Plan.of(assign_adapters(build_plan(workload, 0).lanes[0], workload, ["a", "b"], 0))
    write_trace(plan, tmp_path / "plan.jsonl")
    again = TraceConfig(path=str(tmp_path))
    replayed = assign_adapters(build_plan(again, 0).lanes[0], again, ["a", "b"], 0)
    assert replayed.conversations == plan.conversations
    assert (replayed.source.format, replayed.source.warnings) == ("llmbench", plan.source.warnings)


def test_keys_apply_on_top_of_a_saved_plan(tmp_path):
    path = str(tmp_path / "plan.jsonl")
    write_trace(build_plan(PoissonConfig(rate=1, burstiness=float("inf"), prefix_len=32), 0), path)
    last = build_plan(TraceConfig(path=path, speedup=2, duration_s=4, length_scale=0.5), 0).conversations[-1]
    assert last.turns == (
        Turn(Synthetic(32, 3, (0,), 16), 8, True, 1.5, endpoint="completions", stream=True),
    )
    write_trace(build_plan(PoissonConfig(concurrency=2), 0), path)
    opened = build_plan(TraceConfig(path=path, rate=5), 0)
    assert (opened.is_open_loop, opened.lanes[0].concurrency) == (True, None)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([HEADER | {"llmbench_trace": 2, "new": 1}, ROW], "reads version 1"),
        ([HEADER | {"concurrency": 0}, ROW], "line 1, field concurrency"),
        ([HEADER | {"conversations": 2}, ROW], "first line says 2"),
        ([HEADER], "is empty"),
        ([HEADER | {"endpoint": "speech"}, ROW], "line 1, field endpoint"),
        ([HEADER, ROW | {"tenant": "chat"}], "line 2, field tenant"),
        ([HEADER, ROW | {"turns": [ROW["turns"][0] | {"after": [0]}]}], "line 2, field after"),
        ([HEADER, ROW | {"turns": [ROW["turns"][0] | {"max_tokens": 0}]}], "line 2, field max_tokens"),
        ([HEADER, ROW, ROW], "line 3, field id"),
        ([HEADER, ROW | {"catgory": "x"}], "line 2.*catgory"),
        ([HEADER, ROW | {"turns": []}], "line 2, field turns"),
        ([HEADER, ROW, {"id": "b", "turns": [ROW["turns"][0] | {"at_s": 1}]}], "line 3, field at_s"),
        ([HEADER, ROW | {"turns": [{"prompt": {"length": 10**12, "stream": 0}, "max_tokens": 1}]}], "length"),
        ([HEADER, ROW | {"turns": [ROW["turns"][0] | {"sampling": {"top_p": 7}}]}], "line 2, field sampling"),
        ([HEADER, ROW | {"turns": [{"prompt": [{"text": "Hi"}], "max_tokens": 1}]}], "line 2, field prompt"),
    ],
)
def test_a_bad_saved_plan_gives_its_line_and_field(write, lines, message):
    with pytest.raises(UserError, match=message):
        build_plan(TraceConfig(path=write(lines)), 0)


def test_a_path_that_cannot_be_written_is_a_message(write):
    with pytest.raises(UserError, match="Cannot write"):
        write_trace(random_plan(0), Path(write("a file")) / "plan.jsonl")


@pytest.mark.parametrize("scale", [0.02, 0.09, 0.1, 0.5, 1.1])
def test_scaling_the_lengths_keeps_the_shared_part_and_the_point_of_giving_up(write, scale):
    def row(number):
        blocks = [*range(100), *range(1000 * number, 1000 * number + 200)]
        recipe = {"length": 4800, "stream": number, "blocks": blocks, "block_size": 16}
        return {
            "id": str(number),
            "turns": [{"prompt": recipe, "max_tokens": 400, "cancel_after_tokens": 200}],
        }

    plan = build_plan(TraceConfig(path=write([HEADER, *map(row, range(1, 5))]), length_scale=scale), 0)
    assert plan.source.ideal_prefix_reuse == pytest.approx(3 / 4 * 1 / 3, abs=0.01)
    assert {turn.cancel_after_tokens / turn.max_tokens for turn in plan.turns()} == {0.5}
