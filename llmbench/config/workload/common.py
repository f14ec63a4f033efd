"""The keys that all workloads have, and their limits."""

import math
import re
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, TypeVar

import msgspec

from llmbench.config.rules import (
    Between,
    Count,
    Needs,
    OneOf,
    Positive,
    Section,
    require_choice,
    require_range,
    suggest,
)
from llmbench.core.errors import UserError

Schema = TypeVar("Schema")

MAX_REQUESTS = 5_000_000
MAX_INPUT_TOKENS = 10_000_000
MAX_OUTPUT_TOKENS = 1_000_000
MAX_SPAN_S = 366 * 86_400
MAX_CONCURRENCY = 1_000_000
MAX_STAGES = 1_000
MAX_TENANTS = 100
MAX_BATCH_SIZE = 10_000
MAX_IMAGES = 100
MAX_IMAGE_SIDE = 8_192
MAX_AGENT_CALLS = 1_000
LABEL = re.compile(r"[\w-]{1,64}", re.ASCII)  # a tenant's or a stage's name becomes part of metric names

BASE_MODEL = "base"
ADAPTER_MIXES = ("round_robin", "uniform", "zipf", BASE_MODEL)
UNITS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


@dataclass
class StageConfig(Section):
    duration_s: Annotated[float, Positive(MAX_SPAN_S)]
    rate: float | None = None
    to_rate: float | None = None
    concurrency: int | None = None
    to_concurrency: int | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.rate is None) == (self.concurrency is None):
            raise UserError(
                "set either rate or concurrency. To cap a rate's requests, set workload.concurrency"
            )
        for key, high in (("rate", math.inf), ("concurrency", MAX_CONCURRENCY)):
            start, end = getattr(self, key), getattr(self, f"to_{key}")
            require_range(key, start, 0, high)
            require_range(f"to_{key}", end, 0, high)
            if start is None and end is not None:
                raise UserError(f"to_{key} ends a ramp that starts at {key}, which is not set")
        if self.name is not None:
            require_label(self.name)


