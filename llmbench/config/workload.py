"""The `workload` group: what is sent, and when."""

import math
import re
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, TypeVar

import msgspec

from llmbench.config.rules import require_choice, require_positive, require_range, suggest
from llmbench.errors import UserError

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

_MT_BENCH = ("writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities")
SPEC_BENCH_GROUPS: dict[str, str] = dict.fromkeys(_MT_BENCH, "mt_bench") | {
    label: label for label in ("translation", "summarization", "qa", "math_reasoning", "rag")
}


@dataclass
class StageConfig:
    duration_s: float
    rate: float | None = None
    to_rate: float | None = None
    concurrency: int | None = None
    to_concurrency: int | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        require_positive("duration_s", self.duration_s, MAX_SPAN_S)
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
            _require_label(self.name)


@dataclass
class WorkloadConfig:
    name: str = ""
    num_prompts: int | None = None  # None: the workload's default, or what fills duration_s. 0 or less: all
    duration_s: float | None = None
    output_len: Any = None  # a count; poisson also takes [low, high]
    rate: float | None = None
    burstiness: float | None = None  # None: Poisson, or a file's own times
    concurrency: Any = None  # a count, None for no cap, or "auto": a cap only in a closed loop
    stages: list[Any] = field(default_factory=list)  # mappings with the keys of StageConfig
    endpoint: str | None = None
    stream: bool | None = None  # None: as a row says, or else streamed
    batch_size: int | None = None
    images: int = 0
    image_size: Any = 512  # the side in pixels, or [width, height]
    cancel_share: float | None = None  # None: every request, if a limit below is set
    cancel_after_s: float | None = None
    cancel_after_tokens: int | None = None
    unique_prompts: bool = False
    overflow: str = "error"
    adapter_mix: Any = "round_robin"  # a name, or a mapping of adapters to weights
    base_share: float = 0.0
    zipf_exponent: float = 1.0

    def __post_init__(self) -> None:
        if self.num_prompts is not None and self.num_prompts > 0:
            require_range("workload.num_prompts", self.num_prompts, 1, MAX_REQUESTS)
        require_positive("workload.duration_s", self.duration_s, MAX_SPAN_S)
        for key, value in (("rate", self.rate), ("burstiness", self.burstiness)):
            if value is not None and not value > 0:
                raise UserError(f"workload.{key} must be above 0, inf or null, not {value}")
        if self.rate == math.inf and self.duration_s is not None and self.num_prompts is None:
            raise UserError("workload.rate=inf sends everything at once: set workload.num_prompts")
        if self.concurrency != "auto":
            _require_count("concurrency", self.concurrency, MAX_CONCURRENCY)
        self._check_stages()
        self._check_giving_up()
        _require_count("batch_size", self.batch_size, MAX_BATCH_SIZE)
        require_range("workload.images", self.images, 0, MAX_IMAGES)
        sides = length_bounds(self.image_size)
        if len(sides) != 2 or None in sides:
            raise UserError(f"workload.image_size must be a side in pixels or [width,height], not {sides}")
        for side in sides:
            _require_count("image_size", side, MAX_IMAGE_SIDE)
        require_choice("workload.overflow", self.overflow, ["error", "skip", "truncate"])
        require_range("workload.base_share", self.base_share, 0, 1)
        require_range("workload.zipf_exponent", self.zipf_exponent, 0, 100)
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
        require_positive("The length of workload.stages", sum(each.duration_s for each in stages), MAX_SPAN_S)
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
        require_range("workload.cancel_share", self.cancel_share, 0, 1)
        require_positive("workload.cancel_after_s", self.cancel_after_s, MAX_SPAN_S)
        _require_count("cancel_after_tokens", self.cancel_after_tokens, MAX_OUTPUT_TOKENS)
        if self.cancel_share and self.cancel_after_s is None and self.cancel_after_tokens is None:
            raise UserError(
                "workload.cancel_share needs the moment at which users give up: "
                "set workload.cancel_after_s or workload.cancel_after_tokens"
            )


@dataclass
class PoissonConfig(WorkloadConfig):
    name: str = "poisson"
    input_len: Any = 64
    output_len: Any = 16
    prefix_len: int = 0
    num_prefixes: int = 1
    query_len: int | None = None
    text: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_bounds("input_len", self.input_len, MAX_INPUT_TOKENS)
        _require_bounds("output_len", self.output_len, MAX_OUTPUT_TOKENS)
        _require_count("query_len", self.query_len, MAX_INPUT_TOKENS)
        shortest = length_bounds(self.input_len)[0]
        if not 0 <= self.prefix_len <= shortest:
            raise UserError(
                f"workload.prefix_len is a part of workload.input_len, so it must be in [0, {shortest}], "
                f"not {self.prefix_len}"
            )
        require_range("workload.num_prefixes", self.num_prefixes, 1, MAX_REQUESTS)
        _require_end(self)


