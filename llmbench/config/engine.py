"""The `engine` group, with its `gpu`, `lora` and `speculative` groups."""

import re
import shlex
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from llmbench.config.rules import require_choice, require_positive, require_range
from llmbench.core.errors import UserError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENGINES = ["embedded", "vllm", "sglang", "llamacpp", "openai"]
SPECULATIVE_METHODS = ["none", "ngram", "draft", "eagle", "eagle3", "mtp"]
LORA_MODULES = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
EXTENSIONS = [
    "top_k",
    "min_p",
    "repetition_penalty",
    "ignore_eos",
    "min_tokens",
    "truncate_prompt_tokens",
    "cache_salt",
    "max_completion_tokens",
    "token_ids",
]
ROUTINGS = ["round_robin", "sticky"]
PRICE_KEYS = ("usd_per_hour", "usd_per_million_input_tokens", "usd_per_million_output_tokens")
MAX_REPLICAS = 256
MAX_ADAPTERS = 1024
MAX_RANK = 512
MAX_DRAFT_TOKENS = 64


@dataclass
class GpuConfig:
    name: str = "auto"
    devices: Any = field(default_factory=list)  # one index or UUID, or several; a list of text once validated
    tensor_parallel: int = 1
    memory_fraction: float | None = None

    def __post_init__(self) -> None:
        require_choice("engine.gpu.name", self.name, ["auto", "cpu", "single", "tensor_parallel"])
        require_range("engine.gpu.tensor_parallel", self.tensor_parallel, 1)
        require_positive("engine.gpu.memory_fraction", self.memory_fraction, 1)
        self.devices = _items(self.devices)
        if not all(re.fullmatch(r"\d+|(GPU|MIG)-[\w/-]+", device) for device in self.devices):
            raise UserError(
                f"engine.gpu.devices must be GPU indices or UUIDs, as in [0,1], not {self.devices}"
            )
        if self.name == "cpu" and (self.devices or self.tensor_parallel > 1 or self.memory_fraction):
            raise UserError("engine/gpu=cpu takes no engine.gpu.devices, tensor_parallel or memory_fraction")
        if self.name == "single" and max(len(self.devices), self.tensor_parallel) > 1:
            raise UserError("engine/gpu=single uses one GPU. For several, use engine/gpu=tensor_parallel")
        if self.devices and len(set(self.devices)) < self.tensor_parallel:
            raise UserError(
                f"engine.gpu.tensor_parallel={self.tensor_parallel} needs as many GPUs, "
                f"and engine.gpu.devices names {len(set(self.devices))}"
            )


@dataclass
class LoraConfig:
    name: str = "none"
    adapters: dict[str, str] = field(default_factory=dict)
    count: int = 4
    rank: int = 16
    seed: int = 0
    target_modules: Any = field(default_factory=lambda: ["q_proj", "v_proj"])

    def __post_init__(self) -> None:
        require_choice("engine.lora.name", self.name, ["none", "adapters", "random"])
        require_range("engine.lora.count", self.count, 0, MAX_ADAPTERS)
        require_range("engine.lora.rank", self.rank, 1, MAX_RANK)
        require_range("engine.lora.seed", self.seed, 0)
        self.target_modules = _items(self.target_modules)
        for module in self.target_modules or [""]:
            require_choice("engine.lora.target_modules", module, LORA_MODULES)
        if self.name == "adapters" and not self.adapters:
            raise UserError(
                "engine/lora=adapters needs at least one adapter: add +engine.lora.adapters.NAME=PATH"
            )
        for name in self.adapters:
            # SGLang reads a colon as BASE:ADAPTER, and results list the bare model as "base".
            if not re.fullmatch(r"\w[\w./-]*", name) or name == "base":
                raise UserError(
                    f"engine.lora.adapters: {name!r} must be letters, digits and _./-, and not 'base'"
                )

    @property
    def names(self) -> list[str]:
        """The adapters that a launched engine serves."""
        if self.name == "random":
            return [f"random-{index}" for index in range(self.count)]
        return list(self.adapters) if self.name == "adapters" else []


