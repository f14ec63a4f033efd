"""Hydra's own features: callbacks, the job's environment, ${hydra:...}, --cfg, --info and tab completion."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hydra import compose as hydra_compose
from hydra import initialize_config_dir
from hydra.core.utils import JobStatus

from llmbench.config.compose import CommandLine, compose
from tests.commands import FEW, attached, llmbench
from tests.scripted import steady

SECRET = "hunter2pass"
LISTENER = """
import os

events = []


class Listener:
    def __getattr__(self, event):
        return lambda config, **given: events.append((event, config, given, os.environ.get("VARIANT")))


class Faulty:
    def on_job_start(self, **_):
        raise RuntimeError("my own fault")
"""


@pytest.fixture
def events(tmp_path, monkeypatch):
    """What a callback in the user's working directory hears."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "listening", raising=False)
    Path("listening.py").write_text(LISTENER)
    return lambda: sys.modules["listening"].events


def test_callbacks_hear_a_run_and_get_its_summary(serve, events, tmp_path):
    callback = "+hydra.callbacks.mine._target_=listening.Listener"
    result = llmbench(*attached(serve()), *FEW, callback, folder=tmp_path / "run")
    assert [each[0] for each in events()] == ["on_run_start", "on_job_start", "on_job_end", "on_run_end"]
    _, config, given, _ = events()[2]
    assert (config.hydra.runtime.output_dir, config.workload.num_prompts) == (str(result.folder), 6)
    assert given["job_return"].return_value == result.summary


def test_callbacks_hear_each_job_of_a_sweep_in_its_environment_even_if_it_fails(serve, events, tmp_path):
    llmbench(
        "-m",
        *attached(serve()),
        *FEW,
        "workload.adapter_mix={nosuch:1},base",
        "+hydra.callbacks.mine._target_=listening.Listener",
        "+hydra.job.env_set.VARIANT=job${hydra.job.num}",
        folder=tmp_path / "sweep",
    )
    assert [(event, variable) for event, _, _, variable in events()] == [
        ("on_multirun_start", None),
        *((event, f"job{number}") for number in (0, 1) for event in ("on_job_start", "on_job_end")),
        ("on_multirun_end", None),
    ]
    ended = [given["job_return"].status for event, _, given, _ in events() if event == "on_job_end"]
    assert ended == [JobStatus.FAILED, JobStatus.COMPLETED]
    assert "VARIANT" not in os.environ


def test_a_callback_that_raises_costs_only_a_warning(serve, events, tmp_path):
    with pytest.warns(UserWarning, match="Faulty.on_job_start raised RuntimeError: my own fault"):
        result = llmbench(*attached(serve()), *FEW, "+hydra.callbacks.a._target_=listening.Faulty")
    assert result.status == 0


def test_env_set_supplies_the_key_and_a_callback_that_saves_its_config_saves_no_secret(serve, tmp_path):
    server = serve(steady())
    result = llmbench(
        *attached(server),
        *FEW,
        f"+hydra.job.env_set.MY_KEY={SECRET}",
        "engine.api_key_env=MY_KEY",
        f"+client.headers.X-Team={SECRET}2",
        "+hydra.callbacks.save._target_=hydra.experimental.callbacks.PickleJobInfoCallback",
        folder=tmp_path,
    )
    headers = {name.lower(): value for name, value in server.calls[0].headers.items()}
    assert (headers["authorization"], headers["x-team"]) == (f"Bearer {SECRET}", f"{SECRET}2")
    assert pickle.loads((tmp_path / ".hydra/config.pickle").read_bytes()).workload.num_prompts == 6
    assert (tmp_path / ".hydra/job_return.pickle").exists()
    saved = [path for path in tmp_path.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]
    assert (saved, SECRET in result.out + result.err) == ([], False)


