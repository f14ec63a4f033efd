from types import SimpleNamespace

from llmbench.config.compose import CommandLine, compose
from llmbench.config.workload import PoissonConfig
from llmbench.runner.preparation import JobPlanner
from llmbench.workloads.build import build_plan
from llmbench.workloads.variation import fresh


def test_a_plain_plan_keeps_the_hash_that_saved_runs_have():
    assert build_plan(PoissonConfig(), 0).digest()[:16] == "8b2baef5b6100413"


def test_images_batches_and_real_text_change_the_hash():
    variants = [{}, {"images": 1}, {"images": 2}, {"endpoint": "rerank"}, {"text": "spec_bench"}]
    assert len({build_plan(PoissonConfig(**each), 0).digest() for each in variants}) == len(variants)


def test_a_truncated_text_still_fits_when_a_paired_comparison_varies_it(write, tokenizer):
    dataset = [
        "workload=dataset",
        f"workload.path={write([{'prompt': 'word ' * 200}])}",
        "workload.output_len=10",
    ]
    line = CommandLine([*dataset, "workload.overflow=truncate", "verdict=paired", "seed=0,1"], multirun=True)
    engine = SimpleNamespace(
        model="m",
        tokenizer=tokenizer.name,
        vocab_size=None,
        adapters=[],
        max_request_tokens=100,
        max_input_tokens=None,
    )
    plan = JobPlanner().prepare(compose(line).jobs[0].config, engine, marks=True).plan
    text = next(fresh(plan, 1).turns()).prompt
    assert 85 <= tokenizer.count_prompt([{"role": "user", "content": text}]) <= 90
