import json
import pickle
import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmbench.config.engine import EngineConfig, GpuConfig, LimitsConfig, LoraConfig, SpeculativeConfig
from llmbench.config.sampling import SamplingConfig
from llmbench.core.errors import UserError
from llmbench.embedded.__main__ import build_parser
from llmbench.engines.adapters import Adapter
from llmbench.engines.dialects import DIALECTS, dialect_of
from llmbench.engines.dialects.base import ServerInfo
from llmbench.engines.request_format import RequestFormat
from llmbench.engines.support import check_support

URL = "http://127.0.0.1:8000"
ADAPTERS = [Adapter("a", "one", 8), Adapter("b", "two", 24)]
GGUF = "org/model-GGUF"


def request_format(name, endpoint="completions", extensions=(), **sampling):
    dialect = dialect_of(EngineConfig(name, url=URL, extensions=list(extensions)))
    return RequestFormat(
        dialect, ServerInfo("base", adapters=["a", "b"]), SamplingConfig(**sampling), endpoint, None
    )


def body(request, **options):
    return json.loads(request.encode("Hi", 5, **options))


def command_line(name, adapters=(), **keys):
    return shlex.join(DIALECTS[name].launcher.flags(EngineConfig(name, **keys), list(adapters), 9000))


@pytest.mark.parametrize("endpoint", ["chat", "completions"])
@pytest.mark.parametrize("name", ["vllm", "sglang", "embedded"])
def test_an_adapter_is_named_in_both_model_and_lora_path(name, endpoint):
    request = request_format(name, endpoint)
    model = "base:b" if name == "sglang" else "b"  # its Messages API reads nothing else
    assert body(request, adapter="b").items() >= {"model": model, "lora_path": "b"}.items()
    assert body(request)["model"] == "base"
    assert "lora_path" not in body(request)


def test_llamacpp_gets_every_adapters_scale_even_for_the_base_model():
    request = request_format("llamacpp")
    assert body(request, adapter="b")["lora"] == [{"id": 0, "scale": 0}, {"id": 1, "scale": 1}]
    assert body(request)["lora"] == [{"id": 0, "scale": 0}, {"id": 1, "scale": 0}]
    with pytest.raises(UserError, match="no adapter 'c'"):
        body(request, adapter="c")


@pytest.mark.parametrize(
    ("name", "off"),
    [
        ("vllm", {"top_k": 0, "min_p": 0, "repetition_penalty": 1}),
        ("sglang", {"top_k": -1, "min_p": 0, "repetition_penalty": 1}),
        ("llamacpp", {"top_k": 0, "min_p": 0, "repeat_penalty": 1, "repeat_last_n": 64}),
    ],
)
def test_a_setting_that_is_off_is_sent_in_the_servers_own_terms(name, off):
    standard = {"temperature": 0, "top_p": 1, "frequency_penalty": 0, "presence_penalty": 0}
    assert body(request_format(name)).items() >= (standard | off).items()


@pytest.mark.parametrize(("name", "field"), [("vllm", "vllm_xargs"), ("sglang", "custom_params")])
def test_custom_arguments_travel_in_the_servers_own_field(name, field):
    sent = body(request_format(name, extra_args={"depth": 3}, extra_body={"priority": 1}))
    assert (sent[field], sent["priority"]) == ({"depth": 3}, 1)


def test_a_generic_server_gets_standard_fields_only():
    request = request_format("openai", seed=0, stop="\n", logit_bias={7: -1})
    assert not request.forces_length
    assert body(request, exact_output=True, adapter="a") == {
        "model": "a",
        "prompt": "Hi",
        "max_tokens": 5,
        "stream": True,
        "stream_options": {"include_usage": True},
        "temperature": 0,
        "top_p": 1,
        "frequency_penalty": 0,
        "presence_penalty": 0,
        "seed": 0,
        "stop": ["\n"],
        "logit_bias": {"7": -1},
    }


def test_a_generic_server_gets_the_extensions_that_the_user_names():
    request = request_format("openai", "chat", ["ignore_eos", "top_k", "max_completion_tokens"], top_k=9)
    wanted = {"ignore_eos": True, "top_k": 9, "max_completion_tokens": 5}
    assert body(request, exact_output=True).items() >= wanted.items()


def test_a_minimum_length_never_passes_the_cap():
    assert body(request_format("vllm", min_tokens=50))["min_tokens"] == 5


