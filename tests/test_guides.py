"""Each guide's commands run as they are written, but for their sizes and their servers."""

import re
import shlex
from pathlib import Path

import pytest

from tests.commands import llmbench
from tests.queueing import Model, Queueing

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_collector_pauses")]

GUIDES = Path(__file__).parents[1] / "docs/guides"
FAST = Model(step_s=0.005, per_sequence_s=0, prefill_s=0)


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def commands_of(guide, *urls):
    """The arguments of each command, with the guide's ports 8000 and 8001 replaced by these servers."""
    text = "".join(re.findall(r"```sh\n(.*?)```", (GUIDES / guide).read_text(), re.S)).replace("\\\n", " ")
    for port, url in zip((8000, 8001), urls, strict=False):
        text = re.sub(rf"http://localhost:{port}\b", url, text)
    return [
        shlex.split(line, comments=True)[1:] for line in text.splitlines() if line.startswith("llmbench ")
    ]


def answer_of(*arguments):
    result = llmbench(*arguments, "mlflow.enabled=false")
    assert result.status == 0, result.err
    return result.out.strip()


def test_every_guide_has_a_test_here():
    assert [
        each.name for each in GUIDES.iterdir() if f'"{each.name}"' not in Path(__file__).read_text()
    ] == []


def test_did_my_change_help():
    with Queueing(FAST) as server:
        for command in commands_of("did-my-change-help.md", server.url):
            small = ["engine=vllm", f"engine.url={server.url}", "verdict.budget_s=2", "workload.output_len=4"]
            assert "paired rounds" in answer_of(*command, *small)


def test_gate_a_pull_request():
    with Queueing(FAST) as main, Queueing(Model(step_s=0.05)) as slower:
        measure, gate, nightly = commands_of("gate-a-pull-request.md", main.url, slower.url)
        answer_of(*measure, "verdict.budget_s=8", "workload.output_len=3")
    result = llmbench(*gate)
    assert (result.status, "The gate failed" in Path("result.md").read_text()) == (1, True)
    for folder in (each for each in nightly if each.startswith("outputs/")):
        with Queueing(FAST) as server:
            answer_of(
                "engine=vllm",
                f"engine.url={server.url}",
                "workload=poisson",
                "workload.rate=inf",
                f"hydra.run.dir={folder}",
            )
    assert llmbench(*nightly).out.strip().startswith("The gate")
