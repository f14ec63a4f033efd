"""Each API on a real llama.cpp, with the token counts set beside the server's own counters."""

import hashlib
import json
import os
import re
import shutil
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest
from filelock import FileLock
from huggingface_hub import hf_hub_download

from llmbench.config.client import ClientConfig
from llmbench.config.engine import EngineConfig
from llmbench.endpoints import ENDPOINTS
from llmbench.engines.engine import open_engine
from tests.commands import attached, llmbench
from tests.endpoints import gguf_models
from tests.endpoints.replies import GENERATING
from tests.engines.test_conformance import converted

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("llama-server"), reason="llama-server is not on PATH"),
]


@contextmanager
def launched(model, log_folder, *args):
    config = EngineConfig(
        "llamacpp",
        model=str(model),
        max_model_len=512,
        max_batch=1,
        args=["--threads", "1", "--no-warmup", *args],
    )
    with open_engine(config, ClientConfig(), log_folder / "engine.log") as engine:
        yield engine.target


def convert(pytest_config, model):
    version = hashlib.sha256(model.encode() + Path(gguf_models.__file__).read_bytes()).hexdigest()[:12]
    folder = pytest_config.cache.mkdir(f"gguf-{version}")
    with FileLock(folder / "lock"):
        if not (folder / "done").exists():
            gguf_models.convert(model, folder)
            (folder / "done").touch()
    return folder


@pytest.fixture(scope="module")
def server(request, tmp_path_factory):
    with launched(converted(request.config) / "model.gguf", tmp_path_factory.mktemp("log")) as target:
        yield target


def counted_by(server):
    """The prompt tokens that it computed, and the tokens that it generated."""
    with urllib.request.urlopen(server.url + "/metrics") as page:
        text = page.read().decode()
    names = ("prompt_tokens_total", "tokens_predicted_total")
    return [int(re.search(rf"^llamacpp:{name} (\d+)", text, re.M)[1]) for name in names]


def rows_in(folder, *rows):
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return ["workload=dataset", f"workload.path={folder}/rows.jsonl", "workload.concurrency=1"]


@pytest.mark.parametrize("endpoint", GENERATING)
def test_token_counts_equal_the_servers_own_streamed_and_whole(server, tmp_path, endpoint):
    def logged(text, stream):
        api = ENDPOINTS[endpoint]
        prompt = text if api.takes == "text" else [{"role": "user", "content": text}]
        return {
            "url": f"/v1{api.path}",
            "body": api.write_prompt(prompt) | {api.cap_fields[0]: 4, "stream": stream},
        }

    before = counted_by(server)
    workload = rows_in(
        tmp_path, logged("Three long rivers are the", True), logged("Three large cities are", False)
    )
    result = llmbench(*attached(server, "llamacpp"), *workload, folder=tmp_path / "run")
    summary = result.summary
    computed, generated = (now - then for now, then in zip(counted_by(server), before, strict=True))
    assert (summary["completed"], summary["total_output_tokens"]) == (2, 8)
    assert sorted(each.get("ttft_ms") is None for each in result.records) == [False, True]
    assert summary["total_input_tokens"] - summary["cached_tokens"] == computed
    assert summary["total_output_tokens"] == generated


@pytest.fixture
def constrained(server, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "llmbench.engines.preflight.probes.CONSTRAINED_TOKENS", (24,)
    )  # enough for this schema
    schema = "{type:object,properties:{ok:{type:boolean}},required:[ok],additionalProperties:false}"
    arguments = [*attached(server, "llamacpp"), *rows_in(tmp_path, {"prompt": "Is snow cold?"})]
    arguments += ["workload.output_len=24", "preflight=true", f"sampling.json_schema={schema}"]
    return lambda endpoint: llmbench(*arguments, f"workload.endpoint={endpoint}", folder=tmp_path / "run")


def test_a_schema_is_shown_to_apply_and_every_answer_is_valid(constrained):
    result = constrained("chat")
    outcomes = {each["setting"]: each["outcome"] for each in result.json("provenance.json")["preflight"]}
    assert (outcomes["json_schema"], result.summary["valid_share"]) == ("applied", 1)


def test_a_schema_is_either_followed_or_stops_the_run(constrained):
    """Some builds drop the schema of a Responses request without a word."""
    result = constrained("responses")
    assert "json_schema" in result.err if result.status else result.summary["valid_share"] == 1


@pytest.mark.parametrize(
    ("endpoint", "model", "flag"),
    [("embeddings", gguf_models.EMBEDDER, "--embeddings"), ("rerank", gguf_models.RERANKER, "--reranking")],
)
def test_a_batch_has_the_tokens_that_the_models_tokenizer_counts(request, tmp_path, endpoint, model, flag):
    from tokenizers import Tokenizer

    query, texts = "Where is the Louvre?", ["The Louvre is in Paris.", "Bananas ripen quickly."]
    row = {"query": query, "documents": texts} if endpoint == "rerank" else {"input": texts}
    workload = [*rows_in(tmp_path, row), f"workload.endpoint={endpoint}"]
    with launched(convert(request.config, model) / "model.gguf", tmp_path, flag) as target:
        summary = llmbench(*attached(target, "llamacpp"), *workload, folder=tmp_path / "run").summary
    tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
    tokenizer.no_padding()
    expected = sum(len(tokenizer.encode(*[query][: endpoint == "rerank"], text)) for text in texts)
    assert (summary["total_inputs"], summary["total_input_tokens"]) == (2, expected)


@pytest.mark.skipif(
    not os.environ.get("LLMBENCH_VISION"), reason="set LLMBENCH_VISION=1: it takes minutes on a CPU"
)
def test_no_cache_serves_a_synthetic_image(request, tmp_path):
    folder = convert(request.config, gguf_models.VISION_MODEL)
    overrides = ["workload=poisson", "workload.rate=inf", "workload.num_prompts=2", "workload.concurrency=1"]
    overrides += ["workload.input_len=12", "workload.output_len=4", "workload.endpoint=chat"]
    overrides += ["workload.images=1", "workload.image_size=128"]
    with launched(folder / "model.gguf", tmp_path, "--mmproj", str(folder / "mmproj.gguf")) as target:
        result = llmbench(*attached(target, "llamacpp"), *overrides, folder=tmp_path / "run")
    assert [each["prompt_tokens"] - each["cached_tokens"] > 64 for each in result.records] == [True, True]
