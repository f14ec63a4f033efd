"""Runs llmbench as a user does, and reads back what it saved."""

import io
import json
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from unittest import mock

from llmbench.cli.entry import execute
from llmbench.tracking.store import Store

MODULE = [sys.executable, "-m", "llmbench"]
FEW = [
    "workload=poisson",
    "workload.rate=null",
    "workload.concurrency=2",
    "workload.num_prompts=6",
    "workload.output_len=3",
]


@dataclass
class Result:
    status: int
    out: str
    err: str
    folder: Path | None = None

    def json(self, name):
        return json.loads((self.folder / name).read_text())

    @property
    def summary(self):
        return self.json("summary.json")

    @property
    def checks(self):
        return {check["name"]: check["message"] for check in self.summary["checks"]}

    @property
    def records(self):
        return [json.loads(line) for line in (self.folder / "requests.jsonl").read_bytes().splitlines()]


@contextmanager
def blank_charts():
    """Charts are built, but not laid out or drawn. Drawing takes most of a short run's time."""
    from matplotlib.figure import Figure

    def save_blank(_figure, file, **_options):
        file.write("<svg></svg>")

    with mock.patch.multiple(Figure, savefig=save_blank, tight_layout=lambda *_, **__: None):
        yield


def llmbench(*arguments, folder=None, charts=False):
    """Runs a command in this process. The charts in its report are blank unless `charts` is true."""
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err), nullcontext() if charts else blank_charts():
        status = execute([*map(str, arguments), *in_folder(folder)])
    return Result(status, out.getvalue(), err.getvalue(), folder)


def start(*arguments, folder=None, **options):
    """In a process of its own."""
    command = [*MODULE, *map(str, arguments), *in_folder(folder)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def finish(process, folder=None):
    out, err = process.communicate(timeout=240)
    return Result(process.returncode, out, err, folder)


def in_folder(folder):
    return [f"hydra.run.dir={folder}", f"hydra.sweep.dir={folder}"] if folder else []


def attached(server, engine="vllm"):
    """Only the measured requests reach the server."""
    return [
        f"engine={engine}",
        f"engine.url={server.url}",
        "warmup=0",
        "preflight=false",
        "mlflow.enabled=false",
    ]


def wait_for(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "the wait ran out"
        time.sleep(0.02)


def line_count(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


@cache
def _empty_mlflow_database():
    with tempfile.TemporaryDirectory() as scratch, Store(f"sqlite:///{scratch}/mlflow.db").connect():
        return Path(scratch, "mlflow.db").read_bytes()


def new_mlflow_store(folder):
    """Returns the URI of an empty store in that folder. Creating one takes seconds, so this copies the first."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "mlflow.db").write_bytes(_empty_mlflow_database())
    return f"sqlite:///{folder}/mlflow.db"
