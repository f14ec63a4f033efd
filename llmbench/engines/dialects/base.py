"""The `Dialect` type, which describes one kind of server, and the helpers that several dialects share."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Literal

from llmbench.config.engine import EngineConfig, LimitsConfig
from llmbench.config.sampling import SamplingConfig
from llmbench.endpoints.base import Fields
from llmbench.engines.adapters import Adapter
from llmbench.engines.control import Control


@dataclass
class ServerInfo:
    """The facts that discovery finds about a running server."""

    model: str
    owner: str | None = None
    tokenizer: str | None = None
    max_model_len: int | None = None
    max_request_tokens: int | None = None
    """The most input and output tokens together, where that is less than the context."""
    max_input_tokens: int | None = None
    vocab_size: int | None = None
    adapters: list[str] = field(default_factory=list)
    speculates: bool = False
    drafter_remembers: bool = False
    """Whether it drafts from the answers to earlier requests."""
    pads_drafts: bool = False
    """Whether it fills a short or missing n-gram draft up to full length, which lowers the acceptance rate."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The settings in effect that change its speed, under names common to all servers, such as `max_batch`."""
    facts: dict[str, Any] = field(default_factory=dict)
    """For the provenance: `version`, `dtype`, `device` and the like."""

    def note_settings(self, **settings: Any) -> None:
        self.settings |= {name: value for name, value in settings.items() if value is not None}


@dataclass(frozen=True)
class Launcher:
    command: tuple[str, ...]
    flags: Callable[[EngineConfig, list[Adapter], int], list[str]]
    """Builds the command's flags from the config, the adapters and the port."""
    install: str
    """How to install the command, for the error when it is missing."""
    env: Mapping[str, str] = field(default_factory=dict)
    ready_path: str = "/health"
    flag_aliases: Mapping[str, str] = field(default_factory=dict)
    """Other spellings of the flags that `flags` gives."""
    prepare: Callable[[EngineConfig], Mapping[str, str]] | None = None
    """Checks the model files before a launch, and returns the variables that this config needs."""
    endpoint_flags: Callable[[EngineConfig, Collection[str]], list[str]] | None = None
    """Returns the flags that the server needs in order to serve these endpoints."""
    rendezvous_variable: str | None = None
    """The variable that tells torch's ranks where to meet. Without it, they listen on every interface."""


def name_adapter(server: ServerInfo, adapter: str | None) -> Fields:
    """vLLM reads the adapter from `model`. SGLang reads `lora_path`, and silently runs the base model without it."""
    return {"model": adapter, "lora_path": adapter} if adapter else {"model": server.model}


@dataclass(frozen=True)
class Dialect:
    owner: str | None
    """`owned_by` in the server's list of models."""
    cache: Literal["absent", "salt", "restart", "unknown"]
    """How a run avoids the prefix cache that earlier runs filled."""
    unsalted_endpoints: tuple[str, ...] = ()
    """The APIs on which the server ignores `cache_salt`."""
    fields: Mapping[str, str] = field(default_factory=dict)
    """For each `sampling` key that the server takes beyond OpenAI's, the name of its field in a request."""
    keys_by_api: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For an API, the keys that the server reads beyond that API's own. An API that is not listed gets `fields`."""
    endpoints: tuple[str, ...] | None = None
    """The only APIs that the server has. None means that it may have any."""
    endpoints_without_adapters: tuple[str, ...] = ()
    """The APIs on which a request cannot choose its adapter."""
    applies_all_adapters: bool = False
    """Whether a request that chooses no adapter gets all of them, and not the base model."""
    adapter_endpoints: tuple[str, ...] = ()
    """The APIs on which a request is known to get the adapter that it names. On another, the preflight must see it."""
    constants: Mapping[str, Any] = field(default_factory=dict)
    """Fields that every generating request carries."""
    top_k_off: int = 0
    chat_cap_field: str = "max_completion_tokens"
    takes_token_ids: bool = True
    limits: LimitsConfig = field(default_factory=LimitsConfig)
    metrics: Mapping[str, str] = field(default_factory=dict)
    """For each Prometheus series, its name in `Sample` or `Acceptance`."""
    select_adapter: Callable[[ServerInfo, str | None], Fields] = name_adapter
    objections: Callable[[EngineConfig, SamplingConfig], Iterable[str]] | None = None
    """Yields each reason why the server cannot honour a config, beyond those that `fields` and `limits` give."""
    discover: Callable[[Control, ServerInfo, EngineConfig], None] | None = None
    """Adds the facts that the server's list of models lacks."""
    clear_cache: Callable[[Control, ServerInfo], str | None] | None = None
    """Empties the prefix cache without a restart. It returns None on success, and otherwise advice for the user."""
    clear_drafter: Callable[[Control, ServerInfo], str | None] | None = None
    """The same for a drafter's memory of earlier answers."""
    count_requests: Callable[[Control], int | None] | None = None
    """Counts the running and queued requests, for a server whose metrics may be off."""
    is_unused: Callable[[Control], bool] | None = None
    """Whether the server has served no request yet, so that its caches are empty."""
    launcher: Launcher | None = None


PENALTIES = ("frequency_penalty", "presence_penalty", "repetition_penalty")


def flags(options: Mapping[str, object]) -> list[str]:
    """True is a bare flag, and a list is several values. None, False and an empty list leave the flag out."""
    words = []
    for flag, value in options.items():
        if value is True:
            words.append(flag)
        elif value is not None and value is not False and value != []:
            words += [flag, *map(str, value if isinstance(value, list) else [value])]
    return words


def overridden_keys(config: EngineConfig, dialect: Dialect) -> Iterator[str]:
    """Yields an error for each config key whose flag is also in `engine.args`, where it would silently win."""
    if not config.args or not (launcher := dialect.launcher):
        return
    without = {
        "engine.dtype": replace(config, dtype=None),
        "engine.max_model_len": replace(config, max_model_len=None),
        "engine.max_batch": replace(config, max_batch=None),
        "engine.gpu.memory_fraction": replace(config, gpu=replace(config.gpu, memory_fraction=None)),
        "engine.gpu.tensor_parallel": replace(config, gpu=replace(config.gpu, tensor_parallel=1)),
    }
    given = {word.partition("=")[0].replace("_", "-") for word in config.args}
    given = {launcher.flag_aliases.get(flag, flag) for flag in given}
    with_keys = launcher.flags(config, [], 0)
    for key, other in without.items():
        without_key = launcher.flags(other, [], 0)
        for flag in sorted(given.intersection(with_keys)):
            value = flag_value(with_keys, flag) or "--"
            if (
                flag.startswith("--")
                and not value.startswith("--")
                and value != flag_value(without_key, flag)
            ):
                yield f"{flag} in engine.args would override {key}. Set only one of them"


def flag_value(args: list[str], *names: str) -> str | None:
    """The last value that the user's own arguments give a flag."""
    words = [part for word in args for part in (word.split("=", 1) if word.startswith("-") else [word])]
    values = [value for flag, value in pairwise(words) if flag in names]
    return values[-1] if values else None


def is_scalar(value: object) -> bool:
    return isinstance(value, str | int | float)
