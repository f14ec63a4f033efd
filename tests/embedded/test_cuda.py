"""The engine on a GPU, with tiny random models."""

import json
import subprocess

import peft
import pytest
import torch

from llmbench.embedded.processors import NoRepeatNGram
from llmbench.engines import gpus
from tests.commands import llmbench
from tests.embedded.support import (
    acceptance,
    call,
    outputs,
    random_prompts,
    reference_greedy,
    reference_model,
    request,
    running_server,
    save_eagle_head,
    start_engine,
    variant,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]

PROMPTS = random_prompts(1, 9, 37, 130)
SETTINGS = (
    {},
    {"adapter": "everywhere", "frequency_penalty": 0.5, "presence_penalty": 0.2, "repetition_penalty": 1.2},
    {"logit_bias": dict.fromkeys(range(20, 256), -100.0), "min_tokens": 20},
    {"logit_bias": {5: 9.0}, "processors": (NoRepeatNGram({"no_repeat_ngram_size": 3}, None),)},
    {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "min_p": 0.02, "seed": 1},
)


def mixed_batch():
    return [request(prompt, 24, ignore_eos=True, **setting) for prompt in PROMPTS for setting in SETTINGS]


@pytest.fixture(scope="module")
def engine(tiny_model, tiny_adapters):
    return variant(start_engine(tiny_model, device="cuda", adapters=tiny_adapters), prefill_tokens=50)


@pytest.fixture(scope="module")
def drafters(tmp_path_factory, engine, tiny_draft):
    head = save_eagle_head(tmp_path_factory.mktemp("head"), engine, PROMPTS, 24, epochs=100)
    return {"ngram": None, "draft": tiny_draft, "eagle": head}


def test_greedy_tokens_equal_those_of_transformers_and_peft(engine, tiny_model, tiny_adapters):
    references = {None: reference_model(tiny_model).cuda()} | {
        name: peft.PeftModel.from_pretrained(reference_model(tiny_model), folder).cuda()
        for name, folder in tiny_adapters.items()
    }
    cases = [(prompt, name) for prompt in PROMPTS for name in references]
    actual = outputs(engine, [request(prompt, 16, name) for prompt, name in cases])
    assert actual == [reference_greedy(references[name], prompt, 16) for prompt, name in cases]


def test_penalties_bias_and_seeded_sampling_give_what_the_cpu_gives(engine, tiny_engine):
    assert outputs(engine, mixed_batch()) == outputs(tiny_engine, mixed_batch())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("method", ["ngram", "draft", "eagle"])
def test_speculation_is_exact_in_float32_and_close_in_16_bits(
    engine, drafters, tiny_model, tiny_adapters, method, dtype
):
    options = {"speculative_method": method, "speculative_model": drafters[method], "ngram_min": 1}
    batch, expected = mixed_batch(), outputs(engine, mixed_batch())
    speculating = start_engine(tiny_model, device="cuda", dtype=dtype, adapters=tiny_adapters, **options)
    accepted, drafted = acceptance(speculating.generate(batch))
    assert 0 < accepted < drafted
    if dtype == "float32":
        assert [seq.output for seq in batch] == expected
    else:
        assert sum(seq.output[:3] == tokens[:3] for seq, tokens in zip(batch, expected, strict=True)) >= 12


def test_the_server_picks_the_gpu_and_a_16_bit_type(tiny_model):
    with running_server("--model", tiny_model) as (url, _):
        version = json.loads(call(f"{url}/version")[1])
        reply = json.loads(call(f"{url}/v1/completions", {"prompt": "Hi", "ignore_eos": True})[1])
    assert version["device"] == "cuda"
    assert version["dtype"] in ("bfloat16", "float16")
    assert reply["usage"]["completion_tokens"] == 16


def test_a_run_samples_the_gpu_that_its_engine_took(tiny_model, tmp_path):
    load = ["workload=poisson", "workload.concurrency=8", "workload.duration_s=6", "mlflow.enabled=false"]
    result = llmbench(f"engine.model={tiny_model}", "engine/lora=random", *load, folder=tmp_path)
    summary = result.summary
    assert (result.status, result.json("provenance.json")["engine"]["gpus"]) == (
        0,
        [torch.cuda.get_device_name()],
    )
    assert 0 < summary["mean_gpu_utilization"] <= 1
    assert summary["max_gpu_memory_gib"] > 0.25
    # The energy counter and the power gauge are separate readings, so each checks the other's unit.
    assert summary["gpu_energy_j"] == pytest.approx(
        summary["mean_gpu_power_w"] * summary["duration"], rel=0.2
    )
    assert summary["joules_per_output_token"] == pytest.approx(
        summary["gpu_energy_j"] / summary["total_output_tokens"], rel=0.2
    )
    assert "J per output token" in result.out


def test_the_sampled_memory_is_what_nvidia_smi_shows(engine):
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    shown_mib = [int(each) for each in subprocess.check_output(query, text=True).split()]
    assert [used / 2**20 for used in gpus.memory_in_use().values()] == pytest.approx(shown_mib, abs=16)
