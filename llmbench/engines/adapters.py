"""The adapters that an engine is launched with: the user's, or random ones in PEFT's format."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llmbench.config.engine import EngineConfig, LoraConfig
from llmbench.core.errors import UserError

# A random adapter changes each weight by this share of the standard deviation of the model's initial weights.
STRENGTH = 0.5


@dataclass(frozen=True)
class Adapter:
    name: str
    path: str
    rank: int | None = None


def prepare_adapters(config: EngineConfig, folder: Path) -> list[Adapter]:
    """Random adapters are written under `folder`."""
    lora = config.lora
    if not lora.names:
        return []
    if lora.name == "adapters":
        return [_own_adapter(name, str(Path(path).expanduser())) for name, path in lora.adapters.items()]
    model = read_model_json("engine.model", config.model or "", "config.json")
    try:
        shapes = _weight_shapes(model, lora.target_modules)
    except (KeyError, TypeError) as error:
        raise UserError(
            f"engine/lora=random is for models laid out like Llama or Qwen, and the config.json of "
            f"{config.model} has no usable {error}. Bring adapters with engine/lora=adapters"
        ) from None
    weight_std = STRENGTH * (model.get("initializer_range") or 0.02)
    for index, name in enumerate(lora.names):
        _write_random(folder / name, config.model, lora, shapes, weight_std, index)
    return [Adapter(name, str(folder / name), lora.rank) for name in lora.names]


def _own_adapter(name: str, path: str) -> Adapter:
    if path.lower().endswith(".gguf"):
        return Adapter(name, path)
    key = f"engine.lora.adapters.{name}"
    peft = read_model_json(key, path, "adapter_config.json")
    if not isinstance(peft.get("r"), int):
        raise UserError(f"{key}: {path} is not a LoRA adapter: its adapter_config.json has no rank `r`")
    return Adapter(name, path, max([peft["r"], *(peft.get("rank_pattern") or {}).values()]))


def read_model_json(key: str, source: str, filename: str) -> dict[str, Any]:
    try:
        if Path(source).exists() or source.startswith(("/", ".")):
            return dict(json.loads((Path(source) / filename).read_bytes()))
        from huggingface_hub import hf_hub_download

        return dict(json.loads(Path(hf_hub_download(source, filename)).read_bytes()))
    except Exception as error:  # the hub's errors share no base class
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{key} must be a folder or a Hugging Face name with a valid {filename}, and {source} is not: {cause}"
        ) from None


def _weight_shapes(model: dict[str, Any], modules: list[str]) -> dict[str, tuple[int, int]]:
    """The numbers of outputs and inputs of each projection, by its path in the model."""
    hidden, heads, inner = model["hidden_size"], model["num_attention_heads"], model["intermediate_size"]
    head_dim = model.get("head_dim") or hidden // heads
    query, key_value = heads * head_dim, (model.get("num_key_value_heads") or heads) * head_dim
    layer = {
        "self_attn.q_proj": (query, hidden),
        "self_attn.k_proj": (key_value, hidden),
        "self_attn.v_proj": (key_value, hidden),
        "self_attn.o_proj": (hidden, query),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    return {
        f"model.layers.{index}.{path}": shape
        for index in range(model["num_hidden_layers"])
        for path, shape in layer.items()
        if path.partition(".")[2] in modules
    }


def _write_random(
    folder: Path,
    model: str | None,
    lora: LoraConfig,
    shapes: dict[str, tuple[int, int]],
    weight_std: float,
    index: int,
) -> None:
    import numpy as np
    from safetensors.numpy import save_file

    random = np.random.default_rng([lora.seed, index])
    # An entry of B·A sums `rank` products, so this gives it the same spread at every rank.
    std = (weight_std / lora.rank**0.5) ** 0.5
    tensors = {
        f"base_model.model.{path}.lora_{matrix}.weight": random.normal(0, std, shape).astype(np.float16)
        for path, (outputs, inputs) in shapes.items()
        for matrix, shape in (("A", (lora.rank, inputs)), ("B", (outputs, lora.rank)))
    }
    peft = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model,
        "r": lora.rank,
        "lora_alpha": lora.rank,
        "target_modules": lora.target_modules,
        "bias": "none",
    }
    folder.mkdir(parents=True)
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    (folder / "adapter_config.json").write_text(json.dumps(peft, indent=2))
