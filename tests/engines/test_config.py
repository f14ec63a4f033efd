import dataclasses

import pytest
from omegaconf import OmegaConf

from llmbench.config.engine import DEFAULT_MODEL, EngineConfig, GpuConfig, LoraConfig, SpeculativeConfig
from llmbench.core.errors import UserError
from llmbench.core.paths import CONF_DIR

URL = "http://127.0.0.1:8000"
GROUPS = {"engine": EngineConfig, "gpu": GpuConfig, "lora": LoraConfig, "speculative": SpeculativeConfig}


@pytest.mark.parametrize("path", sorted((CONF_DIR / "engine").rglob("*.yaml")), ids=lambda path: path.stem)
def test_each_option_fits_its_schema_and_says_which_it_is(path):
    option = OmegaConf.merge(GROUPS[path.parent.name], OmegaConf.load(path))
    assert option["method" if path.parent.name == "speculative" else "name"] == path.stem


def test_the_model_has_a_default_at_launch_and_none_when_attached():
    assert EngineConfig().model == DEFAULT_MODEL
    assert EngineConfig(url=URL).model is None


def test_a_command_line_equals_its_list_of_words():
    config = EngineConfig("vllm", command="'/my env/vllm' serve", args="--seed 1")
    assert config == EngineConfig("vllm", command=["/my env/vllm", "serve"], args=["--seed", 1])
    assert dataclasses.replace(config) == config


def test_a_price_does_not_make_another_engine():
    assert (
        EngineConfig(usd_per_hour=2.5, gpus=8)
        == EngineConfig(usd_per_million_output_tokens=1)
        == EngineConfig()
    )


@pytest.mark.parametrize("devices", [[0, 1], "0,1", "0, 1"])
def test_devices_are_a_list_or_between_commas(devices):
    assert GpuConfig(devices=devices).devices == ["0", "1"]


def test_a_baseline_takes_the_keys_of_the_options_that_it_is_swept_with():
    for method in ("none", "ngram", "draft"):
        assert (
            EngineConfig(speculative=SpeculativeConfig(method, 3, "org/small")).speculative.method == method
        )
    assert LoraConfig("none", {"a": "folder"}, count=8).names == []


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: EngineConfig("openai"), "set engine.url"),
        (lambda: EngineConfig(url="localhost:8000"), "http or https"),
        (lambda: EngineConfig(url="http://host:port"), "http or https"),
        (lambda: EngineConfig(url=URL, dtype="float16", max_batch=2), "engine.dtype, engine.max_batch"),
        (lambda: EngineConfig(url=URL, lora=LoraConfig("random")), "engine/lora=random can only"),
        (lambda: EngineConfig(url=URL, speculative=SpeculativeConfig("ngram")), "speculative=ngram can only"),
        (lambda: EngineConfig(url=URL, gpu=GpuConfig(tensor_parallel=2)), "tensor_parallel can only"),
        (lambda: EngineConfig(speculative=SpeculativeConfig("mtp")), "for external engines"),
        (lambda: EngineConfig(speculative=SpeculativeConfig("eagle3")), "for external engines"),
        (lambda: EngineConfig(speculative=SpeculativeConfig("draft")), "needs engine.speculative.model"),
        (lambda: EngineConfig(args=["--port=1"]), "set engine.port"),
        (
            lambda: EngineConfig(gpu=GpuConfig(devices=[0]), env={"CUDA_VISIBLE_DEVICES": "1"}),
            "would override",
        ),
        (lambda: EngineConfig(url=[]), "1 to 256 replicas"),
        (lambda: EngineConfig(url=[URL, URL]), "twice"),
        (lambda: EngineConfig(url=[URL, "localhost"]), "http or https"),
        (lambda: EngineConfig(url=f"{URL},{URL}1"), "write a list"),
        (lambda: EngineConfig(url=URL, routing="stiky"), "Did you mean sticky"),
        (lambda: EngineConfig(usd_per_hour=-1), "engine.usd_per_hour"),
        (lambda: EngineConfig(gpus=0), "engine.gpus"),
        (lambda: EngineConfig(usd_per_hour=1, usd_per_million_input_tokens=1), "not both"),
        (lambda: EngineConfig(args="'open"), "not a valid command line"),
        (lambda: EngineConfig("openai", url=URL, extensions=["ignore_eo"]), "Did you mean ignore_eos"),
        (lambda: GpuConfig("single", devices=[0, 1]), "one GPU"),
        (lambda: GpuConfig(devices=[0], tensor_parallel=2), "needs as many GPUs"),
        (lambda: GpuConfig(memory_fraction=float("nan")), "memory_fraction"),
        (lambda: LoraConfig("adapters"), "needs at least one"),
        (lambda: LoraConfig("adapters", {"a:b": "folder"}), "'a:b'"),
        (lambda: SpeculativeConfig(num_tokens=0), "num_tokens"),
    ],
)
def test_a_mistake_is_refused_by_name(build, message):
    with pytest.raises(UserError, match=message):
        build()


@pytest.mark.parametrize("keys", [{"url": "ftp://me:sk-dummy@host"}, {"api_key_env": "sk-dummy"}])
def test_a_refusal_does_not_repeat_what_may_be_a_secret(keys):
    with pytest.raises(UserError) as refusal:
        EngineConfig(**keys)
    assert "sk-dummy" not in str(refusal.value)
