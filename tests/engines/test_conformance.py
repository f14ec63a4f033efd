"""What llmbench needs of a real engine, through the command line.

By default the engines are the embedded one and llama.cpp. LLMBENCH_CONFORMANCE names another in their place:

    LLMBENCH_CONFORMANCE="engine=vllm engine.command=/opt/vllm/bin/vllm" pytest tests/engines/test_conformance.py
"""

import hashlib
import json
import os
import shlex
import shutil
import tempfile
import urllib.request
from dataclasses import dataclass, replace
from pathlib import Path
from subprocess import PIPE, Popen

import pytest
from filelock import FileLock

from llmbench.config.client import ClientConfig
from llmbench.config.engine import DEFAULT_MODEL, EngineConfig, LoraConfig
from llmbench.engines.adapters import prepare_adapters
from llmbench.engines.engine import open_engine
from llmbench.engines.prometheus import read_series
from tests import gguf_convert
from tests.commands import MODULE, llmbench
from tests.endpoints.replies import GENERATING

NAMED = shlex.split(os.environ.get("LLMBENCH_CONFORMANCE", ""))
NAMED_KEYS = dict(override.split("=", 1) for override in NAMED)
pytestmark = [
    pytest.mark.slow,
    *[pytest.mark.timeout(1800)] * bool(NAMED),
]  # vLLM and SGLang take minutes to start
PROCESSORS = {
    "embedded": ["engine.logits_processors=llmbench.embedded.processors:NoRepeatNGram"],
    "vllm": [
        "engine.logits_processors=vllm_processor:BanRepeats",
        f"+engine.env.PYTHONPATH={Path(__file__).parent}",
    ],
}
SETTINGS = {"frequency_penalty": 0.5, "presence_penalty": 0.5, "logit_bias.260": -100}
EXTENSIONS = {
    "repetition_penalty": (1.1, ["embedded", "vllm", "sglang", "llamacpp"]),
    "ignore_eos": (True, ["embedded", "vllm", "sglang", "llamacpp"]),
    "min_tokens": (2, ["embedded", "vllm", "sglang"]),
    "truncate_prompt_tokens": (100, ["embedded", "vllm"]),
}
SPECULATION = ["engine/speculative=ngram", "engine.speculative.num_tokens=3"]
QUIET = ["warmup=0", "mlflow.enabled=false"]
# It is easy to draft from. For a named engine it is longer than a block of any prefix cache.
PREFIX = "red green blue black white brown grey pink gold tan. " * (12 if NAMED else 3)


@dataclass
class Subject:
    name: str
    launch: list
    adapters: list
    attach: list


@pytest.fixture(
    scope="module", params=[NAMED_KEYS.get("engine", "embedded")] if NAMED else ["embedded", "llamacpp"]
)
def subject(request):
    name, tokenizer = (
        request.param,
        NAMED_KEYS.get("engine.tokenizer", NAMED_KEYS.get("engine.model", DEFAULT_MODEL)),
    )
    if "engine.url" in NAMED_KEYS:
        return Subject(name, [], [], NAMED)
    launch = [f"engine={name}", "engine.max_model_len=512", "engine.max_batch=2"]
    adapters = ["engine/lora=random", "engine.lora.count=2"]
    if name == "llamacpp":
        if not shutil.which("llama-server") and "engine.command" not in NAMED_KEYS:
            pytest.skip("llama-server is not on PATH: install llama.cpp, from conda-forge for example")
        folder = converted(request.config)
        launch += [f"engine.model={folder}/model.gguf", "engine.args=[--threads,1]"]
        adapters = [
            "engine/lora=adapters",
            *(f"+engine.lora.adapters.{n}={folder}/random-{n}.gguf" for n in "01"),
        ]
    return Subject(name, [*launch, *NAMED], adapters, [f"engine={name}", f"engine.tokenizer={tokenizer}"])


