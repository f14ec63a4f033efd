import json
import signal
import subprocess
import sys
import time

import psutil
import pytest

from llmbench.config.engine import EngineConfig, GpuConfig, LoraConfig, SpeculativeConfig
from llmbench.config.sampling import SamplingConfig
from llmbench.core.errors import UserError
from llmbench.engines.engine import configured_for
from llmbench.engines.support import check_support

OWNER = """
import json, pathlib, signal, sys, time
from llmbench.config.client import ClientConfig
from llmbench.config.engine import EngineConfig
from llmbench.engines.engine import open_engine
signal.signal(signal.SIGINT, signal.default_int_handler)
with open_engine(EngineConfig("vllm", command=json.loads(sys.argv[1])), ClientConfig(), pathlib.Path(sys.argv[2])):
    print("ready", flush=True)
    time.sleep(600)
"""
# One child stays in the engine's process group, and one leaves it.
FAMILY = """
import runpy, subprocess, sys
children = [subprocess.Popen(["sleep", "600"], start_new_session=leaves) for leaves in (False, True)]
runpy.run_path(sys.argv[1], run_name="__main__")
"""


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def survivors(processes):
    deadline = time.monotonic() + 30
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    alive = [process for process in processes if is_alive(process)]
    for process in alive:
        process.kill()
    return alive


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_engine_process_outlives_llmbench(toy_command, tmp_path, ending):
    command = json.dumps([sys.executable, "-c", FAMILY, toy_command[1]])
    arguments = [sys.executable, "-c", OWNER, command, tmp_path / "engine.log"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as owner:
        assert owner.stdout.readline() == b"ready\n"
        family = psutil.Process(owner.pid).children(recursive=True)
        owner.send_signal(ending)
    assert len(family) == 4  # the watchdog, the engine and its two children
    assert survivors(family) == []


def test_an_engine_that_ignores_sigterm_is_killed(opened, stack, toy_command, monkeypatch):
    monkeypatch.setattr("llmbench.engines.process.STOP_GRACE_S", 0.2)
    engine = opened(command=["sh", "-c", 'trap "" TERM; "$@"; sleep 600', "sh", *toy_command])
    shell = psutil.Process(engine.process.pid)
    family = [shell, *shell.children()]
    stack.close()
    assert survivors(family) == []


def test_a_launch_gets_its_environment_and_the_users_flags_last(opened, toy_command, tmp_path):
    args = ["--api-key", "dummy-secret"]
    engine = opened(command=toy_command, args=args, env={"MINE": "1"}, gpu=GpuConfig(devices=[3]))
    wanted = {"MINE": "1", "CUDA_VISIBLE_DEVICES": "3", "VLLM_NO_USAGE_STATS": "1"}
    assert psutil.Process(engine.process.pid).environ().items() >= wanted.items()
    assert engine.describe()["launch_command"][-2:] == ["--api-key", "***"]
    assert engine.exit_report() is None


def test_the_path_of_a_program_stands_for_its_usual_command(opened, tmp_path):
    program = tmp_path / "vllm"
    program.write_text('#!/bin/sh\necho "asked to $1"\n')
    program.chmod(0o755)
    with pytest.raises(UserError, match="asked to serve"):
        opened(command=str(program))


def test_a_death_at_the_start_shows_the_end_of_the_log(opened):
    with pytest.raises(UserError, match=r"(?s)status 3.*99999\nout of memory»$") as death:
        opened(command=["sh", "-c", "seq 99999; echo out of memory >&2; exit 3"])
    assert len(str(death.value)) < 1000


def test_a_later_death_is_reported(opened, toy_command):
    engine = opened(command=toy_command)
    server = psutil.Process(engine.process.pid)
    server.kill()
    assert survivors([server]) == []
    while not (report := engine.exit_report()):  # its threads end a moment after it
        time.sleep(0.01)
    assert "signal 9" in report


def test_an_engine_that_is_never_ready_is_given_up(opened):
    before = set(psutil.Process().children())
    with pytest.raises(UserError, match=r"startup_timeout_s=0\.05"):
        opened(command=["sh", "-c", "exec sleep 600"], startup_timeout_s=0.05)
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize(("name", "advice"), [("vllm", "pip install vllm"), ("sglang", "pip install sglang")])
def test_a_missing_engine_says_what_to_install(opened, tmp_path, name, advice):
    with pytest.raises(UserError, match=advice):
        opened(name, env={"PATH": str(tmp_path)})


def test_a_taken_port_is_refused_rather_than_measured(serve_toy, opened, toy_command):
    with pytest.raises(UserError, match="can't be used"):
        opened(command=toy_command, port=int(serve_toy().url.rpartition(":")[2]))


def test_a_launched_llamacpp_is_restarted_for_each_run_but_the_first(opened, toy_command):
    engine = opened("llamacpp", model="org/toy-GGUF", command=toy_command)
    first = psutil.Process(engine.process.pid)
    assert (engine.fresh_cache(), is_alive(first)) == ([], True)
    assert (engine.fresh_cache(), is_alive(first)) == ([], False)
    assert engine.control.request("/health")[0] == 200


def test_the_embedded_engine_without_torch_says_what_to_install(opened, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(
        UserError, match=r"^engine=embedded needs torch.*pip install torch transformers[^\n]*$"
    ):
        opened("embedded")


def test_sglang_launches_an_eagle_head_or_names_the_remedy(opened, toy_command, tmp_path):
    def launch(architecture):
        (tmp_path / "config.json").write_text(json.dumps({"architectures": [architecture]}))
        return opened("sglang", command=toy_command, speculative=SpeculativeConfig("eagle", 3, str(tmp_path)))

    with pytest.raises(UserError, match=r'set "architectures" to \["LlamaForCausalLMEagle"\]'):
        launch("LlamaForCausalLM")
    environment = psutil.Process(launch("LlamaForCausalLMEagle").process.pid).environ()
    assert environment["SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"] == "1"


def test_sglang_is_not_launched_with_adapters_and_a_draft_model(opened):
    with pytest.raises(UserError, match="adapters together with a draft model"):
        opened("sglang", lora=LoraConfig("random"), speculative=SpeculativeConfig("draft", 3, "org/small"))


@pytest.mark.parametrize(
    ("name", "endpoint", "flags"),
    [
        ("llamacpp", "embeddings", "--embeddings --batch-size 900 --ubatch-size 900"),
        ("llamacpp", "rerank", "--reranking --batch-size 900 --ubatch-size 900"),
        ("vllm", "rerank", "--runner pooling"),
        ("sglang", "embeddings", "--is-embedding"),
    ],
)
def test_a_server_is_launched_for_the_endpoint_that_the_workload_uses(name, endpoint, flags):
    config = EngineConfig(name, max_model_len=900, args=["--mine"])
    assert configured_for(config, [endpoint]).args == [*flags.split(), "--mine"]
    assert configured_for(config, ["chat", "responses"]) == config


@pytest.mark.parametrize(
    ("name", "endpoints"), [("vllm", ["chat", "embeddings"]), ("llamacpp", ["rerank", "embeddings"])]
)
def test_endpoints_that_one_server_cannot_serve_together_are_refused(name, endpoints):
    with pytest.raises(UserError, match=r"One \S+ server"):
        configured_for(EngineConfig(name), endpoints)


@pytest.mark.parametrize(
    ("name", "keys", "args", "key"),
    [
        ("vllm", {"max_batch": 8}, "--max_num_seqs=4", "engine.max_batch"),
        ("vllm", {"gpu": GpuConfig(tensor_parallel=2)}, "-tp 4", "engine.gpu.tensor_parallel"),
        ("sglang", {"dtype": "float16"}, "--dtype bfloat16", "engine.dtype"),
        ("llamacpp", {"max_model_len": 512}, "-np 8", "engine.max_model_len"),
    ],
)
def test_a_flag_that_would_override_a_key_is_refused(name, keys, args, key):
    with pytest.raises(UserError, match=f"would override {key}"):
        check_support(EngineConfig(name, model="org/toy-GGUF", args=args, **keys), SamplingConfig())


def test_torchs_ranks_meet_on_loopback_unless_they_span_machines(opened, tmp_path):
    def environment(*args):
        script = f"import os, pathlib; pathlib.Path({str(tmp_path / 'env')!r}).write_text(repr(os.environ))"
        with pytest.raises(UserError):
            opened("sglang", command=[sys.executable, "-c", script], args=list(args))
        return (tmp_path / "env").read_text()

    assert "'SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE': 'file://" in environment()
    assert "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE" not in environment("--nnodes", "2")


def test_a_port_that_other_machines_can_reach_is_reported(opened, toy_command, monkeypatch):
    assert opened(command=toy_command).checks == []
    monkeypatch.setattr("llmbench.engines.process._is_loopback", lambda _: False)
    assert [each.name for each in opened(command=toy_command).checks] == ["open_port"]


def test_a_flag_whose_key_is_not_set_is_taken_and_described(opened, toy_command):
    engine = opened(command=toy_command, args="-tp 4 --max-num-seqs 16", dtype="float16")
    assert engine.describe()["settings"].items() >= {"tensor_parallel": 4, "max_batch": 16}.items()


def test_a_cause_far_above_the_end_of_the_log_is_shown(opened):
    script = (
        "echo '(Worker) ValueError: too little GPU memory'; seq 5000; echo 'RuntimeError: see above'; exit 1"
    )
    with pytest.raises(
        UserError, match=r"(?s)^The engine failed with «ValueError: too little GPU.*see above"
    ):
        opened(command=["sh", "-c", script])


def test_a_server_that_kills_itself_after_an_exception_is_not_said_to_lack_memory(opened, tmp_path):
    log = tmp_path / "printed"
    log.write_text(
        "Ignoring an optional module. ImportError: no flashinfer\n"
        "[10:00:00] Scheduler hit an exception: Traceback (most recent call last):\n"
        '  File "scheduler.py", line 1, in run\n    assert batch\n           ^^^^^\nAssertionError\n'
    )
    with pytest.raises(UserError, match=r"^The engine failed with «AssertionError»") as death:
        opened(command=["sh", "-c", f"cat {log}; kill -9 $$"])
    assert "memory" not in str(death.value)
    with pytest.raises(UserError, match="when memory runs out"):
        opened(command=["sh", "-c", "kill -9 $$"])