@dataclass
class WorkloadConfig(Section):
    section = "workload"

    name: str = ""
    num_prompts: int | None = None
    """How many conversations to send, where 0 is all of a file's. By default it is enough to fill `duration_s`, or
    else all of a file's rows, 12 of Spec-Bench, 24 for `poisson` and 8 for `agent`."""
    duration_s: Annotated[float | None, Positive(MAX_SPAN_S)] = None
    """No conversation starts after this many seconds. For rows with times, it is the length of the window, in the
    file's own seconds."""
    output_len: Any = None
    """The most output tokens of a request."""
    rate: float | None = None
    """Conversations a second, as an open loop. `inf` sends all at once. Rows with times are sped up or slowed down to
    this mean rate."""
    burstiness: float | None = None
    """The shape of the gamma distribution of gaps: 1 is Poisson, below 1 is bursty, and `inf` is even. By default
    rows keep their times, and other arrivals are Poisson."""
    concurrency: Annotated[Any, Count(MAX_CONCURRENCY, ("auto",))] = None
    """The users of a closed loop, or an open loop's cap on requests in flight. `auto` is 4 in a closed loop, and no
    cap in an open one."""
    stages: list[Any] = field(default_factory=list)
    """Load that changes. Each stage has `duration_s`, and `rate` or `concurrency`. It may add `to_rate` or
    `to_concurrency` for a ramp, and a `name`."""
    endpoint: str | None = None
    """`chat`, `completions`, `responses`, `messages`, `embeddings` or `rerank`. By default it is a row's own, or
    `completions` for random tokens without images, and otherwise `chat`."""
    stream: bool | None = None
    """Whether replies are streamed. By default they are, unless a logged row says otherwise."""
    batch_size: Annotated[int | None, Count(MAX_BATCH_SIZE)] = None
    """The texts in each `embeddings` request (1 by default), or the documents in each `rerank` request (8)."""
    images: Annotated[int, Between(0, MAX_IMAGES)] = 0
    """How many synthetic images each conversation's first message has."""
    image_size: Annotated[Any, Needs("workload.images=N", lambda it: it.images > 0 or it.name == "mix")] = 512
    """An image's side in pixels, or `[width,height]`."""
    cancel_share: Annotated[float | None, Between(0, 1)] = None
    """The share of requests whose users give up. By default it is all of them, once a limit is set."""
    cancel_after_s: Annotated[float | None, Positive(MAX_SPAN_S)] = None
    """Users give up on a request this many seconds after it was sent."""
    cancel_after_tokens: Annotated[int | None, Count(MAX_OUTPUT_TOKENS)] = None
    """Users give up on a request after this many output tokens."""
    unique_prompts: bool = False
    """Keeps a cache from recognising a prompt that repeats, by putting six digits after each text's system prompt."""
    overflow: Annotated[str, OneOf(["error", "skip", "truncate"])] = "error"
    """What to do with a request whose input and output exceed the model's context."""
    adapter_mix: Any = "round_robin"
    """How conversations get adapters: `round_robin`, `uniform`, `zipf`, `base` (none), or weights such as
    `{sql:3,base:1}`. A row that names an adapter keeps it, except under `base`."""
    base_share: Annotated[float, Between(0, 1)] = 0.0
    """The share of conversations that use no adapter."""
    zipf_exponent: Annotated[
        float,
        Between(0, 100),
        Needs("workload.adapter_mix=zipf", lambda it: it.adapter_mix == "zipf" or it.name == "mix"),
    ] = 1.0
    """A higher value favours the first adapters more."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_prompts is not None and self.num_prompts > 0:
            require_range("workload.num_prompts", self.num_prompts, 1, MAX_REQUESTS)
        for key, value in (("rate", self.rate), ("burstiness", self.burstiness)):
            if value is not None and not value > 0:
                raise UserError(f"workload.{key} must be above 0, inf or null, not {value}")
        if self.rate == math.inf and self.duration_s is not None and self.num_prompts is None:
            raise UserError("workload.rate=inf sends everything at once: set workload.num_prompts")
        self._check_stages()
        self._check_giving_up()
        sides = length_bounds(self.image_size)
        if len(sides) != 2 or None in sides:
            raise UserError(f"workload.image_size must be a side in pixels or [width,height], not {sides}")
        for side in sides:
            Count(MAX_IMAGE_SIDE).require("workload.image_size", side)
        if isinstance(self.adapter_mix, dict):
            _require_weights(self.adapter_mix)
        else:
            require_choice("workload.adapter_mix", str(self.adapter_mix), ADAPTER_MIXES)

    @property
    def stage_configs(self) -> list[StageConfig]:
        numbered = enumerate(self.stages, 1)
        return [from_mapping(StageConfig, each, f"workload.stages, stage {at}") for at, each in numbered]

    def _check_stages(self) -> None:
        require_range("The number of workload.stages", len(self.stages), 0, MAX_STAGES)
        if not (stages := self.stage_configs):
            return
        if len({stage.rate is None for stage in stages}) > 1:
            raise UserError("workload.stages must all set a rate, or all set a concurrency")
        if not any(each.rate or each.to_rate or each.concurrency or each.to_concurrency for each in stages):
            raise UserError("workload.stages sends nothing: give a stage a rate or a concurrency above 0")
        Positive(MAX_SPAN_S).require("The length of workload.stages", sum(each.duration_s for each in stages))
        names = [stage.name or str(number) for number, stage in enumerate(stages, 1)]
        if len(set(names)) < len(names):
            raise UserError(f"workload.stages must have different names, not {', '.join(names)}")
        replaced = ["rate", "duration_s", "num_prompts"]
        replaced += ["concurrency", "burstiness"] if stages[0].rate is None else []
        for key in replaced:
            if getattr(self, key) not in (None, "auto"):
                raise UserError(
                    f"workload.stages sets the load and its length, so workload.{key} must be null"
                )

    def _check_giving_up(self) -> None:
        if self.cancel_share and self.cancel_after_s is None and self.cancel_after_tokens is None:
            raise UserError(
                "workload.cancel_share needs the moment at which users give up: "
                "set workload.cancel_after_s or workload.cancel_after_tokens"
            )


def from_mapping(schema: type[Schema], values: Any, where: str) -> Schema:
    """Validates a part of the config that Hydra passes on untyped, such as a stage or a tenant."""
    known = [each.name for each in fields(schema)]  # type: ignore[arg-type]
    try:
        for key in values if isinstance(values, dict) else ():
            if key not in known:
                raise UserError(f"{key} is not a key.{suggest(str(key), known)} Valid: {', '.join(known)}")
        return msgspec.convert(values, schema, strict=False)
    except (msgspec.ValidationError, UserError) as error:
        raise UserError(f"{where}: {error}") from None


def length_bounds(length: Any) -> list[int]:
    return length if isinstance(length, list) else [length, length]


def require_label(name: str) -> None:
    if not LABEL.fullmatch(name):
        raise UserError(f"{name!r} can't name a tenant or a stage: use up to 64 letters, digits, _ and -")


def _require_weights(weights: dict[str, Any]) -> None:
    for name, weight in weights.items():
        if type(weight) not in (int, float):
            raise UserError(f"workload.adapter_mix.{name} must be a number, not {weight!r}")
        require_range(f"workload.adapter_mix.{name}", weight, 0)
    if not any(weights.values()):
        raise UserError("workload.adapter_mix needs a weight above 0")
