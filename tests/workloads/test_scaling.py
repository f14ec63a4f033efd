import json

import pytest

from llmbench.config.compose import CommandLine, compose
from llmbench.config.workload import (
    AgentConfig,
    DatasetConfig,
    MixConfig,
    PoissonConfig,
    SpecBenchConfig,
    TraceConfig,
)
from llmbench.core.errors import UserError
from llmbench.sources.saved import write_trace
from llmbench.workloads.build import build_plan
from llmbench.workloads.prompts import PromptBuilder
from llmbench.workloads.scaling import at_load, lap, lasting, tenant_loads
from llmbench.workloads.variation import fresh

TRACE = [
    {"timestamp": 1000 * at, "input_length": 600, "output_length": 1, "hash_ids": [7, 10 + at]}
    for at in range(4)
]
TENANTS = {
    "chat": {"workload": {"name": "poisson", "rate": 3}},
    "search": {"workload": {"name": "poisson"}},
    "batch": {"workload": {"name": "poisson", "concurrency": 4, "output_len": 1000}},
}


def first_prompts(plan):
    builder = PromptBuilder(plan, None, True)
    return [builder.build(each, 0, []) for each in plan.conversations]


@pytest.mark.parametrize(
    "workload",
    [SpecBenchConfig(num_prompts=3), PoissonConfig(num_prompts=3), AgentConfig(system_len=8), TraceConfig()],
)
def test_probes_last_as_long_as_asked_and_never_send_a_prompt_twice(workload):
    probe, _ = at_load(workload, "rate", 50, duration_s=4)
    plans = [build_plan(probe, seed) for seed in (0, 1)]
    assert len(plans[0].conversations) == pytest.approx(200, rel=0.2)
    assert plans[0].conversations[-1].turns[0].at_s > 3.8
    prompts = [json.dumps(prompt) for plan in plans for prompt in first_prompts(plan)]
    assert len(set(prompts)) == len(prompts)
    assert "repeated_prompts" not in plans[0].source.warnings


def test_a_trace_is_replayed_in_whole_laps_whose_prefixes_are_shared_only_within_a_lap(write):
    workload = TraceConfig(path=write(TRACE), num_prompts=2)
    assert (lap(workload, 0), lap(PoissonConfig(), 0)) == ((4, 4), None)
    plan = build_plan(at_load(workload, "speedup", 2, duration_s=5)[0], 0)
    assert [turn.at_s for turn in plan.turns()] == [at / 2 for at in range(12)]
    starts = [tuple(prompt[:512]) for prompt in first_prompts(plan)]
    assert [starts.index(each) for each in starts] == [0] * 4 + [4] * 4 + [8] * 4


def test_a_trace_that_repeats_in_a_closed_loop_repeats_no_prompt(write):
    plan = build_plan(at_load(TraceConfig(path=write(TRACE)), "concurrency", 1, duration_s=1)[0], 0)
    builder = PromptBuilder(plan, None, True)
    assert len({tuple(builder.build(each, 0, [])) for each in plan.conversations[:20]}) == 20


def test_repeats_keep_the_system_prompt_cached_and_a_fresh_plan_does_not(write):
    system = {"role": "system", "content": "Be brief."}
    path = write([{"messages": [system, {"role": "user", "content": text}]} for text in "ab"])
    plan = build_plan(at_load(DatasetConfig(path=path), "rate", 10, duration_s=1)[0], 0)
    assert all(prompt[0] == system for prompt in first_prompts(plan))
    one, other = ({prompt[0]["content"] for prompt in first_prompts(fresh(plan, salt))} for salt in (1, 2))
    assert (len(one), len(one | other)) == (1, 2)


def loads(mix):
    return [(each.rate, each.concurrency, each.duration_s) for each in mix.workloads.values()]


def test_a_mix_scales_all_its_tenants_or_a_named_one():
    mix = MixConfig(duration_s=300, tenants=TENANTS)
    assert tenant_loads(mix, "rate") == {"chat": 3, "search": 1}
    assert loads(at_load(mix, "rate", 8, duration_s=9)[0]) == [(6, None, 9), (2, None, 9), (None, 8, 9)]
    named, _ = at_load(mix, "concurrency", 2, duration_s=9, tenant="batch")
    assert loads(named) == [(3, None, 9), (1, None, 9), (None, 2, 9)]
    with pytest.raises(UserError, match="Did you mean chat"):
        at_load(mix, "rate", 8, duration_s=9, tenant="chatt")


def test_a_probes_overrides_compose_to_its_config():
    command = [
        "workload=mix",
        "workload.duration_s=60",
        "+workload.tenants.a.workload={name:spec_bench,rate:2}",
    ]
    probe, overrides = at_load(
        compose(CommandLine(command)).jobs[0].config.workload, "rate", 1e-5, duration_s=9
    )
    assert compose(CommandLine(command + overrides)).jobs[0].config.workload == probe


def test_only_drawn_arrivals_are_lengthened():
    assert loads(lasting(MixConfig(duration_s=5, tenants=TENANTS), 60)) == [
        (3, None, 60),
        (None, None, 60),
        (None, 4, 5),
    ]
    for workload in (TraceConfig(), TraceConfig(rate=5), SpecBenchConfig(), PoissonConfig(num_prompts=100)):
        assert lasting(workload, 60) == workload


def test_a_single_prompt_is_new_in_each_of_ten_thousand_laps(write):
    probe, _ = at_load(DatasetConfig(path=write([{"prompt": "a"}])), "concurrency", 1, duration_s=1)
    prompts = [turn.prompt for turn in build_plan(probe, 0).turns()]
    assert len(set(prompts)) == len(prompts) == 10_000


def test_a_saved_closed_loop_fills_a_probe_and_a_saved_mix_is_refused(tmp_path):
    write_trace(build_plan(SpecBenchConfig(), 0), tmp_path / "closed.jsonl")
    probe, _ = at_load(TraceConfig(path=str(tmp_path / "closed.jsonl")), "concurrency", 2, duration_s=1)
    assert len(build_plan(probe, 0).conversations) == 10_000
    write_trace(build_plan(MixConfig(tenants=TENANTS), 0), tmp_path / "mix.jsonl")
    with pytest.raises(UserError, match="saved mix"):
        at_load(TraceConfig(path=str(tmp_path / "mix.jsonl")), "rate", 2, duration_s=1)
