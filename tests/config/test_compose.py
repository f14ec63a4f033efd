import os
import subprocess
import sys
from dataclasses import asdict

import pytest

from llmbench.config.compose import CommandLine, compose
from llmbench.config.run import RunConfig
from llmbench.config.workload import WORKLOADS
from llmbench.paths import CONF_DIR
from tests.commands import finish, llmbench, start


def config_of(*overrides, **flags):
    (job,) = compose(CommandLine(list(overrides), **flags)).jobs
    return job.config


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("sampling.frequency_penalty=2.5", ["sampling.frequency_penalty", "[-2, 2]"]),
        ("sampling.presence_penalty=-3", ["sampling.presence_penalty", "[-2, 2]"]),
        ("sampling.repetition_penalty=0", ["sampling.repetition_penalty", "above 0"]),
        ("sampling.temperature=nan", ["sampling.temperature", "nan"]),
        ("sampling.top_k=many", ["sampling.top_k", "Integer"]),
        ("workload.category=poetry", ["workload.category", "summarization", "mt_bench"]),
        ("sampling.frequncy_penalty=1", ["sampling.frequncy_penalty", "mean sampling.frequency_penalty"]),
        ("+sampling.frequncy_penalty=1", ["sampling.frequncy_penalty", "mean sampling.frequency_penalty"]),
        ("++engine.lora.rnk=3", ["engine.lora.rnk", "mean engine.lora.rank"]),
        ("+sed=1", ["sed", "mean seed"]),
        ("+seed=1", ["seed", "drop the +"]),
        ("workload=poison", ["poison", "mean poisson"]),
        ("workload.speedup=4", ["workload.speedup", "workload=trace"]),
        ("engine.speculative=ngram", ["engine/speculative=ngram"]),
        ("engine/speculativ=ngram", ["mean engine/speculative"]),
        ("engine/speculative=eagle3", ["eagle3", "external"]),
        ("sampling.logit_bias.260=-100", ["+sampling.logit_bias.260=-100"]),
        ("+sampling.logit_bias.260=101", ["sampling.logit_bias.260", "[-100, 100]"]),
        ("+sampling.logit_bias.the=1", ["'the' is no id"]),
        ("+sampling.logit_bias.99999=1", ["99999", "0 to 49151"]),
        (
            "+sampling.extra_args.ignore_eos=true",
            ["sampling.extra_args.ignore_eos", "set sampling.ignore_eos"],
        ),
        ("+sampling.extra_body.max_tokens=3", ["sampling.extra_body.max_tokens", "workload.output_len"]),
        ("engine=llamacpp engine.model=m.gguf sampling.min_tokens=3", ["sampling.min_tokens"]),
        ("workload=trace workload.path=missing.csv", ["missing.csv"]),
        ("search=rate", ["slo.ttft_ms"]),
        ("seed=1,2", ["seed", "-m"]),
        ("-m sampling.frequency_penalty=0,3", ["[-2, 2]", "in the job sampling.frequency_penalty=3"]),
        ("-m seed=range(0,1000000000)", ["10,000 jobs"]),
        ("-m seed=0,1 hydra/launcher=joblib", ["one at a time"]),
        ("-m seed=0,1 hydra.sweep.subdir=x", ["hydra.sweep.subdir"]),
        ("engine.model=a(b", ["engine.model", "quotes"]),
        ("comapre a b", ["mean compare"]),
        ("report nowhere", ["nowhere", "folder"]),
        ("--config-dir nowhere", ["nowhere"]),
        ("--config-name nothing", ["nothing"]),
    ],
)
def test_a_mistake_is_refused_in_a_line_or_two_before_anything_starts(
    arguments, expected, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    result = llmbench(*arguments.split())
    assert result.status == 2
    assert len(result.err.splitlines()) <= 2
    assert [part for part in expected if part not in result.err] == []
    assert list(tmp_path.iterdir()) == []


def test_the_first_download_of_a_tokenizer_adds_no_lines_to_a_refusal(tmp_path):
    empty_cache = os.environ | {"HF_HUB_CACHE": str(tmp_path)}
    result = finish(start("+sampling.logit_bias.99999=1", env=empty_cache))
    assert list(tmp_path.rglob("tokenizer.json"))
    assert result.err.splitlines()[-1].endswith("0 to 49151")
    assert "%" not in result.err


@pytest.mark.parametrize("argument", ["--help", "sampling.frequency_penalty=3"])
def test_help_and_mistakes_import_nothing_heavy(argument):
    code = f"import sys; from llmbench.cli.entry import execute; execute([{argument!r}]); print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "hydra" in modules
    assert {"torch", "mlflow", "transformers", "matplotlib", "scipy", "aiohttp"}.isdisjoint(modules)


def test_help_lists_the_groups_and_examples():
    text = llmbench("--help").out
    assert "  engine/speculative: draft, eagle, eagle3, mtp, ngram, none" in text
    assert "llmbench -m repeat=0,1,2" in text
    assert "schema" not in text


@pytest.mark.parametrize("name", ["spec_bench", "poisson", "trace"])
def test_the_yaml_files_repeat_the_schemas_defaults(name):
    config = config_of(f"workload={name}")
    assert asdict(config) == asdict(RunConfig(type(config.engine)(), WORKLOADS[name]()))


@pytest.mark.parametrize(
    "path", sorted(CONF_DIR.glob("[esw]*/**/*.yaml")), ids=lambda path: f"{path.parent.name}/{path.stem}"
)
def test_every_option_composes(path):
    group = path.parent.relative_to(CONF_DIR).as_posix()
    needs = {
        "engine": ["engine.url=http://127.0.0.1:1"],
        "engine/gpu": ["engine=vllm"],
        "engine/lora": ["+engine.lora.adapters.a=folder"],
        "engine/speculative": ["engine=vllm", "engine.speculative.model=head"],
        "search": ["slo.ttft_ms=1"],
        "workload": ["workload.path=file"] if path.stem == "dataset" else [],
    }
    jobs = compose(CommandLine([f"{group}={path.stem}", *needs.get(group, [])])).jobs
    assert f"{group}={path.stem}" in jobs[0].command


def test_a_bias_takes_ids_as_text_or_numbers_and_the_last_wins():
    bias = config_of("+sampling.logit_bias={260:-100,7:1}", "+sampling.logit_bias.260=5").sampling.logit_bias
    assert bias == {260: 5, 7: 1}


def test_repeat_listed_first_interleaves_the_variants():
    sweep = compose(CommandLine(["repeat=0,1", "seed=3", "engine/speculative=none,ngram"], multirun=True))
    assert [(job.config.repeat, job.config.engine.speculative.method) for job in sweep.jobs] == [
        *((0, "none"), (0, "ngram"), (1, "none"), (1, "ngram"))
    ]
    assert (sweep.swept, sweep.jobs[1].name) == (
        ["repeat", "engine/speculative"],
        "repeat=0 engine/speculative=ngram",
    )
    assert sweep.folder.parts[0] == "outputs"


def test_a_users_folder_adds_experiments_and_the_command_line_wins(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text(
        "# @package _global_\ndefaults:\n  - override /workload: poisson\nworkload: {rate: 7}\nseed: 5\n"
        "hydra: {mode: MULTIRUN, sweeper: {params: {repeat: '0,1', sampling.top_k: '1,2'}}}\n"
    )
    sweep = compose(CommandLine(["experiment=mine", "seed=6", "sampling.top_k=9"], config_dir=str(tmp_path)))
    assert [(job.config.workload.rate, job.config.seed, job.config.sampling.top_k) for job in sweep.jobs] == [
        (7, 6, 9)
    ] * 2
    (tmp_path / "top.yaml").write_text("defaults: [config, _self_]\nseed: 8\n")
    assert config_of(config_dir=str(tmp_path), config_name="top").seed == 8


def test_a_misspelt_key_in_a_users_file_is_refused(tmp_path):
    (tmp_path / "top.yaml").write_text("defaults: [config, _self_]\nsampling: {temprature: 1}\n")
    assert "mean sampling.temperature" in llmbench("--config-dir", tmp_path, "--config-name", "top").err
