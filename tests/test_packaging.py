"""The light client is the same source with fewer dependencies. `.ci/check-install` tries the built wheels."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from llmbench.core.errors import NOT_IN_CLIENT
from tests.commands import FEW, attached

ROOT = Path(__file__).parents[1]
AS_THE_CLIENT = f"""
import sys
sys.modules.update(dict.fromkeys({[*NOT_IN_CLIENT, "scipy", "sqlalchemy"]}))  # importing one now fails
from llmbench.cli.entry import execute
for command in sys.argv[1:]:
    print("status", execute(command.split()), file=sys.stderr)
"""


def test_the_client_declares_what_llmbench_does_but_for_the_heavy_packages():
    full, client = (
        tomllib.loads((ROOT / each / "pyproject.toml").read_text())["project"] for each in (".", "client")
    )
    light = {each for each in full["dependencies"] if not each.startswith(tuple(NOT_IN_CLIENT))}
    assert set(client["dependencies"]) == light
    assert [client[key] == full[key] for key in ("version", "requires-python", "scripts")] == [True] * 3


@pytest.mark.slow
def test_without_the_heavy_packages_a_sweep_works_and_the_rest_is_refused_in_a_line(serve, tmp_path):
    attach = " ".join(attached(serve()))
    commands = {
        f"-m {attach} {' '.join(FEW)} repeat=0,1 sampling.top_k=0,1": "status 0",
        f"{attach} workload.num_prompts=1 mlflow.enabled=true": "`pip install mlflow`",
        "workload=poisson": "`pip install torch transformers`",
        "plan workload=trace": "`pip install pyarrow`",
    }
    done = subprocess.run(
        [sys.executable, "-c", AS_THE_CLIENT, *commands],
        capture_output=True,
        text=True,
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
    )
    assert [each for each in commands.values() if each not in done.stderr] == [], done.stderr
    assert [line.split()[0] for line in done.stderr.splitlines()[-4:]] == ["Error:", "status"] * 2
    assert [line for line in done.stderr.splitlines() if line.startswith("status")] == [
        f"status {each}" for each in (0, 0, 2, 2)
    ]
