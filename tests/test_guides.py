"""Each guide's commands run as they are written, but for their sizes and their servers."""

import re
import shlex
import signal
from pathlib import Path
from urllib.request import Request, urlopen

import pytest

from tests.commands import finish, line_count, llmbench, start, wait_for
from tests.embedded.support import save_model
from tests.predict.scripted_servers import exact_profile, linear_model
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
    with Queueing(FAST) as old, Queueing(FAST) as new:
        for command in commands_of("did-my-change-help.md", old.url, new.url):
            server = [] if "engine=vllm" in command else ["engine=vllm", f"engine.url={old.url}"]
            small = ["verdict.budget_s=2", "workload.output_len=4", "preflight=false"]
            assert "paired round" in answer_of(*command, *server, *small)


def test_gate_a_pull_request():
    with Queueing(FAST) as main, Queueing(Model(step_s=0.05)) as slower:
        gate, night, nightly = commands_of("gate-a-pull-request.md", main.url, slower.url)
        result = llmbench(*gate, "verdict.budget_s=6", "workload.output_len=3", "mlflow.enabled=false")
        answer_of(*night, "workload.duration_s=0.3", "workload.output_len=3")
    assert (result.status, "The gate failed" in Path("result.md").read_text()) == (1, True)
    assert "needs at least 4 runs" in llmbench(*nightly).out


def test_replay_my_traffic():
    with Queueing(FAST) as server:
        record, plan, replay, search = commands_of("replay-my-traffic.md", server.url)
        proxy = start(*record, "--port", "0")
        url = proxy.stdout.readline().split()[2]
        body = b'{"model": "queueing", "stream": true, "messages": [{"role": "user", "content": "Hi"}]}'
        for _ in range(2):
            with urlopen(
                Request(f"{url}/v1/chat/completions", body, {"Content-Type": "application/json"})
            ) as reply:
                reply.read()
        wait_for(lambda: line_count(Path("day.jsonl")) == 3)
        proxy.send_signal(signal.SIGINT)
        assert finish(proxy).status == 0
        assert "When this traffic was recorded" in " ".join(answer_of(*replay, "engine=vllm").split())
        assert "recorded_ttft_ms" in answer_of(*plan)
        assert "× the recorded traffic" in answer_of(*search, "engine=vllm", "search.max_probes=1")


def test_is_speculation_worth_it(tmp_path):
    (command,) = commands_of("is-speculation-worth-it.md")
    # The tiny model has no EAGLE head, and too short a context for Spec-Bench.
    command = [
        each.removesuffix(",eagle") for each in command if not re.search("=outputs/|category|prompts", each)
    ]
    small = ["workload=poisson", "workload.output_len=8", "verdict.budget_s=2"]
    assert "Speed-up of speculative=ngram" in answer_of(
        *command, *small, f"engine.model={save_model(tmp_path / 'model')}"
    )


def test_is_quantisation_worth_it(tmp_path):
    (command,) = commands_of("is-quantisation-worth-it.md")
    small = ["workload.category=qa", "workload.num_prompts=4", "workload.output_len=4", "verdict.budget_s=2"]
    out = answer_of(*command, *small, f"engine.model={save_model(tmp_path / 'model')}")
    assert ("of token probability moved" in out, "USD" in out) == (True, True)


def test_how_many_gpus():
    Path("day.jsonl").write_text(
        "".join(f'{{"at_s": {row / 50}, "input_tokens": 20, "output_tokens": 3}}\n' for row in range(20))
    )
    with Queueing(Model(slots=2, step_s=0.005)) as first, Queueing(FAST) as second:
        profile, search, predict, measure, compare = commands_of("how-many-gpus.md", first.url, second.url)
        assert "h100.html" in llmbench(*profile, "--budget-s", "0.5").out
        exact_profile(linear_model(0.005)).write(Path("h100.json"))  # on a busy machine it may be refused
        assert "The fewest replicas" in answer_of(*search)
        answer_of(*predict)
        answer_of(*measure)
    assert "The prediction's error is" in llmbench(*compare).out
