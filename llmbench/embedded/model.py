"""A transformers model, run on ragged batches."""

from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from llmbench.embedded.attention import RAGGED_ATTENTION, KVCache, RaggedBatch, Span
from llmbench.embedded.checkpoints import require_file
from llmbench.embedded.lora import Adapters
from llmbench.embedded.options import StartupError
from llmbench.embedded.packed_linear import pack_linear_layers

# Each is tested against transformers. Other architectures may keep state outside attention, and be silently wrong.
ARCHITECTURES = (
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "smollm3",
    "gemma3_text",
    "granite",
    "gpt2",
)


def read_config(source: str) -> Any:
    require_file(source, "config.json")
    config = AutoConfig.from_pretrained(source, trust_remote_code=False)
    if config.model_type not in ARCHITECTURES:
        raise StartupError(
            f"its architecture is {config.model_type}, and the embedded engine runs "
            f"{', '.join(ARCHITECTURES)}; use an external engine such as vLLM"
        )
    if getattr(config, "quantization_config", None):
        raise StartupError("it is quantized; use the unquantized model, or an external engine such as vLLM")
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") == "longrope":
        raise StartupError("it uses LongRoPE, which the embedded engine lacks; use an external engine")
    return config


class CacheLayout:
    """The shape of a model's KV cache."""

    def __init__(self, config: Any, device: torch.device, dtype: torch.dtype) -> None:
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        channels = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self._empty = torch.empty(config.num_hidden_layers, 2, heads, 0, channels, device=device, dtype=dtype)
        self.bytes_per_token: int = config.num_hidden_layers * 2 * heads * channels * dtype.itemsize

    def new_cache(self, max_tokens: int) -> KVCache:
        return KVCache(self._empty, max_tokens)


class Model:
    def __init__(self, source: str, config: Any, device: torch.device, dtype: torch.dtype) -> None:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            source, config=config, dtype=dtype, attn_implementation=RAGGED_ATTENTION, output_loading_info=True
        )
        module, report = loaded
        if report["missing_keys"]:  # transformers would fill them with noise
            raise StartupError(f"it is not a whole causal model: it lacks {min(report['missing_keys'])}")
        self.module = module.requires_grad_(False).to(device)
        pack_linear_layers(module)
        self.config, self.device, self.dtype = config, device, dtype
        self.layout = CacheLayout(config, device, dtype)
        self.adapters = Adapters(module, device, dtype)
        module.base_model.register_forward_hook(self._keep_hidden)

    def forward(self, tokens: list[int], spans: list[Span], logit_rows: list[int]) -> tuple[Tensor, Tensor]:
        """The float32 logits of `logit_rows`, and every token's last hidden state."""
        batch = RaggedBatch(spans)
        self.adapters.route(spans)
        output = self.module(
            input_ids=torch.tensor([tokens], device=self.device),
            position_ids=batch.positions,
            logits_to_keep=torch.tensor(logit_rows or [0], device=self.device),  # kernels need a row
            use_cache=False,
            ragged_batch=batch,
        )
        return output.logits[0, : len(logit_rows)].float(), self._hidden

    def _keep_hidden(self, _module: Any, _args: Any, output: Any) -> None:
        self._hidden: Tensor = output.last_hidden_state[0]
