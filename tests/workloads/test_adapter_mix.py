from collections import Counter

import pytest
from msgspec.structs import replace
from scipy import stats

from llmbench.config.workload import DatasetConfig, PoissonConfig
from llmbench.core.errors import UserError
from llmbench.core.plan import Plan
from llmbench.workloads.build import build_plan, warmup_plan
from llmbench.workloads.fitting import assign_adapters


def mixed(workload, adapters=("a", "b", "c")):
    return assign_adapters(build_plan(workload, 0).lanes[0], workload, adapters, 0)


def names(plan):
    return [each.adapter for each in plan.conversations]


def test_the_default_is_round_robin_and_a_base_share_is_exact():
    assert names(mixed(PoissonConfig(num_prompts=4))) == ["a", "b", "c", "a"]
    counts = Counter(names(mixed(PoissonConfig(num_prompts=40, base_share=0.25))))
    assert counts == dict.fromkeys([None, "a", "b", "c"], 10)


@pytest.mark.parametrize(
    ("values", "shares"),
    [
        ({"adapter_mix": "uniform"}, {"a": 1 / 3, "b": 1 / 3, "c": 1 / 3}),
        ({"adapter_mix": "zipf"}, {"a": 6 / 11, "b": 3 / 11, "c": 2 / 11}),
        ({"adapter_mix": "zipf", "zipf_exponent": 2}, {"a": 36 / 49, "b": 9 / 49, "c": 4 / 49}),
        ({"adapter_mix": "uniform", "base_share": 0.4}, {"a": 0.2, "b": 0.2, "c": 0.2, None: 0.4}),
        ({"adapter_mix": {"b": 3, "base": 1}}, {"b": 0.75, None: 0.25}),
    ],
)
def test_drawn_mixes_have_their_shares(values, shares):
    counts = Counter(names(mixed(PoissonConfig(num_prompts=4000, **values))))
    assert counts.keys() == shares.keys()
    assert (
        stats.chisquare([counts[name] for name in shares], [4000 * each for each in shares.values()]).pvalue
        > 0.01
    )


def test_the_baseline_of_a_sweep_has_the_same_plan_on_the_base_model():
    without, base_only = (
        mixed(PoissonConfig(adapter_mix="zipf"), []),
        mixed(PoissonConfig(adapter_mix="base")),
    )
    assert set(names(without)) == set(names(base_only)) == {None}
    assert Plan.of(without).digest() == Plan.of(mixed(PoissonConfig(adapter_mix="zipf"))).digest()


def test_a_rows_own_adapter_wins_and_an_unknown_one_is_refused(write):
    workload = DatasetConfig(path=write("prompt,adapter\nQ,c\nQ,\nQ,base\nQ,\n"))
    assert names(mixed(workload)) == ["c", "a", None, "b"]
    with pytest.raises(UserError, match=r"lacks: c\. It has a, b"):
        mixed(workload, ["a", "b"])
    with pytest.raises(UserError, match="Valid: a, b, c, base"):
        mixed(PoissonConfig(adapter_mix={"d": 1}))


def test_warm_up_cycles_over_the_plans_adapters():
    assert names(warmup_plan(Plan.of(mixed(PoissonConfig(base_share=0.3))), 5)) == ["a", None, "b", "c", "a"]


def test_a_logged_model_is_an_adapter_if_the_engine_has_it_and_otherwise_the_base_model():
    plan = build_plan(PoissonConfig(num_prompts=3), 0)
    rows = (
        replace(each, model=name) for each, name in zip(plan.conversations, ("b", "big", "b"), strict=True)
    )
    logged = replace(plan.lanes[0], conversations=tuple(rows))
    assert names(assign_adapters(logged, PoissonConfig(), ("a", "b"), 0)) == ["b", None, "b"]


def test_a_chosen_mix_applies_to_a_log_that_names_no_adapter():
    plan = build_plan(PoissonConfig(num_prompts=3), 0)
    logged = replace(
        plan.lanes[0], conversations=tuple(replace(each, model="big") for each in plan.conversations)
    )
    assert names(assign_adapters(logged, PoissonConfig(adapter_mix={"b": 1}), ("a", "b"), 0)) == ["b"] * 3
    by_default = assign_adapters(logged, PoissonConfig(), ("a", "b"), 0)
    assert names(by_default) == [None] * 3
    assert "all go to the base model" in by_default.source.notes[-1]
