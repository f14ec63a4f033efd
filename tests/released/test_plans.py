"""One config and seed give the plan that they gave in the release, so that saved results stay comparable."""

import json
from pathlib import Path

import pytest

from tests.commands import attached, llmbench

ROOT = Path(__file__).parents[2]
PINS = Path(__file__).with_name("plans.json")

TRACE = ["workload=trace", "workload.speedup=1000"]
SAMPLE = ["workload.path=traces/spec_bench_sample.jsonl", "workload.output_len=2"]
POISSON = ["workload=poisson", "workload.num_prompts=5", "workload.output_len=2"]
TENANTS = (
    "{chat:{workload:{name:dataset,path:traces/prompts.jsonl,rate:500,output_len:2}},"
    "batch:{workload:{name:poisson,concurrency:2,num_prompts:3,output_len:2}}}"
)
WORKLOADS = {
    "poisson": [*POISSON, "workload.rate=500"],
    "poisson with ranges, prefixes and bursts": [
        *POISSON,
        *["workload.rate=500", "workload.burstiness=0.5", "workload.input_len=[32,64]", "seed=3"],
        *["workload.prefix_len=16", "workload.num_prefixes=2"],
    ],
    "poisson in a closed loop": [*POISSON, "workload.concurrency=2", "workload.endpoint=chat"],
    "poisson in stages": [
        *["workload=poisson", "workload.output_len=2"],
        "workload.stages=[{duration_s:0.02,rate:100},{duration_s:0.02,rate:100,to_rate:300}]",
    ],
    "spec_bench": [
        "workload=spec_bench",
        *SAMPLE,
        "workload.category=[qa,writing]",
        "workload.num_prompts=4",
    ],
    "agent": [
        *["workload=agent", "workload.num_prompts=2", "workload.branches=2"],
        *["workload.tool_delay_s=0", "workload.output_len=2"],
    ],
    "dataset": ["workload=dataset", "workload.path=traces/prompts.jsonl", "workload.output_len=2"],
    "python": [
        "workload=python",
        "workload._target_=tests.released.test_plans.rivers",
        "workload.output_len=2",
    ],
    "mix": ["workload=mix", f"+workload.tenants={TENANTS}"],
    "bursts.csv": [*TRACE, "workload.path=traces/bursts.csv"],
    "bursts.csv, scaled and in laps": [
        *[*TRACE, "workload.path=traces/bursts.csv", "workload.num_prompts=4"],
        *["workload.length_scale=0.5", "workload.laps=2"],
    ],
    "shared_prefixes.jsonl": [*TRACE, "workload.path=traces/shared_prefixes.jsonl"],
    "saved_plan.jsonl": [*TRACE, "workload.path=traces/saved_plan.jsonl"],
    "recording": [*TRACE, "workload.path=tests/saved/0655691/recording.jsonl", "workload.stream=true"],
    "recording with text": [
        *[*TRACE, "workload.path=tests/saved/0655691/recording-text.jsonl", "workload.stream=true"]
    ],
}


def rivers():
    return [
        "Name a river.",
        [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name two."}],
    ]


def observe(workload, server, folder):
    """The plan's hash, its description and the conversations of its export."""
    export = folder / "export.jsonl"
    described = json.loads(llmbench("plan", *workload, "--json", "--export", export).out)
    run = llmbench(*attached(server), *workload, folder=folder / "run")
    assert run.status == 0, run.err
    prose = ("notes", "warnings", "exported_to", "location")
    return {
        "plan_hash": run.summary["plan_hash"],
        "described": {key: value for key, value in described.items() if key not in prose},
        "exported": [json.loads(line) for line in export.read_text().splitlines()[1:]],
    }


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_gives_the_plan_of_the_release(name, serve, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    pinned, now = json.loads(PINS.read_text())[name], observe(WORKLOADS[name], serve(), tmp_path)
    assert now["exported"] == pinned["exported"]
    assert now["plan_hash"] == pinned["plan_hash"]
    assert {key: now["described"][key] for key in pinned["described"]} == pinned["described"]
