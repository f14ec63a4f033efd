import pytest
import torch
from torch import nn

from llmbench.embedded.model import ARCHITECTURES
from llmbench.embedded.packed_linear import PackedLinear, pack_linear_layers
from tests.embedded.support import (
    outputs,
    random_prompts,
    reference_greedy,
    reference_model,
    request,
    save_model,
    start_engine,
    variant,
)

MIXED_LAYERS = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
FAMILY_SETTINGS = {
    "llama": {"head_dim": 32, "tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 12},
    "qwen2": {"use_sliding_window": True, **MIXED_LAYERS},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "smollm3": {"no_rope_layers": [1, 0]},
    "gemma3_text": MIXED_LAYERS,
    "granite": {"attention_multiplier": 0.4, "residual_multiplier": 0.7, "logits_scaling": 2.0},
    "gpt2": {"num_key_value_heads": "omit", "head_dim": "omit"},
}


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_each_architecture_equals_transformers_in_a_chunked_batch(tmp_path, family):
    folder = save_model(tmp_path, family, **FAMILY_SETTINGS.get(family, {}))
    prompts, reference = random_prompts(1, 7, 30, 61), reference_model(folder)
    engine = variant(start_engine(folder), prefill_tokens=17)
    assert outputs(engine, [request(p) for p in prompts]) == [
        reference_greedy(reference, p, 16) for p in prompts
    ]


def test_bfloat16_mostly_agrees_with_float32(tiny_model, tiny_engine):
    prompts = random_prompts(*range(5, 45))
    low, high = (
        outputs(engine, [request(p, 2) for p in prompts])
        for engine in (start_engine(tiny_model, dtype="bfloat16"), tiny_engine)
    )
    assert sum(a == b for a, b in zip(low, high, strict=True)) >= 30


def test_only_weights_that_float16_holds_are_packed():
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 64)).requires_grad_(False)
    layers[0].weight.copy_(torch.randn(64, 64).bfloat16())
    layers[2].weight.copy_(layers[0].weight * 2**20)
    inputs = torch.randn(5, 64)
    expected = layers[0](inputs)
    pack_linear_layers(layers)
    assert [type(layer) for layer in layers[1:]] == [nn.Linear, nn.Linear]
    if not isinstance(layers[0], PackedLinear):
        pytest.skip("this CPU has no FBGEMM kernels")
    torch.testing.assert_close(layers[0](inputs), expected)
