"""The `engine` group, with its `gpu`, `lora` and `speculative` groups."""

import re
import shlex
from dataclasses import dataclass, field
from typing import Annotated, Any
from urllib.parse import urlsplit

from llmbench.config.client import HEADER
from llmbench.config.rules import Between, Needs, OneOf, Positive, Section, require_choice, require_range
from llmbench.core.errors import UserError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENGINES = ["embedded", "vllm", "sglang", "llamacpp", "openai", "predicted"]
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
ROUTINGS = ["round_robin", "sticky", "least_loaded"]
ONE_POOL = "workers"
MAX_REPLICAS = 256
MAX_PREDICTED_REPLICAS = 1024
MAX_ADAPTERS = 1024
MAX_RANK = 512
MAX_DRAFT_TOKENS = 64
PREDICTED_ONLY = Needs("engine=predicted", lambda it: it.is_predicted)
RANDOM_ONLY = Needs("engine/lora=random", lambda it: it.name == "random")
NGRAM_ONLY = Needs("engine/speculative=ngram", lambda it: it.method == "ngram")
SPECULATION_ONLY = Needs("engine/speculative=METHOD", lambda it: it.method != "none")
DRAFTER_ONLY = Needs("engine/speculative=draft, eagle or eagle3", lambda it: it.needs_model)
OWN_ADAPTERS_ONLY = Needs("engine/lora=adapters", lambda it: it.name == "adapters")
REPLICAS_ONLY = Needs("engine.url=[A,B,...]", lambda it: len(it.urls) > 1 or it.is_predicted)
PER_TOKEN_ONLY = Needs(
    "engine.usd_per_million_input_tokens", lambda it: it.usd_per_million_input_tokens is not None
)
LONG_ONLY = Needs("engine.long_prompt_tokens", lambda it: it.long_prompt_tokens is not None)
Price = Annotated[float | None, Between(0)]


@dataclass
class GpuConfig(Section):
    section = "engine.gpu"

    name: Annotated[str, OneOf(["auto", "cpu", "single", "tensor_parallel"])] = "auto"
    devices: Any = field(default_factory=list)
    """The GPUs, by UUID or as `nvidia-smi` numbers them."""
    tensor_parallel: Annotated[int, Between(1)] = 1
    """How many GPUs share one model."""
    memory_fraction: Annotated[float | None, Positive(1)] = None
    """The share of each GPU's memory that the server may use."""

    def __post_init__(self) -> None:
        super().__post_init__()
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
class LoraConfig(Section):
    section = "engine.lora"

    name: Annotated[str, OneOf(["none", "adapters", "random"])] = "none"
    adapters: Annotated[dict[str, str], OWN_ADAPTERS_ONLY] = field(default_factory=dict)
    """Your adapters, each given as `+engine.lora.adapters.NAME=PATH`."""
    count: Annotated[int, Between(0, MAX_ADAPTERS), RANDOM_ONLY] = 4
    """How many random adapters are served. They show what adapters cost before you have one."""
    rank: Annotated[int, Between(1, MAX_RANK), RANDOM_ONLY] = 16
    """The rank of each random adapter."""
    seed: Annotated[int, Between(0), RANDOM_ONLY] = 0
    """The seed of the random adapters' weights."""
    target_modules: Annotated[Any, RANDOM_ONLY] = field(default_factory=lambda: ["q_proj", "v_proj"])
    """The projections that the random adapters change."""

    def __post_init__(self) -> None:
        super().__post_init__()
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
class SpeculativeConfig(Section):
    section = "engine.speculative"

    method: Annotated[str, OneOf(SPECULATIVE_METHODS)] = "none"
    """The drafter. `engine/speculative=METHOD` sets it, together with its usual length of a draft."""
    num_tokens: Annotated[int, Between(1, MAX_DRAFT_TOKENS), SPECULATION_ONLY] = 4
    """The length of a draft. The options `eagle` and `eagle3` set 3, and `mtp` sets 1."""
    model: Annotated[str | None, DRAFTER_ONLY] = None
    """The draft model or the EAGLE head, as a name or a path."""
    ngram_min: Annotated[int, Between(1), NGRAM_ONLY] = 2
    """The shortest match that is looked for. SGLang has no such setting."""
    ngram_max: Annotated[int, NGRAM_ONLY] = 4
    """The longest match that is looked for. SGLang and llama.cpp have no such setting."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("engine.speculative.ngram_max", self.ngram_max, self.ngram_min)

    @property
    def needs_model(self) -> bool:
        """The other methods ignore `model`, so that one sweep can compare all the methods."""
        return self.method in ("draft", "eagle", "eagle3")


@dataclass
class LimitsConfig(Section):
    """The largest values that a server accepts. Where the user sets None, the dialect's limit applies."""

    section = "engine.limits"

    logit_bias_entries: Annotated[int | None, Between(0)] = None
    """The most entries in a logit bias. Raise this limit, like the others, if your version takes more."""
    stop_strings: Annotated[int | None, Between(0)] = None
    """The most stop strings."""
    temperature: Annotated[float | None, Between(0)] = None
    """The highest temperature."""
    repetition_penalty: Annotated[float | None, Between(0)] = None
    """The highest repetition penalty."""


