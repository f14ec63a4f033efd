import os
import subprocess
import sys
from dataclasses import asdict

import pytest

from llmbench.config.compose import CommandLine, compose
from llmbench.config.run import RunConfig
from llmbench.config.workload import WORKLOADS
from llmbench.core.errors import UserError
from llmbench.core.paths import CONF_DIR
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
        ("hydra.job.chdir=true", ["hydra.job.chdir cannot be changed"]),
        ("hydra.job.env_copy=[NO_SUCH]", ["hydra.job.env_copy", "NO_SUCH"]),
        ("hydra.verbose=true", ["hydra.verbose cannot be changed"]),
        ("hydra.output_subdir=mine", ["hydra.output_subdir cannot be changed"]),
        ("hydra.job_logging.root.level=DEBUG", ["hydra.job_logging cannot be changed"]),
        ("+hydra.callbacks.a._target_=no.Such", ["hydra.callbacks.a", "no.Such"]),
        ("-m hydra/sweeper=nosuch", ["nosuch", "pip install"]),
        ("-m seed=interval(0,9)", ["seed", "hydra/sweeper=optuna"]),
        ("objective=capacity", ["objective", "hydra/sweeper"]),
        ("verdict=paired", ["two or more variants"]),
        ("-m verdict=paired seed=0,1 verdict.margin_pct=1,2", ["only one value"]),
        ("engine.lora.count=8", ["engine.lora.count", "engine/lora=random"]),
        ("engine/lora=none engine.lora.count=4", ["engine.lora.count", "engine/lora=random"]),
        ("experiment=adapter_count engine/lora=none", ["engine.lora.count", "engine/lora=random"]),
        ("engine/lora=random +engine.lora.adapters.a=folder", ["engine/lora=adapters"]),
        ("-m engine.speculative.num_tokens=2,3", ["num_tokens has no effect"]),
        ("engine/speculative=ngram engine.speculative.model=m", ["engine/speculative=draft"]),
        ("search.start=4", ["search.start", "search=rate"]),
        ("-m seed=0,1 verdict.budget_s=9", ["verdict=paired"]),
        ("workload.zipf_exponent=2", ["adapter_mix=zipf"]),
        ("sampling.random_bias_value=5", ["random_bias_count"]),
        ("--nosuch", ["--nosuch"]),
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


@pytest.mark.slow
def test_the_first_download_of_a_tokenizer_adds_no_lines_to_a_refusal(tmp_path):
    empty_cache = os.environ | {"HF_HUB_CACHE": str(tmp_path)}
    result = finish(start("+sampling.logit_bias.99999=1", env=empty_cache))
    assert list(tmp_path.rglob("tokenizer.json"))
    assert result.err.splitlines()[-1].endswith("0 to 49151")
    assert "%" not in result.err


@pytest.mark.slow
@pytest.mark.parametrize("argument", ["--help", "sampling.frequency_penalty=3"])
def test_help_and_mistakes_import_nothing_heavy(argument):
    code = f"import sys; from llmbench.cli.entry import execute; execute([{argument!r}]); print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "hydra" in modules
    assert {"torch", "mlflow", "transformers", "matplotlib", "pandas", "aiohttp"}.isdisjoint(modules)


def test_help_lists_the_groups_and_examples():
    text = llmbench("--help").out
    assert "  engine/speculative: draft, eagle, eagle3, mtp, ngram, none" in text
    assert "llmbench -m repeat=0,1,2" in text
    assert "workload_schema" not in text


@pytest.mark.parametrize("name", ["spec_bench", "poisson", "trace"])
def test_the_yaml_files_repeat_the_schemas_defaults(name):
    config = config_of(f"workload={name}")
    assert asdict(config) == asdict(RunConfig(type(config.engine)(), WORKLOADS[name]()))


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", sorted(CONF_DIR.glob("[esw]*/**/*.yaml")), ids=lambda path: f"{path.parent.name}/{path.stem}"
)
def test_every_option_composes(path):
    group = path.parent.relative_to(CONF_DIR).as_posix()
    needs = {
        "engine": ["engine.url=http://127.0.0.1:1"],
        "engine/gpu": ["engine=vllm"],
        "engine/lora": ["+engine.lora.adapters.a=folder"] * (path.stem == "adapters"),
        "engine/speculative": ["engine=vllm"]
        + ["engine.speculative.model=head"] * path.stem.startswith(("draft", "eagle")),
        "search": ["slo.ttft_ms=1"],
        "workload": {
            "dataset": ["workload.path=file"],
            "mix": ["+workload.tenants.a.workload={name:poisson}"],
            "python": ["workload._target_=a.b"],
        }.get(path.stem, []),
    }
    if path.stem in ("predicted", "replicas"):
        needs[group] = ["engine=predicted", "engine.profile=file.json", "slo.ttft_ms=1"]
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