def converted(pytest_config):
    """The default model and two random adapters as GGUF files, kept until the converter changes."""
    version = hashlib.sha256(Path(gguf_convert.__file__).read_bytes()).hexdigest()[:12]
    folder = pytest_config.cache.mkdir(f"gguf-{version}")
    with FileLock(folder / "lock"), tempfile.TemporaryDirectory() as scratch:
        if not (folder / "model.gguf").exists():
            for adapter in prepare_adapters(EngineConfig(lora=LoraConfig("random", count=2)), Path(scratch)):
                gguf_convert.convert_adapter(
                    DEFAULT_MODEL, Path(adapter.path), folder / f"{adapter.name}.gguf"
                )
            gguf_convert.convert_model(DEFAULT_MODEL, folder / "unfinished")
            (folder / "unfinished").rename(folder / "model.gguf")
    return folder


@pytest.fixture(scope="module")
def attach(subject, tmp_path_factory):
    """The overrides that attach to a running server, with adapters and a logits processor."""
    if not subject.launch:
        yield subject.attach
        return
    features = [*subject.adapters, *PROCESSORS.get(subject.name, [])]
    # The embedded engine can do all at once, and is slow to start, so one server serves all its tests.
    features += SPECULATION if subject.name == "embedded" else []
    log = tmp_path_factory.mktemp("serve") / "log"  # a pipe would fill with SGLang's
    command = [*MODULE, "serve", *subject.launch, *features]
    with log.open("w") as errors, Popen(command, stdout=PIPE, stderr=errors, text=True) as server:
        try:
            announcement = server.stdout.readline()
            assert announcement.startswith("Serving"), log.read_text()
            yield [*subject.attach, f"engine.url={announcement.split()[-1]}"]
        finally:
            server.terminate()


def dataset(folder, prompts):
    path = folder / "prompts.jsonl"
    path.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    return ["workload=dataset", f"workload.path={path}", "workload.concurrency=1"]


def run(*overrides, folder):
    result = llmbench(*overrides, *QUIET, folder=folder / "run")
    assert result.status == 0, result.err
    return result


def verdicts(result):
    return {each["setting"]: each["outcome"] for each in result.json("provenance.json")["preflight"]}


def test_attached_every_setting_and_adapter_takes_effect(subject, attach, tmp_path, monkeypatch):
    if not NAMED:  # test_preflight.py tests the repeats that rule out noise, and here each takes real tokens
        monkeypatch.setattr("llmbench.engines.preflight.prober.REPEATS", (True, False))
    settings = SETTINGS | {key: value for key, (value, names) in EXTENSIONS.items() if subject.name in names}
    if subject.launch and subject.name in PROCESSORS:
        settings["extra_args.no_repeat_ngram_size"] = 1
    sampling = [f"++sampling.{key}={value}" for key, value in settings.items()]
    workload = [*dataset(tmp_path, ["Hi", "Hello"]), "workload.output_len=4", "workload.endpoint=completions"]
    result = run(*attach, *workload, *sampling, folder=tmp_path)

    adapters = [record["adapter"] for record in result.records if record["adapter"]]
    assert len(set(adapters)) == 2 or not subject.launch
    wanted = [key.partition(".")[0] for key in settings] + [f"adapter {name}" for name in adapters]
    assert verdicts(result).items() >= dict.fromkeys(wanted, "applied").items()


def test_attached_lengths_are_exact_and_the_server_is_described(subject, attach, tmp_path):
    lengths = ["workload=poisson", "workload.num_prompts=2", "workload.input_len=40", "workload.output_len=5"]
    result = run(*attach, *lengths, "workload.concurrency=2", "preflight=false", folder=tmp_path)

    assert [record["prompt_tokens"] for record in result.records] == [40, 40]
    if subject.name != "openai":
        assert [record["output_tokens"] for record in result.records] == [5, 5]
        assert result.json("provenance.json")["engine"]["version"]
        assert "running" in (result.folder / "samples.jsonl").read_text()
    if subject.launch:
        assert result.json("provenance.json")["engine"]["max_model_len"] == 512