@dataclass
class EngineConfig(Section):
    section = "engine"

    name: Annotated[str, OneOf(ENGINES)] = "embedded"
    model: str | None = None
    """A Hugging Face name or a folder, and for llama.cpp a `.gguf` file or a GGUF repository. A launched engine
    defaults to SmolLM2-135M-Instruct, and an attached server is asked."""
    tokenizer: str | None = None
    """The tokenizer for synthetic text, a random bias and the check of the context length. It defaults to the
    model's, which a GGUF file or a served alias does not give."""
    url: Any = field(default=None, repr=False)
    """The address of a running server or router to attach to, or a list of replicas."""
    routing: Annotated[str, OneOf(ROUTINGS), REPLICAS_ONLY] = "round_robin"
    """How requests are spread over the replicas. `sticky` keeps a conversation on one of them."""
    replica_header: Annotated[str | None, HEADER] = None
    """The reply's header in which a router names the replica that served it. The usual ones need no setting."""
    metrics_urls: Any = field(default=None, repr=False)
    """The addresses of the workers behind a router, whose `/metrics` are sampled in place of the router's. It is a
    list, or a list for each pool, as in `{prefill:[A],decode:[B,C]}`."""
    profile: Annotated[str | None, PREDICTED_ONLY] = None
    """The file from `llmbench profile` that describes the simulated server."""
    replicas: Annotated[int, Between(1, MAX_PREDICTED_REPLICAS), PREDICTED_ONLY] = 1
    """How many simulated servers share the load. Their `routing` may also be `least_loaded`."""
    api_key_env: str | None = None
    """The name of the environment variable that holds the API key."""
    dtype: str | None = None
    """The type of a launched server's weights."""
    max_model_len: Annotated[int | None, Positive()] = None
    """The context length of one request. With `engine=openai`, it stands in for a length that the server lacks."""
    max_batch: Annotated[int | None, Positive()] = None
    """How many requests a launched server runs at once."""
    logits_processors: Any = field(default_factory=list)
    """The logits processors that vLLM or the embedded engine loads, each as `module:Name`."""
    command: Any = None
    """The program to launch if it is not on `PATH`, as a command line or a list of words."""
    args: Any = field(default_factory=list)
    """More flags for a launched server, as in `[--enforce-eager]`. A flag that would override a key is an error."""
    env: dict[str, str] = field(default_factory=dict, repr=False)
    """Environment variables for a launched server, as in `+engine.env.NAME=VALUE`."""
    port: Annotated[int | None, Between(1, 65535)] = None
    """The port of a launched server. The default is a free one."""
    startup_timeout_s: Annotated[float, Positive()] = 1800.0
    """How long a server may take to be ready. An attached server is waited for only if you change this."""
    extensions: Any = field(default_factory=list)
    """With `engine=openai`, what the server has beyond OpenAI's API: `top_k`, `min_p`, `repetition_penalty`,
    `ignore_eos`, `min_tokens`, `truncate_prompt_tokens`, `cache_salt`, `max_completion_tokens` or `token_ids`."""
    limits: LimitsConfig = field(default_factory=LimitsConfig)
    gpu: GpuConfig = field(default_factory=GpuConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    speculative: SpeculativeConfig = field(default_factory=SpeculativeConfig)
    # These only price the results. Configs that differ in them alone are equal, and so share one server.
    usd_per_hour: Price = field(default=None, compare=False)
    """The hourly price of a launched server, or of all that is behind one address in `engine.url`."""
    gpus: Annotated[float | None, Positive()] = field(default=None, compare=False)
    """The number of GPUs that `usd_per_hour` pays for. A MIG slice is a fraction."""
    usd_per_million_input_tokens: Price = field(default=None, compare=False)
    """A hosted API's price of uncached input, in place of an hourly price."""
    usd_per_million_output_tokens: Price = field(default=None, compare=False)
    """The price of output, which includes reasoning."""
    usd_per_million_cached_tokens: Annotated[Price, PER_TOKEN_ONLY] = field(default=None, compare=False)
    """The price of input that is read from the cache. Without it, a run with cache hits has no cost."""
    usd_per_million_cache_write_tokens: Annotated[Price, PER_TOKEN_ONLY] = field(default=None, compare=False)
    """The whole price of input that is written to the cache, for a provider that counts such tokens."""
    long_prompt_tokens: Annotated[int | None, Positive(), PER_TOKEN_ONLY] = field(default=None, compare=False)
    """The input length, such as 200000, beyond which a provider charges more for the whole request."""
    long_prompt_input_factor: Annotated[float, Positive(), LONG_ONLY] = field(default=2.0, compare=False)
    """What the three input prices of such a request are multiplied by."""
    long_prompt_output_factor: Annotated[float, Positive(), LONG_ONLY] = field(default=1.5, compare=False)
    """What the output price of such a request is multiplied by."""

    def __post_init__(self) -> None:
        super().__post_init__()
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
        self._validate_prices()
        self._validate_router()
        if self.is_predicted:
            self._validate_prediction()
        elif self.routing == "least_loaded":
            raise UserError(
                "engine.routing=least_loaded is only for engine=predicted. Put a router at engine.url"
            )
        elif self.url is None:
            self._validate_launch()
        else:
            _validate_urls(self.urls, "engine.url")
            self._refuse_launch_settings()

    @property
    def urls(self) -> list[str]:
        """The address of each replica that is attached. A launched engine has none."""
        return [] if self.url is None else self.url if isinstance(self.url, list) else [self.url]

    @property
    def pools(self) -> dict[str, list[str]]:
        """The addresses in `metrics_urls`, by pool."""
        given = self.metrics_urls if isinstance(self.metrics_urls, dict) else {ONE_POOL: self.metrics_urls}
        return {str(pool): _items(urls) for pool, urls in given.items() if urls}

    def _validate_router(self) -> None:
        if self.url is None and (self.replica_header or self.metrics_urls):
            raise UserError(
                "engine.replica_header and engine.metrics_urls are for a router. Set engine.url to it"
            )
        if urls := [url for pool in self.pools.values() for url in pool]:
            _validate_urls(urls, "engine.metrics_urls")
        if not all(re.fullmatch(r"[A-Za-z][\w-]*", pool) for pool in self.pools):
            raise UserError("A pool in engine.metrics_urls needs a plain name, such as prefill or decode")

    @property
    def is_predicted(self) -> bool:
        return self.name == "predicted"

    def _validate_prediction(self) -> None:
        if self.profile is None:
            raise UserError("engine=predicted needs engine.profile: a file from `llmbench profile`")
        others = {"engine.url": self.url, "engine.model": self.model} | self._launch_settings()
        if used := [key for key, value in others.items() if value]:
            raise UserError(
                f"engine=predicted simulates the server as it was profiled, so it can't take {', '.join(used)}. "
                "Profile a server that has that setting"
            )

    def _validate_prices(self) -> None:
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

    def _launch_settings(self) -> dict[str, object]:
        return {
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

    def _refuse_launch_settings(self) -> None:
        if used := [key for key, value in self._launch_settings().items() if value]:
            raise UserError(
                f"{', '.join(used)} can only be set when llmbench launches the server, but engine.url attaches "
                "to one that is already running. Remove that setting, or remove engine.url"
            )


def _validate_urls(urls: list[str], key: str) -> None:
    if not 1 <= len(urls) <= MAX_REPLICAS:
        raise UserError(f"{key} must list 1 to {MAX_REPLICAS} replicas, and it lists {len(urls)}")
    for url in urls:
        _validate_url(str(url), key)
    if len(set(urls)) < len(urls):
        raise UserError(f"{key} lists one address twice. Name each replica once")


def _validate_url(url: str, key: str) -> None:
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
        raise UserError(f"{key} must be an http or https address, such as http://localhost:8000")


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