@dataclass
class AgentConfig(WorkloadConfig):
    name: str = "agent"
    concurrency: Any = "auto"
    system_len: int = 512
    input_len: Any = 64
    steps: Any = 4
    branches: int = 1
    tool_result_len: Any = 96
    tool_delay_s: Any = 0.2
    output_len: Any = 16
    text: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("workload.system_len", self.system_len, 0, MAX_INPUT_TOKENS)
        _require_bounds("input_len", self.input_len, MAX_INPUT_TOKENS)
        _require_bounds("tool_result_len", self.tool_result_len, MAX_INPUT_TOKENS)
        _require_bounds("output_len", self.output_len, MAX_OUTPUT_TOKENS)
        _require_bounds("steps", self.steps, MAX_AGENT_CALLS)
        fewest, most = length_bounds(self.steps)
        require_range("workload.branches", self.branches, 1, MAX_AGENT_CALLS // most)
        if self.branches > 1 and fewest < 3:
            raise UserError(
                "workload.branches run between a task's first and last call, so workload.steps must be 3 or more"
            )
        delays_s = length_bounds(self.tool_delay_s)
        numbers = len(delays_s) == 2 and all(type(each) in (int, float) for each in delays_s)
        if not (numbers and 0 <= delays_s[0] <= delays_s[1] <= MAX_SPAN_S):
            raise UserError(f"workload.tool_delay_s must be seconds or [low,high], not {self.tool_delay_s}")
        _require_end(self)


@dataclass
class FileConfig(WorkloadConfig):
    """A workload whose rows come from a file."""

    path: str | None = None
    category: Any = None  # one label or several
    max_turns: int | None = None
    think_s: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (isinstance(self, DatasetConfig) and self.output_len == "answers"):
            _require_count("output_len", self.output_len, MAX_OUTPUT_TOKENS)
        require_range("workload.max_turns", self.max_turns, 1)
        require_range("workload.think_s", self.think_s, 0, MAX_SPAN_S)

    @property
    def categories(self) -> list[str]:
        if self.category is None:
            return []
        return [str(each) for each in (self.category if isinstance(self.category, list) else [self.category])]


@dataclass
class SpecBenchConfig(FileConfig):
    name: str = "spec_bench"
    output_len: Any = 64
    concurrency: Any = "auto"
    require_official: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.output_len is None:
            raise UserError("workload.output_len must be a count: Spec-Bench has no output lengths")
        if self.path is None:  # another file may have labels of its own
            for category in self.categories:
                require_choice("workload.category", category, [*SPEC_BENCH_GROUPS, "mt_bench"])


@dataclass
class RecordingConfig(FileConfig):
    """A file whose rows may have times."""

    start_s: float = 0.0
    speedup: float = 1.0
    laps: int = 1
    keep_times: bool = True
    time_unit: str | None = None
    day_first: bool | None = None
    columns: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("workload.start_s", self.start_s, 0, MAX_SPAN_S)
        require_positive("workload.speedup", self.speedup)
        require_range("workload.laps", self.laps, 1, MAX_REQUESTS)
        require_choice("workload.time_unit", self.time_unit, UNITS_PER_SECOND)
        if self.stages and self.speedup != 1:
            raise UserError("workload.stages replaces the rows' times, so workload.speedup must be 1")


@dataclass
class TraceConfig(RecordingConfig):
    name: str = "trace"
    source: str | None = None
    input_len: int | None = None
    length_scale: float = 1.0
    block_size: int | None = None
    shuffle: bool = False
    text: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.path is not None and self.source is not None:
            raise UserError("Set workload.path or workload.source, not both")
        _require_count("input_len", self.input_len, MAX_INPUT_TOKENS)
        _require_count("block_size", self.block_size, MAX_INPUT_TOKENS)
        require_range("workload.length_scale", self.length_scale, 1e-6, 1000)


@dataclass
class DatasetConfig(RecordingConfig):
    name: str = "dataset"
    concurrency: Any = "auto"
    answers: str = "live"
    split_turns: bool | None = None
    shuffle: bool = False
    tool_delay_s: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("workload.tool_delay_s", self.tool_delay_s, 0, MAX_SPAN_S)
        if self.path is None and not isinstance(self, PythonConfig):
            raise UserError("workload=dataset needs workload.path: a file with `prompt` or `messages`")
        require_choice("workload.answers", self.answers, ["live", "recorded"])


@dataclass
class PythonConfig(DatasetConfig):
    """Conversations from a function of the user's."""

    name: str = "python"
    _target_: str | None = None
    args: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self._target_ is None:
            raise UserError(
                "workload=python needs workload._target_: a function that returns conversations, "
                "such as my_package.traffic.make"
            )
        if self.path is not None:
            raise UserError("workload=python reads no file. Give the function its path in workload.args")


@dataclass
class TenantConfig:
    workload: dict[str, Any]
    sampling: dict[str, Any] = field(default_factory=dict)
    slo: dict[str, Any] = field(default_factory=dict)
    headers: dict[str, Any] = field(default_factory=dict)
    model: str | None = None
    adapter: str | None = None
    enabled: bool = True

    def __post_init__(self) -> None:
        if self.model is not None and self.adapter is not None:
            raise UserError("set model or adapter, not both")


@dataclass
class MixConfig(WorkloadConfig):
    """Several workloads at once. A key set here applies to each tenant that does not set it."""

    name: str = "mix"
    tenants: dict[str, Any] = field(default_factory=dict)  # names to mappings with the keys of TenantConfig

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("The number of workload.tenants", len(self.tenants), 0, MAX_TENANTS)
        if not self.workloads:
            raise UserError(
                "workload=mix needs an enabled tenant, such as "
                "'+workload.tenants.chat.workload={name:spec_bench,rate:2}'"
            )
        tenants = self._all_tenants.values()
        for key in self._shared_keys():
            if not any(key in self._inherited(tenant.workload) for tenant in tenants):
                raise UserError(
                    f"workload.{key} would have no effect, because every tenant sets its own. "
                    f"Set workload.tenants.NAME.workload.{key} instead"
                )

    @cached_property
    def tenant_configs(self) -> dict[str, TenantConfig]:
        """The enabled tenants."""
        return {name: tenant for name, tenant in self._all_tenants.items() if tenant.enabled}

    @cached_property
    def workloads(self) -> dict[str, WorkloadConfig]:
        """Of the enabled tenants. The others are checked too."""
        workloads = {}
        for name, tenant in self._all_tenants.items():
            key = f"workload.tenants.{name}.workload"
            kind = tenant.workload.get("name", "python" if "_target_" in tenant.workload else "")
            require_choice(f"{key}.name", str(kind), [each for each in WORKLOADS if each != self.name])
            workload = from_mapping(WORKLOADS[kind], self._inherited(tenant.workload) | tenant.workload, key)
            if tenant.enabled:
                workloads[name] = workload
        return workloads

    @cached_property
    def _all_tenants(self) -> dict[str, TenantConfig]:
        for name in self.tenants:
            _require_label(name)
        return {
            name: from_mapping(TenantConfig, values, f"workload.tenants.{name}")
            for name, values in self.tenants.items()
        }

    def _shared_keys(self) -> dict[str, Any]:
        defaults = WorkloadConfig(self.name)
        keys = (each.name for each in fields(defaults))
        return {key: getattr(self, key) for key in keys if getattr(self, key) != getattr(defaults, key)}

    def _inherited(self, own: dict[str, Any]) -> dict[str, Any]:
        """A tenant with a load of its own takes no stages, and one with stages takes no other load or length."""
        left_out = set(own)
        if own.get("stages"):
            left_out |= {"rate", "concurrency", "duration_s", "num_prompts"}
        shared = self._shared_keys()
        if "stages" in shared and ({"rate", "concurrency", "num_prompts", "duration_s"} & left_out):
            left_out.add("stages")
            if not own.get("stages") and not {"num_prompts", "duration_s"} & left_out:
                shared["duration_s"] = sum(stage.duration_s for stage in self.stage_configs)
        return {key: value for key, value in shared.items() if key not in left_out}


WORKLOADS: dict[str, type[WorkloadConfig]] = {
    each.name: each
    for each in (
        SpecBenchConfig,
        PoissonConfig,
        TraceConfig,
        DatasetConfig,
        AgentConfig,
        MixConfig,
        PythonConfig,
    )
}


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


def _require_count(key: str, value: Any, high: int) -> None:
    if value is not None and type(value) is not int:
        raise UserError(f"workload.{key} must be a whole number in [1, {high}], not {value!r}")
    require_range(f"workload.{key}", value, 1, high)


def _require_bounds(key: str, value: Any, high: int) -> None:
    bounds = length_bounds(value)
    for bound in bounds:
        _require_count(key, bound, high)
    if len(bounds) != 2 or None in bounds or bounds[0] > bounds[1]:
        raise UserError(f"workload.{key} must be a count or [low,high], not {value}")


def _require_end(workload: WorkloadConfig) -> None:
    if workload.num_prompts is not None and workload.num_prompts <= 0 and workload.duration_s is None:
        raise UserError(
            f"{workload.name} has no end: set workload.num_prompts above 0, or workload.duration_s"
        )


def _require_label(name: str) -> None:
    if not LABEL.fullmatch(name):
        raise UserError(f"{name!r} can't name a tenant or a stage: use up to 64 letters, digits, _ and -")


def _require_weights(weights: dict[str, Any]) -> None:
    for name, weight in weights.items():
        if type(weight) not in (int, float):
            raise UserError(f"workload.adapter_mix.{name} must be a number, not {weight!r}")
        require_range(f"workload.adapter_mix.{name}", weight, 0)
    if not any(weights.values()):
        raise UserError("workload.adapter_mix needs a weight above 0")
