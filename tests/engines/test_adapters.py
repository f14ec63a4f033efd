import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from llmbench.config.engine import LORA_MODULES, EngineConfig, LoraConfig
from llmbench.core.errors import UserError
from llmbench.engines.adapters import prepare_adapters

SHAPE = {
    "vocab_size": 99,
    "hidden_size": 64,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 24,
}


@pytest.fixture
def write_random(tmp_path_factory):
    model = tmp_path_factory.mktemp("model")
    (model / "config.json").write_text(json.dumps(SHAPE))

    def write(**keys):
        config = EngineConfig(model=str(model), lora=LoraConfig("random", **keys))
        return [Path(each.path) for each in prepare_adapters(config, tmp_path_factory.mktemp("adapters"))]

    return write


@pytest.mark.slow
def test_peft_loads_every_matrix_of_a_random_adapter_and_the_logits_change(write_random):
    import peft
    import torch
    import transformers

    (folder,) = write_random(count=1, rank=4, target_modules=LORA_MODULES)
    model, prompt = (
        transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**SHAPE)),
        torch.tensor([[1, 2, 3]]),
    )
    before = model(prompt).logits
    adapted = peft.PeftModel.from_pretrained(model, folder)
    matrices = [weight for name, weight in adapted.named_parameters() if "lora_" in name]
    assert len(matrices) == 2 * len(LORA_MODULES) * SHAPE["num_hidden_layers"]
    assert all(matrix.any() for matrix in matrices)
    assert not torch.allclose(adapted(prompt).logits, before, atol=1e-3)


def test_a_seed_gives_the_same_adapters_whatever_their_count_and_each_differs(write_random):
    def weights(**keys):
        return [(folder / "adapter_model.safetensors").read_bytes() for folder in write_random(**keys)]

    three = weights(count=3)
    assert weights(count=2) == three[:2]
    assert len({*three, *weights(count=3, seed=1)}) == 6


@pytest.mark.parametrize("rank", [4, 64])
def test_the_query_and_value_projections_change_as_much_at_every_rank(write_random, rank):
    tensors = load_file(write_random(count=1, rank=rank)[0] / "adapter_model.safetensors")
    assert {name.split(".")[-3] for name in tensors} == {"q_proj", "v_proj"}
    changes = [tensors[name.replace("_A", "_B")] @ tensors[name] for name in tensors if "lora_A" in name]
    assert np.concatenate(changes).astype(float).std() == pytest.approx(0.01, rel=0.15)


def test_a_model_of_another_layout_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"n_embd": 8}')
    with pytest.raises(UserError, match="hidden_size"):
        prepare_adapters(EngineConfig(model=str(tmp_path), lora=LoraConfig("random")), tmp_path)


def test_a_users_adapter_is_checked_and_its_highest_rank_read(tmp_path):
    config = EngineConfig(lora=LoraConfig("adapters", {"sql": str(tmp_path)}))
    with pytest.raises(UserError, match=r"engine\.lora\.adapters\.sql.*adapter_config\.json"):
        prepare_adapters(config, tmp_path)
    (tmp_path / "adapter_config.json").write_text('{"r": 8, "rank_pattern": {"v_proj": 32}}')
    assert [(each.name, each.rank) for each in prepare_adapters(config, tmp_path)] == [("sql", 32)]
