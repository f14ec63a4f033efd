import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file

from llmbench.embedded.options import StartupError
from tests.embedded.support import (
    outputs,
    random_prompts,
    reference_greedy,
    reference_model,
    request,
    save_adapter,
    save_model,
    start_engine,
    variant,
)


def test_each_adapter_in_a_mixed_batch_equals_peft(tiny_model, tiny_adapters, tiny_engine):
    references = {None: reference_model(tiny_model)} | {
        name: peft.PeftModel.from_pretrained(reference_model(tiny_model), folder)
        for name, folder in tiny_adapters.items()
    }
    cases = [(prompt, name) for prompt in random_prompts(5, 40) for name in references]
    actual = outputs(variant(tiny_engine, prefill_tokens=32), [request(p, 24, name) for p, name in cases])
    assert actual == [reference_greedy(references[name], prompt, 24) for prompt, name in cases]
    assert len(set(map(tuple, actual))) == len(cases), "each adapter must change the output"


def test_an_adapter_saved_as_bin_is_served(tmp_path, tiny_model, tiny_adapters):
    source = Path(tiny_adapters["plain"])
    shutil.copy(source / "adapter_config.json", tmp_path)
    torch.save(load_file(source / "adapter_model.safetensors"), tmp_path / "adapter_model.bin")
    engine = start_engine(tiny_model, adapters={"a": str(source), "b": str(tmp_path)})
    first, second, base = outputs(engine, [request([1, 2, 3], adapter=name) for name in ("a", "b", None)])
    assert first == second != base


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "bias=all"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights=pissa"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens.lora_embedding"),
        ({"target_modules": ["lm_head"]}, "lm_head"),
    ],
)
def test_a_missing_peft_feature_is_refused_by_name(tmp_path, tiny_model, settings, cause):
    with pytest.raises(StartupError, match=f"adapter 'mine'.*{cause}"):
        start_engine(tiny_model, adapters={"mine": save_adapter(tmp_path, tiny_model, 0, **settings)})


@pytest.mark.parametrize("other", [{"hidden_size": 32}, {"num_hidden_layers": 3}])
def test_an_adapter_for_another_model_is_refused(tmp_path, tiny_model, other):
    adapter = save_adapter(tmp_path / "adapter", save_model(tmp_path / "other", **other), 0)
    with pytest.raises(StartupError, match=r"adapter 'mine'.*doesn't fit the model"):
        start_engine(tiny_model, adapters={"mine": adapter})


def test_a_folder_that_is_not_a_lora_adapter_is_refused(tmp_path, tiny_model):
    def refusal(folder):
        with pytest.raises(StartupError, match="adapter 'mine'") as caught:
            start_engine(tiny_model, adapters={"mine": str(folder)})
        return str(caught.value)

    assert "no such folder" in refusal(tmp_path / "absent")
    assert "no adapter_config.json" in refusal(tmp_path)
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "IA3"}))
    assert "peft_type=IA3" in refusal(tmp_path)
