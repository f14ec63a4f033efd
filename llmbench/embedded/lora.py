"""PEFT LoRA adapters, applied to each request's own rows of a batch. Nothing is merged or swapped."""

import json
import math
import re
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from llmbench.embedded.attention import Span
from llmbench.embedded.checkpoints import loading, read_tensors, require_file
from llmbench.embedded.options import StartupError

_TENSOR_NAME = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
_UNSUPPORTED_SETTINGS = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "modules_to_save",
    "monteclora_config",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_dora",
    "use_qalora",
)
# The other initialisations (PiSSA, OLoRA, LoftQ and so on) also change the base model's weights.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")

Factors = tuple[Tensor, Tensor]  # A as [in, rank], and the scaled B as [rank, out]


class Adapters:
    """Hooks into the linear layers of `root` that an adapter targets."""

    def __init__(self, root: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        self._root, self._device, self._dtype = root, device, dtype
        self._factors: dict[str, dict[str, Factors]] = {}  # by layer, then by adapter
        self._routes: list[tuple[str, slice]] = []

    def load(self, name: str, source: str) -> None:
        with loading(f"adapter {name!r} from {source}"):
            config = json.loads(require_file(source, "adapter_config.json").read_bytes())
            _check_features(config)
            tensors = read_tensors(require_file(source, "adapter_model.safetensors", "adapter_model.bin"))
            for path in _target_layers(tensors):
                factors = self._fit(path, tensors, config)
                if path not in self._factors:
                    self._factors[path] = {}
                    hook = partial(self._add_updates, self._factors[path])
                    self._root.get_submodule(path).register_forward_hook(hook)
                self._factors[path][name] = factors

    def route(self, spans: list[Span]) -> None:
        """Set the adapter of each row in the next pass. Neighbouring rows with one adapter share a product."""
        self._routes, row = [], 0
        for name, neighbours in groupby(spans, key=lambda span: span.adapter):
            count = sum(span.stop - span.start for span in neighbours)
            if name is not None:
                self._routes.append((name, slice(row, row + count)))
            row += count

    def _add_updates(
        self, factors: dict[str, Factors], _: nn.Module, args: tuple[Tensor, ...], output: Tensor
    ) -> None:
        inputs, outputs = args[0].flatten(0, -2), output.view(-1, output.shape[-1])
        for name, rows in self._routes:
            if name in factors:
                down, up = factors[name]
                outputs[rows].addmm_(inputs[rows].mm(down), up)

    def _fit(self, path: str, tensors: dict[str, Tensor], config: dict[str, Any]) -> Factors:
        try:
            layer = self._root.get_submodule(path)
        except AttributeError:
            layer = None
        if layer is None or not hasattr(layer, "in_features"):
            raise StartupError(f"it doesn't fit the model, which has no linear layer {path}")
        down, up = (tensors.get(f"base_model.model.{path}.lora_{factor}.weight") for factor in "AB")
        if down is None or up is None:
            raise StartupError(f"{path} needs both lora_A and lora_B")
        rank = _setting_for(path, config.get("rank_pattern"), config.get("r", 8))
        needed = [(rank, layer.in_features), (layer.out_features, rank)]
        if (found := [tuple(down.shape), tuple(up.shape)]) != needed:
            raise StartupError(f"it doesn't fit the model: {path} needs shapes {needed}, and it has {found}")
        alpha = _setting_for(path, config.get("alpha_pattern"), config.get("lora_alpha", 8))
        scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
        return (
            down.T.contiguous().to(self._device, self._dtype),
            (up.T.float() * scale).contiguous().to(self._device, self._dtype),
        )


def _check_features(config: dict[str, Any]) -> None:
    unsupported = [key for key in _UNSUPPORTED_SETTINGS if config.get(key)]
    for key, allowed in (
        ("peft_type", ("LORA",)),
        ("bias", ("none",)),
        ("init_lora_weights", _PLAIN_INITIALISATIONS),
    ):
        if config.get(key, allowed[0]) not in allowed:
            unsupported.append(f"{key}={config[key]}")
    if unsupported:
        raise StartupError(
            f"it uses {', '.join(unsupported)}; the embedded engine runs plain LoRA and rsLoRA"
        )


def _target_layers(tensors: dict[str, Tensor]) -> set[str]:
    paths = set()
    for key in tensors:
        match = _TENSOR_NAME.fullmatch(key)
        if match is None or match[1] == "lm_head":
            raise StartupError(f"it holds {key}; only the decoder's linear layers can be adapted")
        paths.add(match[1])
    if not paths:
        raise StartupError("it holds no weights")
    return paths


def _setting_for(path: str, patterns: dict[str, float] | None, default: float) -> float:
    """PEFT's rule: the first pattern that matches the end of a layer's name overrides the default."""
    matches = (value for key, value in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({key})", path))
    return next(matches, default)
