import shutil
import socket
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
from transformers import AutoConfig

from llmbench.embedded import __main__ as entry
from llmbench.embedded.__main__ import bind, parse_adapters
from llmbench.embedded.options import StartupError
from llmbench.embedded.processors import import_processor
from tests.embedded.support import REPOSITORY, start_engine
from tests.ports import free_port

# The entry point, with a stand-in for the module that would import torch and serve.
WITHOUT_A_MODEL = """
import os, sys, time, types
from llmbench.embedded.__main__ import main

def serve(*_):
    print(f"{os.environ['OMP_WAIT_POLICY']}, torch loaded: {'torch' in sys.modules}", flush=True)
    time.sleep(60)
    print("it outlived its parent")

sys.modules["llmbench.embedded.server"] = types.SimpleNamespace(serve=serve)
main(["--model", "any", "--port", sys.argv[1]])
"""


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"speculative_method": "mtp"}, "eagle3 and mtp need an external engine"),
        ({"speculative_method": "draft"}, "needs --speculative-model"),
        ({"speculative_model": "some/model"}, "needs --speculative-method"),
        ({"ngram_min": 9, "ngram_max": 2}, "is above --ngram-max"),
        ({"max_batch": 0}, "--max-batch must be at least 1"),
        ({"max_model_len": 9000}, "context is 8192 tokens"),
        ({"memory_fraction": 1e-6}, "raise --memory-fraction"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(tiny_model, options, cause):
    with pytest.raises(StartupError, match=cause):
        start_engine(tiny_model, **options)


def test_an_unsupported_architecture_is_refused(tmp_path):
    AutoConfig.for_model("mamba").save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=r"architecture is mamba.*llama"):
        start_engine(str(tmp_path))


def test_a_model_without_a_tokenizer_needs_one_named(tmp_path, tiny_model):
    for name in ("config.json", "model.safetensors"):
        shutil.copy(Path(tiny_model, name), tmp_path)
    with pytest.raises(StartupError, match="can't load tokenizer"):
        start_engine(str(tmp_path))
    assert len(start_engine(str(tmp_path), tokenizer=tiny_model).tokenizer) == 258


@pytest.mark.parametrize("specs", [["no-path"], ["a=x", "a=y"], ["base=x"]])
def test_an_adapter_needs_a_name_of_its_own(specs):
    with pytest.raises(StartupError, match=r"NAME=PATH|is taken"):
        parse_adapters(specs, "base")


@pytest.mark.parametrize("path", ["no_such_module:Name", "json:Absent", "json:JSONDecoder"])
def test_a_path_that_is_no_logits_processor_is_refused(path):
    with pytest.raises(StartupError, match=f"logits processor {path}"):
        import_processor(path)


def test_a_port_in_use_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(StartupError, match="can't use port"):
        bind(taken.getsockname()[1])


def test_a_refusal_is_one_line_without_a_traceback(tmp_path, monkeypatch):
    monkeypatch.setattr(entry, "exit_with_parent", lambda _: None)
    monkeypatch.setattr(entry, "logging", Mock())
    monkeypatch.setenv("OMP_WAIT_POLICY", "PASSIVE")
    with pytest.raises(SystemExit) as refusal:
        entry.main(["--port", str(free_port()), "--model", str(tmp_path / "absent")])
    assert refusal.value.code == f"error: can't load model {tmp_path}/absent: there is no such folder"


def test_the_engine_keeps_its_threads_from_spinning_and_ends_with_its_parent(monkeypatch):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    launcher = [sys.executable, "-c", "import subprocess, sys; subprocess.run(sys.argv[1:])"]
    command = [*launcher, sys.executable, "-c", WITHOUT_A_MODEL, str(free_port())]
    with subprocess.Popen(command, cwd=REPOSITORY, stdout=subprocess.PIPE, text=True) as parent:
        announced = parent.stdout.readline()
        parent.kill()
        assert (announced, parent.stdout.read()) == ("PASSIVE, torch loaded: False\n", "")  # the pipe closed
