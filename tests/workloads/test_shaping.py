import json
import random
from collections import Counter

import numpy as np
import pytest

from llmbench.config.workload import DatasetConfig, MixConfig, TraceConfig
from llmbench.core.errors import UserError
from llmbench.sources.saved import write_trace
from llmbench.workloads.build import build_plan
from llmbench.workloads.prompts import PromptBuilder
from llmbench.workloads.scaling import at_load

BURST_S = (300, 310)


def day(seed=0):
    """600 s of quiet traffic, with a burst that has a third of it."""
    draw = random.Random(seed)
    return sorted(
        [0, 600, *(draw.uniform(0, 600) for _ in range(398)), *(draw.uniform(*BURST_S) for _ in range(200))]
    )


def lengths_row(at_s, number):
    return {
        "time_s": at_s,
        "input_length": 40,
        "output_length": 2,
        "hash_ids": [0, 1 + number, 1000 + number],
    }


def text_row(at_s, number):
    return {
        "time_s": at_s,
        "messages": [{"role": "system", "content": "S"}, {"role": "user", "content": str(number)}],
    }


def starts_s(plan):
    return np.array([each.turns[0].at_s for each in plan.conversations])


def prompts(plan):
    builder = PromptBuilder(plan, None, True)
    return [json.dumps(builder.build(each, 0, [])) for each in plan.conversations]


@pytest.fixture(params=["trace", "dataset"])
def of_day(request, write):
    row, kind, keys = {
        "trace": (lengths_row, TraceConfig, {"block_size": 16}),
        "dataset": (text_row, DatasetConfig, {}),
    }[request.param]
    path = write([row(at_s, number) for number, at_s in enumerate(day())])
    return lambda **more: kind(path=path, **keys, **more)


@pytest.mark.parametrize("factor", [0.5, 2.5, 3])
def test_multiply_keeps_the_time_and_the_bursts_and_repeats_no_prompt(of_day, factor):
    once, plan = (build_plan(of_day(multiply=each), 0) for each in (1, factor))
    edges_s = [0, 150, *BURST_S, 450, 600.001]
    before, after = (np.histogram(starts_s(each), edges_s)[0] for each in (once, plan))
    assert (
        after.sum()
        == factor * 600
        == len(set(prompts(plan)))
        == len({each.id for each in plan.conversations})
    )
    assert after == pytest.approx(factor * before, abs=4)
    assert (np.diff(starts_s(plan)) > 0).all()


def test_a_copy_of_a_session_is_whole_and_keeps_its_pauses(write):
    rows = [
        {"session_id": name, "time_s": at_s, "prompt": name}
        for name, at_s in zip("abcabc", range(6), strict=True)
    ]
    plan = build_plan(DatasetConfig(path=write(rows), multiply=2), 0)
    assert [each.turns[1].at_s - each.turns[0].at_s for each in plan.conversations] == pytest.approx([3] * 6)


def test_a_share_of_a_table_keeps_the_rows_that_share_a_history_together(write):
    rows = [lengths_row(turn * 50 + session, session) for turn in range(4) for session in range(50)]
    plan = build_plan(TraceConfig(path=write(rows), block_size=16, multiply=0.5), 0)
    assert [*Counter(turn.prompt.blocks for turn in plan.turns()).values()] == [4] * 25


@pytest.mark.parametrize("keys", [{"laps": 2}, {"multiply": 2}, {"laps": 2, "multiply": 2}])
def test_copies_of_copies_have_new_ids_and_prompts(of_day, tmp_path, keys):
    write_trace(first := build_plan(of_day(num_prompts=20, **keys), 0), path := tmp_path / "plan.jsonl")
    write_trace(build_plan(TraceConfig(path=str(path), **keys), 0), again := tmp_path / "again.jsonl")
    plan = build_plan(TraceConfig(path=str(again)), 0)
    assert len(set(prompts(plan))) == len(plan.conversations) == len(first.conversations) ** 2 // 20


@pytest.mark.parametrize("factor", [0.001, 0.5, 4])
def test_a_probe_of_multiply_keeps_the_pace_and_the_length_of_a_lap(of_day, factor):
    probe, _ = at_load(of_day(speedup=60), "multiply", factor, duration_s=15)
    at_s = starts_s(build_plan(probe, 0))
    assert (probe.speedup, len(at_s)) == (60, 2 * round(600 * factor))
    assert at_s[len(at_s) // 2] - at_s[0] == pytest.approx(601 / 60, abs=0.001)


def test_a_search_by_multiply_scales_a_mixs_other_tenants_by_their_rate():
    tenants = {
        "a": {"workload": {"name": "trace", "multiply": 2}},
        "b": {"workload": {"name": "poisson", "rate": 5}},
    }
    a, b = at_load(MixConfig(tenants=tenants), "multiply", 3, duration_s=1)[0].workloads.values()
    assert (a.multiply, a.speedup, b.rate) == (6, 1, 15)


def test_multiply_needs_times(write):
    with pytest.raises(UserError, match="need the rows' times"):
        build_plan(DatasetConfig(path=write([{"prompt": "A"}]), multiply=2), 0)


def test_the_busiest_window_has_the_most_tokens_and_not_the_most_rows(write):
    rows = [(0, 1), (1, 1), (2, 1), (50, 400), (54, 400), (90, 700)]
    logged = [
        {
            "call_type": "completion",
            "startTime": 1.7e9 + at_s,
            "prompt_tokens": tokens,
            "completion_tokens": 1,
        }
        for at_s, tokens in rows
    ]
    table = "time_s,isl,osl\n" + "".join(f"{at_s},{tokens},1\n" for at_s, tokens in rows)
    for path in (write(table), write(logged)):
        plan = build_plan(TraceConfig(path=path, start_s="busiest", duration_s=5), 0)
        assert [(turn.at_s, turn.prompt.length) for turn in plan.turns()] == [(0, 400), (4, 400)]
        assert "start 50.000 s after" in " ".join(plan.source.notes)
    with pytest.raises(UserError, match="duration_s"):
        TraceConfig(start_s="busiest")
    with pytest.raises(UserError, match="start in seconds"):
        at_load(TraceConfig(start_s="busiest", duration_s=5), "concurrency", 2, duration_s=1)


def test_the_two_lengths_scale_separately_and_with_length_scale(write, tmp_path):
    path = write("time_s,isl,osl\n0,100,10\n")
    write_trace(build_plan(TraceConfig(path=path), 0), saved := tmp_path / "plan.jsonl")
    for each in (path, str(saved)):
        (turn,) = build_plan(
            TraceConfig(path=each, input_scale=3, output_scale=0.5, length_scale=2), 0
        ).turns()
        assert (turn.prompt.length, turn.max_tokens) == (600, 10)
