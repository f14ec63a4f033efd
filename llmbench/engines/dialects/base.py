"""What a dialect consists of, and the parts that several share."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from llmbench.config.engine import EngineConfig, LimitsConfig
from llmbench.config.sampling import SamplingConfig
from llmbench.engines.adapters import Adapter
from llmbench.engines.control import Control

Fields = dict[str, Any]


@dataclass
class Server:
    """What a running server tells of itself."""

    model: str
    owner: str | None = None
    tokenizer: str | None = None
    max_model_len: int | None = None
    vocab_size: int | None = None
    adapters: list[str] = field(default_factory=list)
    speculates: bool = False
    facts: dict[str, Any] = field(default_factory=dict)
    """For the provenance: `version`, `dtype`, `device` and the like."""


@dataclass(frozen=True)
class Launcher:
    command: tuple[str, ...]
    flags: Callable[[EngineConfig, list[Adapter], int], list[str]]
    """From the config, its adapters and the port."""
    install: str
    """How to get the command."""
    env: Mapping[str, str] = field(default_factory=dict)
    ready_path: str = "/health"


def name_adapter(server: Server, adapter: str | None) -> Fields:
    """vLLM reads `model` alone. SGLang reads `lora_path`, and without it runs the base model in silence."""
    return {"model": adapter, "lora_path": adapter} if adapter else {"model": server.model}


@dataclass(frozen=True)
class Dialect:
    owner: str | None
    """`owned_by` in the server's list of models."""
    cache: Literal["absent", "salt", "restart", "unknown"]
    """How a run escapes the last one's prefix cache."""
    fields: Mapping[str, str] = field(default_factory=dict)
    """The wire name of each sampling key that it takes beyond OpenAI's."""
    constants: Mapping[str, Any] = field(default_factory=dict)
    top_k_off: int = 0
    chat_cap_field: str = "max_completion_tokens"
    takes_token_ids: bool = True
    limits: LimitsConfig = field(default_factory=LimitsConfig)
    metrics: Mapping[str, str] = field(default_factory=dict)
    """Prometheus series to the names of `Sample` and `Acceptance`."""
    select_adapter: Callable[[Server, str | None], Fields] = name_adapter
    objections: Callable[[EngineConfig, SamplingConfig], Iterable[str]] | None = None
    """Why it can't honour a config, beyond `fields` and `limits`."""
    discover: Callable[[Control, Server], None] | None = None
    """Adds what the list of models does not tell."""
    clear_cache: Callable[[Control, Server], str | None] | None = None
    """For a server that can't be restarted. It returns what may be left in the cache."""
    launcher: Launcher | None = None


def same_names(*keys: str) -> dict[str, str]:
    return {key: key for key in keys}


def flags(options: Mapping[str, object]) -> list[str]:
    """True is a bare flag, and a list is several values. None, False and an empty list leave the flag out."""
    words = []
    for flag, value in options.items():
        if value is True:
            words.append(flag)
        elif value is not None and value is not False and value != []:
            words += [flag, *map(str, value if isinstance(value, list) else [value])]
    return words


def is_scalar(value: object) -> bool:
    return isinstance(value, str | int | float)