def test_the_hydra_resolver_knows_each_job(tmp_path):
    overrides = [
        "workload=poisson,trace",
        "mlflow.experiment='${hydra:runtime.choices.workload} in ${hydra:runtime.output_dir}'",
        "seed=${hydra:job.num}",
        f"hydra.sweep.dir={tmp_path}/${{hydra:job.name}}",
    ]
    jobs = compose(CommandLine(overrides, multirun=True)).jobs
    assert [(job.config.mlflow.experiment, job.config.seed) for job in jobs] == [
        (f"poisson in {tmp_path}/llmbench/0", 0),
        (f"trace in {tmp_path}/llmbench/1", 1),
    ]


def test_a_folder_named_after_the_overrides_holds_no_secret():
    overrides = ["seed=2", f"+client.headers.A={SECRET}", "hydra.run.dir=${hydra.job.override_dirname}"]
    assert compose(CommandLine(overrides)).folder.name == "+client.headers.A=***,seed=2"


def test_settings_that_ask_for_what_llmbench_does_anyway_are_accepted():
    quiet = [
        "hydra/job_logging=disabled",
        "hydra/hydra_logging=none",
        "hydra.output_subdir=null",
        "hydra.job.chdir=false",
    ]
    assert compose(CommandLine(quiet)).jobs


def test_a_callers_own_hydra_goes_on_working(tmp_path):
    (tmp_path / "theirs.yaml").write_text("size: 3")
    with initialize_config_dir(str(tmp_path), job_name="theirs", version_base="1.3"):
        assert compose(CommandLine(["seed=4"])).jobs[0].config.seed == 4
        config = hydra_compose("theirs", return_hydra_config=True)
    assert (config.size, config.hydra.job.name) == (3, "theirs")


def test_cfg_prints_the_part_asked_for():
    assert (
        yaml.safe_load(llmbench("sampling=chat", "--cfg", "job", "-p", "sampling").out)["temperature"] == 0.7
    )
    text = llmbench(f"+client.headers.A={SECRET}", f"+hydra.job.env_set.A_TOKEN={SECRET}", "--cfg", "all").out
    assert (yaml.safe_load(text)["hydra"]["job"]["name"], yaml.safe_load(text)["seed"]) == ("llmbench", 0)
    assert SECRET not in text


@pytest.mark.parametrize(
    ("topic", "expected"),
    [
        (["defaults"], "engine/speculative/ngram "),
        (["defaults-tree"], "\n    engine/speculative/ngram\n"),
        (["searchpath"], "pkg://hydra.conf"),
        (["plugins"], "BashCompletion"),
        (["config"], "method: ngram"),
        ([], "Defaults Tree"),
    ],
)
def test_info_describes_the_composition(topic, expected):
    result = llmbench("--info", *topic, "engine/speculative=ngram", f"+client.headers.A={SECRET}")
    assert (result.status, expected in result.out, SECRET in result.out) == (0, True, False), result.out


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("engine/speculative=ea", ["engine/speculative=eagle", "engine/speculative=eagle3"]),
        ("-m seed=0,1 sampling.freq", ["sampling.frequency_penalty="]),
        ("plan workload=trace workload.speedu", ["workload.speedup="]),
        ("work", ["workload.", "workload="]),
        ("comp", ["compare"]),
        ("report out", []),
        ("seed=( wor", []),
    ],
)
def test_tab_completes_verbs_options_and_keys(typed, expected, monkeypatch):
    monkeypatch.setenv("COMP_LINE", f"llmbench {typed}")
    result = llmbench("-sc", "query=bash")
    assert (result.out.split(), result.err) == (expected, "")


@pytest.mark.slow
def test_completion_installs_into_bash(tmp_path):
    program = tmp_path / "llmbench"
    program.write_text(f"#!{sys.executable}\nfrom llmbench.cli import main\nmain()\n")
    program.chmod(0o755)
    script = """
        eval "$(llmbench -sc install=bash)"
        COMP_LINE='llmbench workload=po' COMP_CWORD=1 $(complete -p llmbench | grep -o 'hydra_[a-z_]*')
        echo "${COMPREPLY[@]}"
    """
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHONPATH": str(Path(__file__).parents[2])}
    assert (
        subprocess.check_output(["bash", "-c", script], env=os.environ | variables, text=True)
        == "workload=poisson\n"
    )
