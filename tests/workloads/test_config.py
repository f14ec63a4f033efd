import dataclasses
import math

import pytest
from omegaconf import OmegaConf

from llmbench.config.workload import WORKLOADS
from llmbench.core.errors import UserError
from llmbench.core.paths import CONF_DIR


@pytest.mark.parametrize("name", WORKLOADS)
def test_each_yaml_file_repeats_its_schemas_defaults(name):
    files = (CONF_DIR / "workload_keys.yaml", CONF_DIR / "workload" / f"{name}.yaml")
    listed = OmegaConf.to_container(OmegaConf.merge(*map(OmegaConf.load, files)))
    defaults = OmegaConf.to_container(OmegaConf.structured(WORKLOADS[name]))
    del listed["defaults"], defaults["name"]
    assert listed == {key: defaults[key] for key in listed}


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("spec_bench", {"category": "summarisation"}, "Did you mean summarization.*Valid: writing.*mt_bench"),
        ("spec_bench", {"rate": math.nan}, "workload.rate must be above 0"),
        ("spec_bench", {"burstiness": 0}, "workload.burstiness"),
        ("spec_bench", {"concurrency": "many"}, "workload.concurrency must be a whole number"),
        ("spec_bench", {"output_len": 0}, "workload.output_len"),
        ("spec_bench", {"adapter_mix": "zipfian"}, "Did you mean zipf"),
        ("spec_bench", {"adapter_mix": {"a": -1}}, "workload.adapter_mix.a"),
        ("spec_bench", {"adapter_mix": {"a": 0}}, "a weight above 0"),
        ("poisson", {"input_len": [9, 3]}, r"\[low,high\]"),
        ("poisson", {"input_len": 10**9}, "workload.input_len"),
        ("poisson", {"input_len": [8, 99], "prefix_len": 9}, r"\[0, 8\]"),
        ("poisson", {"num_prompts": 0}, "no end"),
        ("poisson", {"num_prompts": 10**9}, "workload.num_prompts"),
        ("trace", {"path": "a.csv", "source": "bailian_a"}, "not both"),
        ("trace", {"time_unit": "minutes"}, "Valid: s, ms, us, ns"),
        ("trace", {"speedup": 0}, "workload.speedup"),
        ("dataset", {}, "needs workload.path"),
        ("python", {}, "needs workload._target_"),
        (
            "poisson",
            {"stages": [{"duration_s": 1, "rat": 2}]},
            "stage 1: rat is not a key. Did you mean rate",
        ),
        ("poisson", {"stages": [{"rate": 2}]}, "stage 1.*duration_s"),
        ("poisson", {"stages": [{"duration_s": 1}]}, "either rate or concurrency"),
        ("poisson", {"stages": [{"duration_s": 1, "concurrency": 2, "to_rate": 3}]}, "to_rate ends a ramp"),
        ("poisson", {"stages": [{"duration_s": 1, "rate": 0}]}, "sends nothing"),
        ("poisson", {"stages": [{"duration_s": 1, "rate": 1, "name": "a.b"}]}, "can't name"),
        ("poisson", {"stages": [{"duration_s": 1, "rate": 1}], "rate": 2}, "workload.rate must be null"),
        (
            "poisson",
            {"stages": [{"duration_s": 1, "rate": 1}, {"duration_s": 1, "concurrency": 1}]},
            "must all set a rate",
        ),
        ("poisson", {"cancel_share": 0.1}, "set workload.cancel_after_s"),
        ("poisson", {"image_size": [1, 2, 3]}, "workload.image_size"),
        ("agent", {"branches": 2, "steps": 2}, "steps must be 3 or more"),
        ("agent", {"tool_delay_s": [2, 1]}, "workload.tool_delay_s"),
        ("mix", {}, "needs an enabled tenant"),
        (
            "mix",
            {"tenants": {"a": {"workload": {"name": "poison"}}}},
            "a.workload.name.*Did you mean poisson",
        ),
        (
            "mix",
            {"tenants": {"a": {"workload": {"name": "poisson", "rate": -1}}}},
            "tenants.a.workload: .*rate",
        ),
        ("mix", {"tenants": {"a": {"workload": {"name": "poisson"}, "header": {}}}}, "Did you mean headers"),
        ("mix", {"rate": 2, "tenants": {"a": {"workload": {"name": "poisson", "rate": 1}}}}, "no effect"),
    ],
)
def test_a_mistake_names_its_key_and_what_is_allowed(name, values, message):
    with pytest.raises(UserError, match=message):
        WORKLOADS[name](**values)


@pytest.mark.parametrize("name", ["spec_bench", "poisson", "trace", "dataset", "agent"])
def test_a_search_can_replace_the_rate_or_the_concurrency_of_any_workload(name):
    from llmbench.core.paths import TRACES_DIR
    from llmbench.workloads.build import build_plan

    workload = WORKLOADS[name](**({"path": str(TRACES_DIR / "prompts.jsonl")} if name == "dataset" else {}))
    slow, fast = (build_plan(dataclasses.replace(workload, rate=rate), 0) for rate in (1.0, 4.0))
    capped = build_plan(dataclasses.replace(workload, concurrency=3), 0)
    assert slow.conversations[-1].turns[0].at_s == pytest.approx(4 * fast.conversations[-1].turns[0].at_s)
    assert (fast.lanes[0].concurrency, capped.lanes[0].concurrency) == (None, 3)
    assert slow.digest() == fast.digest() == capped.digest()