def counted_by(url):
    """The input and output tokens by the server's own counters. llama.cpp leaves out the input that it had cached."""
    with urllib.request.urlopen(f"{url}/metrics") as reply:
        page = reply.read()
    names = (["prompt_tokens_total"], ["generation_tokens_total", "tokens_predicted_total"])
    series = [
        [f"{server}:{name}" for server in ("vllm", "sglang", "llamacpp") for name in own] for own in names
    ]
    return [sum(value for each in own for _, value in read_series(page, each)) for own in series]


@pytest.mark.parametrize("endpoint", GENERATING)
def test_on_every_api_adapters_change_the_answer_or_are_refused(subject, attach, tmp_path, endpoint):
    url = dict(each.split("=", 1) for each in attach)["engine.url"]
    if subject.name in ("embedded", "openai"):
        pytest.skip("this test needs a server that counts its tokens")
    with open_engine(EngineConfig(subject.name, url=url), ClientConfig(), tmp_path / "log") as engine:
        if len(names := ["base", *engine.adapters[:2]]) < 3:
            pytest.skip("this test needs a server with two adapters")
    rows = [
        {"prompt": "Make up a poem about a lighthouse. It begins: The light, the", "adapter": each}
        for each in names
    ]
    (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    workload = [
        "workload=dataset",
        f"workload.path={path}",
        "workload.concurrency=1",
        "workload.output_len=16",
    ]
    before = counted_by(url)
    result = llmbench(
        *attach,
        *workload,
        f"workload.endpoint={endpoint}",
        "preflight=false",
        *QUIET,
        folder=tmp_path / "run",
    )
    if (subject.name, endpoint) in (("sglang", "responses"), ("llamacpp", "messages")):
        assert (result.status, f"cannot choose an adapter on the {endpoint} API" in result.err) == (2, True)
        return
    assert result.status == 0, result.err
    answers = {(each["adapter"], each["text"]) for each in result.records}
    assert len(answers) == len({text for _, text in answers}) == 3, answers
    summary = result.summary
    uncounted = summary["cached_tokens"] if subject.name == "llamacpp" else 0
    served = [summary["total_input_tokens"] - uncounted, summary["total_output_tokens"]]
    assert [now - then for now, then in zip(counted_by(url), before, strict=True)] == served


def test_speculation_is_counted_and_a_second_run_starts_cold(subject, request, tmp_path):
    if not subject.launch:
        pytest.skip("this test launches the engine, and engine.url attaches to one")
    workload = [
        *dataset(tmp_path, [PREFIX + "red green", PREFIX + "red green blue"]),
        "workload.output_len=8",
    ]
    engine = [*subject.launch, *SPECULATION]
    if subject.name == "embedded":
        engine = [*request.getfixturevalue("attach"), "workload.adapter_mix=base"]
    sweep = run("-m", *engine, *workload, "workload.endpoint=completions", "repeat=0,1", folder=tmp_path)

    for result in (replace(sweep, folder=sweep.folder / number) for number in "01"):
        summary, (first, second) = result.summary, result.records
        assert verdicts(result) == {"speculation": "applied"}
        assert 0 < summary["spec_decode_accepted_tokens"] <= summary["spec_decode_draft_tokens"]
        if subject.name in ("embedded", "vllm"):
            counters = result.json("provenance.json")["counter_acceptance"]
            assert counters["accepted_tokens"] == summary["spec_decode_accepted_tokens"]
            assert counters["drafts"] == summary["spec_decode_num_drafts"]
        assert not first["cached_tokens"]
        assert subject.name == "embedded" or second["cached_tokens"] >= 0.75 * first["prompt_tokens"]
        assert not {"prefix_cache", "open_port"} & result.checks.keys()