@dataclass
class SpeculativeConfig:
    method: str = "none"
    num_tokens: int = 4
    model: str | None = None
    ngram_min: int = 2
    ngram_max: int = 4

    def __post_init__(self) -> None:
        require_choice("engine.speculative.method", self.method, SPECULATIVE_METHODS)
        require_range("engine.speculative.num_tokens", self.num_tokens, 1, MAX_DRAFT_TOKENS)
        require_range("engine.speculative.ngram_min", self.ngram_min, 1)
        require_range("engine.speculative.ngram_max", self.ngram_max, self.ngram_min)

    @property
    def needs_model(self) -> bool:
        """The other methods ignore `model`, so that one sweep can compare all the methods."""
        return self.method in ("draft", "eagle", "eagle3")


@dataclass
class LimitsConfig:
    """The largest values that a server accepts. Where the user sets None, the dialect's limit applies."""

    logit_bias_entries: int | None = None
    stop_strings: int | None = None
    temperature: float | None = None
    repetition_penalty: float | None = None

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            require_range(f"engine.limits.{name}", limit, 0)


@dataclass
class EngineConfig:
    name: str = "embedded"
    model: str | None = None
    tokenizer: str | None = None
    url: Any = field(default=None, repr=False)  # one address or a list of replicas; it may hold credentials
    routing: str = "round_robin"
    api_key_env: str | None = None
    dtype: str | None = None
    max_model_len: int | None = None
    max_batch: int | None = None
    logits_processors: Any = field(default_factory=list)
    command: Any = None  # a command line or a list of words; a list once validated, like `args`
    args: Any = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict, repr=False)
    port: int | None = None
    startup_timeout_s: float = 1800.0  # an attached server is waited for only if this is changed
    extensions: Any = field(default_factory=list)
    limits: LimitsConfig = field(default_factory=LimitsConfig)
    gpu: GpuConfig = field(default_factory=GpuConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    speculative: SpeculativeConfig = field(default_factory=SpeculativeConfig)
    # These only price the results. Configs that differ in them alone are equal, and so share one server.
    usd_per_hour: float | None = field(default=None, compare=False)  # of one replica
    gpus: float | None = field(default=None, compare=False)  # of one replica; a MIG slice is a fraction
    usd_per_million_input_tokens: float | None = field(default=None, compare=False)
    usd_per_million_output_tokens: float | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        require_choice("engine.name", self.name, ENGINES)
        require_positive("engine.max_model_len", self.max_model_len)
        require_positive("engine.max_batch", self.max_batch)
        require_range("engine.port", self.port, 1, 65535)
        require_positive("engine.startup_timeout_s", self.startup_timeout_s)
        self.command = _words("engine.command", self.command)
        self.args = _words("engine.args", self.args)
        self.logits_processors = _items(self.logits_processors)
        self.extensions = _items(self.extensions)
        for extension in self.extensions:
            require_choice("engine.extensions", extension, EXTENSIONS)
        if self.extensions and self.name != "openai":
            raise UserError(
                f"engine.extensions is only for engine=openai. Remove it: llmbench already knows which fields "
                f"engine={self.name} takes"
            )
        if self.api_key_env is not None and not re.fullmatch(r"[A-Za-z_]\w*", self.api_key_env):
            raise UserError("engine.api_key_env must be the name of an environment variable, not the key")
        require_choice("engine.routing", self.routing, ROUTINGS)
        self._validate_prices()
        if self.url is None:
            self._validate_launch()
        else:
            _validate_urls(self.urls)
            self._refuse_launch_settings()

    @property
    def urls(self) -> list[str]:
        """The address of each replica that is attached. A launched engine has none."""
        return [] if self.url is None else self.url if isinstance(self.url, list) else [self.url]

    def _validate_prices(self) -> None:
        for key in PRICE_KEYS:
            require_range(f"engine.{key}", getattr(self, key), 0)
        require_positive("engine.gpus", self.gpus)
        per_token = [self.usd_per_million_input_tokens, self.usd_per_million_output_tokens]
        if self.usd_per_hour is not None and per_token != [None, None]:
            raise UserError(
                "A server is priced by the hour or by the token, not both. Set engine.usd_per_hour, or set "
                "engine.usd_per_million_input_tokens and engine.usd_per_million_output_tokens"
            )

    def _validate_launch(self) -> None:
        if self.name == "openai":
            raise UserError("engine=openai launches nothing: set engine.url to a running server's address")
        if self.model is None and self.name != "llamacpp":
            self.model = DEFAULT_MODEL
        if any(word.partition("=")[0] == "--port" for word in self.args):
            raise UserError("engine.args cannot hold --port: set engine.port")
        if "CUDA_VISIBLE_DEVICES" in self.env and (self.gpu.devices or self.gpu.name == "cpu"):
            raise UserError(
                "engine.env.CUDA_VISIBLE_DEVICES would override the GPUs chosen in engine.gpu. Set only one"
            )
        method = self.speculative.method
        if self.name == "embedded" and method in ("eagle3", "mtp"):
            raise UserError(
                f"engine/speculative={method} is for external engines, such as engine=vllm or engine=sglang. "
                "The embedded engine has ngram, draft and eagle"
            )
        if self.speculative.needs_model and not self.speculative.model:
            raise UserError(f"engine/speculative={method} needs engine.speculative.model: a name or a folder")

    def _refuse_launch_settings(self) -> None:
        settings = {
            "engine.dtype": self.dtype,
            # A generic server has no standard way to tell its context length, so there the user may.
            "engine.max_model_len": self.max_model_len and self.name != "openai",
            "engine.max_batch": self.max_batch,
            "engine.logits_processors": self.logits_processors,
            "engine.command": self.command,
            "engine.args": self.args,
            "engine.env": self.env,
            "engine.port": self.port,
            f"engine/gpu={self.gpu.name}": self.gpu.name != "auto",
            "engine.gpu.devices": self.gpu.devices,
            "engine.gpu.tensor_parallel": self.gpu.tensor_parallel > 1,
            "engine.gpu.memory_fraction": self.gpu.memory_fraction,
            f"engine/lora={self.lora.name}": self.lora.name != "none",
            f"engine/speculative={self.speculative.method}": self.speculative.method != "none",
        }
        if used := [key for key, value in settings.items() if value]:
            raise UserError(
                f"{', '.join(used)} can only be set when llmbench launches the server, but engine.url attaches "
                "to one that is already running. Remove that setting, or remove engine.url"
            )


def _validate_urls(urls: list[str]) -> None:
    if not 1 <= len(urls) <= MAX_REPLICAS:
        raise UserError(f"engine.url must list 1 to {MAX_REPLICAS} replicas, and it lists {len(urls)}")
    for url in urls:
        _validate_url(str(url))
    if len(set(urls)) < len(urls):
        raise UserError("engine.url lists one address twice. Name each replica once")


def _validate_url(url: str) -> None:
    """The message leaves the address out, since it may hold credentials."""
    if re.search(r",\s*https?://", url.partition("?")[0]):
        raise UserError(
            "engine.url holds several addresses in one string. For replicas, write a list: 'engine.url=[A,B]'. "
            "To compare servers, sweep over them: -m engine.url=A,B"
        )
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not re.fullmatch(r"[!-~]+", url):
        raise UserError("engine.url must be an http or https address, such as http://localhost:8000")


def _items(value: Any) -> list[str]:
    """Takes a list, a single value or comma-separated values, and returns a list."""
    values = [] if value is None else value if isinstance(value, list) else str(value).split(",")
    return [str(each).strip() for each in values]


def _words(key: str, value: Any) -> list[str]:
    if isinstance(value, str):
        try:
            return shlex.split(value)
        except ValueError as error:
            raise UserError(f"{key} is not a valid command line: {error}") from None
    words = [] if value is None else value
    if not isinstance(words, list) or any(isinstance(word, dict | list) for word in words):
        raise UserError(f"{key} must be a quoted command line or a list of words, as in [--seed,1]")
    return [str(word) for word in words]