def test_a_key_in_a_users_file_needs_its_option_too(tmp_path):
    (tmp_path / "top.yaml").write_text("defaults: [config, _self_]\nengine: {lora: {count: 8}}\n")
    flags = {"config_dir": str(tmp_path), "config_name": "top"}
    with pytest.raises(UserError, match="engine/lora=random"):
        config_of(**flags)
    assert config_of("engine/lora=none", **flags).engine.lora.names == []


def test_none_can_be_swept_beside_an_option_with_keys_and_each_command_runs_alone():
    jobs = compose(CommandLine(["engine/lora=none,random", "engine.lora.count=8"], multirun=True)).jobs
    assert [len(job.config.engine.lora.names) for job in jobs] == [0, 8]
    assert [len(config_of(*job.command).engine.lora.names) for job in jobs] == [0, 8]


@pytest.mark.parametrize(
    ("typed", "jobs", "verdict"),
    [
        ([], 2, "paired"),
        (["repeat=0,1"], 4, "none"),
        (["repeat=0"], 2, "none"),
        (["sampling.top_k=1"], 3, "none"),
        (["verdict=none"], 6, "none"),
    ],
)
def test_a_paired_study_makes_whole_runs_when_the_command_line_asks_for_them(tmp_path, typed, jobs, verdict):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text(
        "# @package _global_\ndefaults: [{override /verdict: paired}]\nverdict: {budget_s: 9}\n"
        "hydra: {mode: MULTIRUN, sweeper: {params: {repeat: range(3), sampling.top_k: '1,2'}}}\n"
    )
    sweep = compose(CommandLine(["experiment=mine", *typed], config_dir=str(tmp_path)))
    assert [job.config.verdict.name for job in sweep.jobs] == [verdict] * jobs


def test_a_variants_command_runs_alone_and_shows_its_url_plainly():
    swept = ["engine=vllm", "engine.url=http://127.0.0.1:1,http://127.0.0.1:2", "verdict=paired"]
    second = compose(CommandLine(swept, multirun=True)).jobs[1]
    assert second.name == "engine.url=http://127.0.0.1:2"
    assert config_of(*second.command).engine.url == "http://127.0.0.1:2"


def test_a_users_workload_can_be_a_bare_target(tmp_path):
    (tmp_path / "workload").mkdir()
    (tmp_path / "workload/mine.yaml").write_text("_target_: mine.make\nsize: ${seed}\nrate: 3\n")
    workload = config_of("workload=mine", "seed=5", config_dir=str(tmp_path)).workload
    assert (workload.name, workload._target_, workload.args, workload.rate) == (
        "python",
        "mine.make",
        {"size": 5},
        3,
    )


@pytest.mark.parametrize(
    "arguments",
    [
        "+client.headers.Authorization=Bearer|hunter2pass",
        "+client.headers.Authorization=Bearer hunter2pass(",
        "+client.headers.Authorization=Basic|hunter2pass=",
        "+client.headers.Authorization=Basic|hunter2pass==|seed=1",
        "+client.headers.Authorization=Bearer|-hunter2pass",
        "+client.headers.Authorization:hunter2pass",
        "+client.headers.A=[hunter2pass]",
        "+client.headers.A={a:hunter2pass}",
        "+client.headers.A=${hunter2pass}",
        "+client.headers.A=hunter2pass,b",
        "+client.header.A=hunter2pass",
        "+clent.headers.A=hunter2pass(",
        "client.headers=hunter2pass",
        "client.headers.A=hunter2pass",
        "client=hunter2pass",
        "~client.headers.A=hunter2pass",
        "engine.api_key=hunter2pass",
        "engine.api_key_env=sk-hunter2pass",
        "engine.env.A=hunter2pass",
        "engine.env=[hunter2pass]",
        "engine.url=http://me:hunter2pass@127.0.0.1/?a=b",
        "engine.args=--api-key|hunter2pass",
        "engine.args=[--api-key,hunter2pass",
        "mlflow.tracking_uri=[http://hunter2pass]",
        "hydra.job.env_set.A=hunter2pass",
        "--api-key|hunter2pass",
        "--api-key=hunter2pass",
        "--cfg|hunter2pass",
        "Authorization: Bearer hunter2pass",
        "report|run|--api-key|hunter2pass",
        "rerun|+client.headers.A=hunter2pass",
        "plan|+client.headers.Authorization=Bearer|hunter2pass",
    ],
)
def test_no_mistake_shows_a_secret(arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = llmbench(*arguments.split("|"))
    assert result.status == 2
    assert "hunter2" not in result.out + result.err
