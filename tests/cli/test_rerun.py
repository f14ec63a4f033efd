import json
import os

import pytest

from llmbench.config.compose import CommandLine, SavedRun, compose
from tests.commands import FEW, attached, llmbench
from tests.scripted import steady

pytestmark = pytest.mark.slow


def config_again(first, *changes, multirun=False):
    (job,) = compose(CommandLine(first.split())).jobs
    saved = SavedRun(job.saved_config(), job.command)
    return [each.config for each in compose(CommandLine(list(changes), multirun, saved=saved)).jobs]


@pytest.mark.parametrize(
    ("first", "change", "same_as"),
    [
        ("seed=3", "sampling=chat", None),
        ("sampling=penalties", "sampling=chat", None),
        ("sampling=chat sampling.top_k=4", "sampling=penalties", None),
        ("sampling.temperature=0.3", "sampling=greedy", "sampling=greedy"),
        ("engine.max_batch=2", "engine/speculative=ngram", None),
        ("engine/speculative=ngram", "engine/speculative=none", None),
        ("seed=3", "engine/lora=random", None),
        ("engine=vllm engine.url=http://127.0.0.1:1", "engine=sglang", None),
        ("engine=vllm engine/speculative=ngram engine.model=m", "engine=sglang", None),
        (
            "workload.num_prompts=3 workload.category=qa",
            "workload=poisson",
            "workload=poisson workload.num_prompts=3",
        ),
        ("slo.ttft_ms=5 workload=poisson", "search=concurrency", None),
        ("engine.max_batch=2", "experiment=capacity", None),
    ],
)
def test_an_option_applies_as_if_it_had_been_on_the_first_command_line(first, change, same_as):
    (expected,) = compose(CommandLine((same_as or f"{first} {change}").split())).jobs
    assert config_again(first, change) == [expected.config]


def test_options_can_be_swept_from_a_saved_run():
    configs = config_again("seed=3", "sampling=greedy,chat", "verdict=paired", multirun=True)
    assert [(each.seed, each.sampling.temperature, each.verdict.name) for each in configs] == [
        (3, 0, "paired"),
        (3, 0.7, "paired"),
    ]


def test_rerun_sets_the_same_environment_and_asks_again_for_its_secrets(serve, tmp_path):
    seen = []
    server = serve(
        pages={"/v1/models": lambda: seen.append(os.environ.get("MODE")) or '{"data": [{"id": "m"}]}'}
    )
    variables = ["+hydra.job.env_set.MODE='a b'", "+hydra.job.env_set.MY_TOKEN=hunter2pass"]
    first = llmbench(*attached(server), *FEW, *variables, folder=tmp_path / "a")
    assert (
        "give these again, as ++KEY=VALUE: hydra.job.env_set.MY_TOKEN" in llmbench("rerun", first.folder).err
    )
    seen.clear()
    assert llmbench("rerun", first.folder, variables[1], folder=tmp_path / "b").status == 0
    assert set(seen) == {"a b"}


def test_rerun_sends_the_same_plan_with_fresh_prompts_and_takes_changes(serve, tmp_path):
    server = serve()
    first = llmbench(
        *attached(server),
        *FEW,
        "seed=4",
        "+sampling.logit_bias.5=1",
        r"sampling.stop='\${x}'",
        folder=tmp_path / "a",
    )
    again = llmbench("rerun", first.folder, "sampling.top_k=3", folder=tmp_path / "b")
    assert again.summary["plan_hash"] == first.summary["plan_hash"]
    bodies = [
        json.dumps(call.body | {"cache_salt": 0, "top_k": 0, "prompt": call.prompt_tokens})
        for call in server.calls
    ]
    assert sorted(bodies[:6]) == sorted(bodies[6:])
    assert len({tuple(call.body["prompt"]) for call in server.calls}) == 12
    assert (server.calls[-1].body["top_k"], server.calls[-1].body["stop"]) == (3, ["${x}"])


def test_rerun_refuses_data_that_has_changed(serve, tmp_path):
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text('{"prompt": "one"}\n')
    llmbench(
        *attached(serve()),
        "workload=dataset",
        f"workload.path={prompts}",
        "workload.output_len=2",
        folder=tmp_path / "a",
    )
    prompts.write_text('{"prompt": "two"}\n')
    for changes in ([], ["workload.output_len=3"]):
        assert "no longer" in llmbench("rerun", tmp_path / "a", *changes, folder=tmp_path / "b").err


def test_rerun_of_a_mix_refuses_a_tenants_data_that_has_changed(serve, tmp_path):
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text('{"prompt": "one"}\n')
    tenants = (
        f"{{chat:{{workload:{{name:dataset,path:{prompts},rate:100,output_len:2}}}},"
        "batch:{workload:{name:poisson,concurrency:1,num_prompts:1,output_len:2}}}"
    )
    first = llmbench(
        *attached(serve()), "workload=mix", f"+workload.tenants={tenants}", folder=tmp_path / "a"
    )
    assert (first.status, llmbench("rerun", first.folder, folder=tmp_path / "b").status) == (0, 0)
    prompts.write_text('{"prompt": "two"}\n')
    assert "no longer" in llmbench("rerun", first.folder, folder=tmp_path / "c").err


def test_rerun_replays_the_saved_plan_when_the_data_file_is_gone(serve, tmp_path):
    server, prompts = serve(), tmp_path / "prompts.jsonl"
    prompts.write_text('{"prompt": "one"}\n')
    load = ["workload=dataset", f"workload.path={prompts}", "workload.output_len=2"]
    first = llmbench(*attached(server), *load, folder=tmp_path / "a")
    prompts.unlink()
    again = llmbench("rerun", first.folder, folder=tmp_path / "b")
    assert (again.status, again.summary["plan_hash"]) == (0, first.summary["plan_hash"]), again.err
    assert server.calls[1].body["messages"] == server.calls[0].body["messages"]


def test_rerun_takes_a_whole_sweep_and_a_job_of_a_paired_sweep_stays_paired(serve, tmp_path, short_blocks):
    old, new = serve(steady(0.01)), serve(steady(0.01))
    axes = ["-m", "verdict=paired", "verdict.budget_s=0.4", "answers.time_share=0", "sampling.top_k=1,2"]
    first = llmbench(*axes, *attached(old), *FEW, folder=tmp_path / "a")
    whole = llmbench("rerun", first.folder, f"engine.url={new.url}", folder=tmp_path / "b")
    assert (whole.status, {call.body["top_k"] for call in new.calls}) == (0, {1, 2}), whole.err
    servers = llmbench(
        "rerun", "-m", first.folder / "0", f"engine.url={old.url},{new.url}", folder=tmp_path / "c"
    )
    for result, key in ((whole, "sampling.top_k"), (servers, "engine.url")):
        saved = result.json("comparison.json")
        assert (list(saved["differing"]), saved["comparisons"][0]["design"]) == ([key], "paired")
