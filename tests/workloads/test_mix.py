import pytest

from llmbench.config.sampling import SamplingConfig
from llmbench.config.slo import SloConfig
from llmbench.config.tenants import tenant_settings, tenant_slos
from llmbench.config.workload import MixConfig
from llmbench.core.errors import UserError
from llmbench.workloads.build import build_plan, warmup_plan
from llmbench.workloads.describe import PlanDescription
from llmbench.workloads.prompts import PromptBuilder

CHAT = {"workload": {"name": "spec_bench", "rate": 4}}
BATCH = {"workload": {"name": "poisson", "rate": None, "concurrency": 8, "num_prompts": 30, "stream": False}}


def test_each_tenant_keeps_its_own_loop_endpoint_and_streaming():
    plan = build_plan(MixConfig(duration_s=5, tenants={"chat": CHAT, "batch": BATCH}), 0)
    chat, batch = plan.lanes
    assert (chat.is_open_loop, chat.concurrency, chat.endpoints) == (True, None, ["chat"])
    assert (batch.is_open_loop, batch.concurrency, batch.endpoints) == (False, 8, ["completions"])
    assert (batch.duration_s, {turn.stream for turn in batch.turns()}) == (5, {False})
    assert 4 < chat.conversations[-1].turns[0].at_s < 5
    assert (plan.is_open_loop, plan.ends_by_time) == (False, True)
    assert len({each.id for each in plan.conversations}) == len(plan.conversations)
    assert plan.source.warnings["sample_data"].startswith("Tenant chat: ")
    warm = warmup_plan(plan, 1)
    assert [(each.tenant, each.turns[0].endpoint) for each in warm.conversations] == [
        ("chat", "chat"),
        ("batch", "completions"),
    ]


def test_a_tenants_plan_is_the_same_with_and_without_the_others():
    alone, beside = (
        build_plan(MixConfig(tenants={"batch": BATCH | {"enabled": enabled}, "chat": CHAT}), 0).lanes
        for enabled in (False, True)
    )
    assert alone == beside[1:]


def test_two_tenants_of_one_workload_share_no_arrivals_and_no_prefix():
    tenant = {"workload": {"name": "poisson", "prefix_len": 32, "num_prompts": 5}}
    plan = build_plan(MixConfig(tenants={"a": tenant, "b": tenant}), 0)
    builder = PromptBuilder(plan, None, True)
    assert len({tuple(builder.build(each, 0, [])[:32]) for each in plan.conversations}) == 2
    assert len({turn.at_s for turn in plan.turns()}) == 9
    described = PlanDescription.of(MixConfig(tenants={"a": tenant, "b": tenant}), 0, None).figures()
    assert described["ideal_prefix_reuse"] == pytest.approx(0.4)
    assert [(each["name"], each["requests"]) for each in described["tenants"]] == [("a", 5), ("b", 5)]


def test_the_mixs_stages_drive_tenants_without_a_load_and_set_the_others_length():
    stages = [{"duration_s": 3, "concurrency": 1}, {"duration_s": 7, "concurrency": 5, "name": "spike"}]
    tenants = {"chat": CHAT, "batch": {"workload": {"name": "poisson", "output_len": 1000}}}
    plan = build_plan(MixConfig(stages=stages, tenants=tenants), 0)
    chat, batch = plan.lanes
    assert (batch.user_steps(), chat.stages, plan.stages) == ([(0, 1), (3, 5)], (), batch.stages)
    assert 9 < chat.conversations[-1].turns[0].at_s < 10


def test_with_several_staged_tenants_a_stage_ends_where_any_of_theirs_does():
    def staged(*durations_s):
        return {
            "workload": {
                "name": "poisson",
                "stages": [{"duration_s": each, "rate": 1} for each in durations_s],
            }
        }

    plan = build_plan(MixConfig(tenants={"a": staged(2, 4), "b": staged(3, 3)}), 0)
    assert [(each.name, each.start_s, each.end_s) for each in plan.stages] == [
        ("1", 0, 2),
        ("2", 2, 3),
        ("3", 3, 6),
    ]


def test_sampling_and_slo_fall_back_on_the_runs_key_by_key():
    own = {
        "sampling": {"top_p": 0.5, "extra_body": {"priority": 1}},
        "slo": {"ttft_ms": 50},
        "headers": {"X": 7},
    }
    mix = MixConfig(tenants={"chat": CHAT | own, "batch": BATCH})
    run = SamplingConfig(temperature=0.7, extra_body={"user": "u"}, logit_bias={5: 1})
    settings = tenant_settings(mix, run)
    assert (settings["batch"].sampling, settings["chat"].headers) == (run, {"X": "7"})
    assert settings["chat"].sampling == SamplingConfig(
        temperature=0.7, top_p=0.5, extra_body={"user": "u", "priority": 1}, logit_bias={5: 1}
    )
    slo = SloConfig(ttft_ms=900, tpot_ms=30)
    assert tenant_slos(mix, slo) == {"chat": SloConfig(ttft_ms=50, tpot_ms=30), "batch": slo}


def test_a_mistake_names_its_tenant():
    with pytest.raises(UserError, match=r"tenants\.chat\.sampling: .*Did you mean temperature"):
        tenant_settings(MixConfig(tenants={"chat": CHAT | {"sampling": {"temprature": 1}}}), SamplingConfig())
    with pytest.raises(UserError, match=r"Tenant logs .*missing\.csv"):
        build_plan(MixConfig(tenants={"logs": {"workload": {"name": "trace", "path": "missing.csv"}}}), 0)


def test_two_tenants_that_replay_saved_files_share_no_prefix(write):
    turn = {"prompt": {"length": 32, "stream": 0, "blocks": [0], "block_size": 16}, "max_tokens": 1}
    path = write([{"llmbench_trace": 1, "endpoint": "completions"}, {"id": "a", "turns": [turn]}])
    tenant = {"workload": {"name": "trace", "path": path}}
    plan = build_plan(MixConfig(tenants={"a": tenant, "b": tenant}), 0)
    first, second = (PromptBuilder(plan, None, True).build(each, 0, []) for each in plan.conversations)
    assert first[:4] != second[:4]