def test_a_large_bias_survives_the_trip_to_a_worker():
    bias = dict.fromkeys(range(40_000), -100)
    request = pickle.loads(pickle.dumps(request_format("llamacpp", logit_bias=bias)))
    assert body(request)["logit_bias"] == {str(token): -100 for token in bias}


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(list(DIALECTS)),
    st.fixed_dictionaries(
        {},
        optional={
            "temperature": st.floats(0, 2),
            "top_k": st.integers(-1, 50),
            "repetition_penalty": st.floats(0.5, 2),
            "ignore_eos": st.booleans(),
            "logit_bias": st.dictionaries(st.integers(0, 99), st.floats(-100, 100), max_size=3),
        },
    ),
)
def test_a_rows_overrides_give_the_body_that_the_same_settings_give_a_run(name, overrides):
    run = {"temperature": 0.7, "top_k": 20, "logit_bias": {1: 5}}
    overridden = request_format(name, **run).encode("Hi", 5, overrides=overrides)
    assert overridden == request_format(name, **run | overrides).encode("Hi", 5)


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        (
            "vllm",
            [
                "--host 127.0.0.1 --port 9000",
                "--max-model-len 1000 --max-num-seqs 3 --tensor-parallel-size 2",
                "--enable-lora --lora-modules a=one b=two --max-loras 2 --max-lora-rank 32",
                '{"method": "draft_model", "num_speculative_tokens": 5, "model": "small.gguf"}',
                "--per-request-spec-decode-metrics",
                "--enable-prompt-tokens-details",
            ],
        ),
        (
            "sglang",
            [
                "--host 127.0.0.1 --port 9000",
                "--context-length 1000 --max-running-requests 3 --tp-size 2",
                "--enable-lora --lora-paths a=one b=two --max-loras-per-batch 3",
                "--speculative-algorithm STANDALONE --speculative-draft-model-path small.gguf",
                "--speculative-num-steps 5 --speculative-eagle-topk 1 --speculative-num-draft-tokens 6",
                "--enable-metrics --enable-cache-report",
            ],
        ),
        (
            "llamacpp",
            [
                "--host 127.0.0.1 --port 9000",
                "--parallel 3 --ctx-size 3000 --lora one,two --split-mode tensor",
                "--spec-type draft-simple --spec-draft-n-max 5 --spec-draft-model small.gguf",
            ],
        ),
    ],
)
def test_one_config_becomes_each_servers_flags(name, wanted):
    groups = {"gpu": GpuConfig(tensor_parallel=2), "speculative": SpeculativeConfig("draft", 5, "small.gguf")}
    line = command_line(name, ADAPTERS, model=GGUF, max_model_len=1000, max_batch=3, **groups)
    assert [words for words in wanted if words not in line] == []


@pytest.mark.parametrize("method", ["none", "ngram"])
@pytest.mark.parametrize("name", list(DIALECTS))
def test_a_method_that_needs_no_model_is_launched_without_the_sweeps(name, method):
    assert "org/small" not in command_line(
        name, model=GGUF, speculative=SpeculativeConfig(method, 3, "org/small")
    )


def test_the_embedded_engine_parses_its_flags():
    groups = {"gpu": GpuConfig("single"), "speculative": SpeculativeConfig("ngram", 3)}
    line = command_line("embedded", ADAPTERS, logits_processors="m:P", **groups)
    parsed = build_parser().parse_args(shlex.split(line))
    assert (parsed.device, parsed.speculative_tokens) == ("cuda", 3)
    assert (parsed.lora, parsed.logits_processor) == (["a=one", "b=two"], ["m:P"])


@pytest.mark.parametrize(
    ("name", "engine", "sampling", "message"),
    [
        ("openai", {"url": URL}, {"top_k": 5}, r"engine.extensions=\[top_k\]"),
        ("openai", {"url": URL}, {"extra_args": {"a": 1}}, "sampling.extra_body"),
        ("llamacpp", {"url": URL}, {"min_tokens": 5}, "would ignore sampling.min_tokens"),
        ("sglang", {}, {"truncate_prompt_tokens": 5}, "would ignore sampling.truncate_prompt_tokens"),
        ("sglang", {}, {"repetition_penalty": 3}, "at most 2, not 3"),
        (
            "sglang",
            {"speculative": SpeculativeConfig("ngram")},
            {"seed": 1, "temperature": 1},
            "seed is ignored",
        ),
        ("vllm", {}, {"random_bias_count": 40_000}, "engine.limits.logit_bias_entries"),
        ("vllm", {}, {"temperature": 3}, "engine.limits.temperature"),
        ("vllm", {}, {"extra_args": {"a": {"b": 1}}}, "flat list"),
        ("embedded", {}, {"extra_args": {"a": 1}}, "engine.logits_processors"),
        ("embedded", {"gpu": GpuConfig(tensor_parallel=2)}, {}, "one GPU"),
        ("llamacpp", {"model": "org/model"}, {}, "GGUF"),
        ("llamacpp", {"model": "missing.gguf"}, {}, "none at missing.gguf"),
        (
            "llamacpp",
            {"model": GGUF, "lora": LoraConfig("adapters", {"a": "peft"})},
            {},
            "convert_lora_to_gguf",
        ),
        ("llamacpp", {"model": GGUF, "lora": LoraConfig("random")}, {}, "GGUF adapters only"),
        (
            "llamacpp",
            {"model": GGUF, "speculative": SpeculativeConfig("eagle", 3, "x")},
            {},
            "has no engine/",
        ),
        ("llamacpp", {"model": GGUF, "speculative": SpeculativeConfig("ngram", 1)}, {}, "drafts nothing"),
        ("llamacpp", {"model": GGUF, "dtype": "float16"}, {}, "fixed by the GGUF"),
    ],
)
def test_what_an_engine_would_not_honour_is_refused_before_launch(name, engine, sampling, message):
    with pytest.raises(UserError, match=message):
        check_support(EngineConfig(name, **engine), SamplingConfig(**sampling))


def test_a_limit_can_be_moved_for_another_version():
    engine = EngineConfig("vllm", limits=LimitsConfig(logit_bias_entries=2000))
    check_support(engine, SamplingConfig(random_bias_count=2000))
    with pytest.raises(UserError, match="at most 2000, not 2001"):
        check_support(engine, SamplingConfig(random_bias_count=2001))
