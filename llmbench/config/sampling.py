"""The `sampling` group."""

from dataclasses import dataclass, field, fields
from typing import Any

from llmbench.config.rules import require_positive, require_range
from llmbench.errors import UserError

MAX_BIAS_ENTRIES = 1_000_000

# Request fields that the client sets, or that another key sets under a different name.
RESERVED_FIELDS = {
    "max_tokens": "set workload.output_len",
    "max_completion_tokens": "set workload.output_len",
    "n_predict": "set workload.output_len",
    "model": "set engine.model or workload.adapter_mix",
    "lora": "set workload.adapter_mix",
    "lora_path": "set workload.adapter_mix",
    "prompt": "set workload.path to a file of prompts",
    "messages": "set workload.path to a file of prompts",
    "stream": "every request is streamed",
    "stream_options": "every request is streamed with usage",
    "n": "each request is measured as one answer",
    "cache_salt": "each run salts the prefix cache itself",
    "repeat_penalty": "set sampling.repetition_penalty",
    "vllm_xargs": "set sampling.extra_args",
    "custom_params": "set sampling.extra_args",
}


@dataclass
class SamplingConfig:
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0 or -1: off
    min_p: float = 0.0
    seed: int | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[Any, float] = field(default_factory=dict)  # Hydra gives ids as text or as numbers
    logit_bias_file: str | None = None
    random_bias_count: int = 0
    random_bias_value: float = -100.0
    stop: Any = field(default_factory=list)  # one string or several; a list once validated
    ignore_eos: bool = False
    min_tokens: int = 0
    truncate_prompt_tokens: int | None = None
    extra_args: dict[str, Any] = field(default_factory=dict)
    extra_body: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_range("sampling.temperature", self.temperature, 0)
        require_positive("sampling.top_p", self.top_p, 1)
        require_range("sampling.top_k", self.top_k, -1)
        require_range("sampling.min_p", self.min_p, 0, 1)
        require_range("sampling.seed", self.seed, 0, 2**63 - 1)
        require_range("sampling.frequency_penalty", self.frequency_penalty, -2, 2)
        require_range("sampling.presence_penalty", self.presence_penalty, -2, 2)
        require_positive("sampling.repetition_penalty", self.repetition_penalty)
        require_range("sampling.random_bias_count", self.random_bias_count, 0, MAX_BIAS_ENTRIES)
        require_range("sampling.random_bias_value", self.random_bias_value, -100, 100)
        require_range("sampling.min_tokens", self.min_tokens, 0)
        require_positive("sampling.truncate_prompt_tokens", self.truncate_prompt_tokens)
        self.top_k = max(self.top_k, 0)
        self.logit_bias = validated_bias("sampling.logit_bias", self.logit_bias)
        self.stop = _validated_stop(self.stop)
        _refuse_collisions("extra_args", self.extra_args)
        _refuse_collisions("extra_body", self.extra_body)


def validated_bias(key: str, bias: dict[Any, Any]) -> dict[int, float]:
    """Ids become integers. Where one is given as both text and number, the last wins."""
    for token, value in bias.items():
        if not str(token).isdecimal():
            raise UserError(f"{key} maps token ids (whole numbers from 0) to biases, and {token!r} is no id")
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise UserError(f"{key}.{token} must be a number in [-100, 100], not {value!r}")
        require_range(f"{key}.{token}", value, -100, 100)
    return {int(token): float(value) for token, value in bias.items()}


def _validated_stop(stop: Any) -> list[str]:
    strings = [] if stop is None else stop if isinstance(stop, list) else [stop]
    if not all(isinstance(each, str) and each for each in strings):
        raise UserError(
            f"sampling.stop must be a non-empty string or a list of them (quote it), not {stop!r}"
        )
    return strings


def _refuse_collisions(mapping: str, extras: dict[str, Any]) -> None:
    ways_out = {each.name: f"set sampling.{each.name}" for each in fields(SamplingConfig)} | RESERVED_FIELDS
    for name in extras:
        if name in ways_out:
            raise UserError(
                f"sampling.{mapping}.{name} collides with a field of llmbench's: {ways_out[name]}"
            )
