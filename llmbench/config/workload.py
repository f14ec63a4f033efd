"""The `workload` group: what is sent, and when."""

import math
from dataclasses import dataclass, field
from typing import Any

from llmbench.config.rules import require_choice, require_positive, require_range
from llmbench.errors import UserError

MAX_REQUESTS = 5_000_000
MAX_INPUT_TOKENS = 10_000_000
MAX_OUTPUT_TOKENS = 1_000_000
MAX_SPAN_S = 366 * 86_400
MAX_CONCURRENCY = 1_000_000

BASE_MODEL = "base"
ADAPTER_MIXES = ("round_robin", "uniform", "zipf", BASE_MODEL)
UNITS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}

_MT_BENCH = ("writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities")
SPEC_BENCH_GROUPS: dict[str, str] = dict.fromkeys(_MT_BENCH, "mt_bench") | {
    label: label for label in ("translation", "summarization", "qa", "math_reasoning", "rag")
}


@dataclass
class WorkloadConfig:
    name: str = ""
    num_prompts: int | None = None  # None: the workload's default, or what fills duration_s. 0 or less: all
    duration_s: float | None = None
    output_len: Any = None  # a count; poisson also takes [low, high]
    rate: float | None = None
    burstiness: float | None = None  # None: Poisson, or a file's own times
    concurrency: Any = None  # a count, None for no cap, or "auto": a cap only in a closed loop
    endpoint: str | None = None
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
        require_choice("workload.endpoint", self.endpoint, ["chat", "completions"])
        require_choice("workload.overflow", self.overflow, ["error", "skip", "truncate"])
        require_range("workload.base_share", self.base_share, 0, 1)
        require_range("workload.zipf_exponent", self.zipf_exponent, 0, 100)
        if isinstance(self.adapter_mix, dict):
            _require_weights(self.adapter_mix)
        else:
            require_choice("workload.adapter_mix", str(self.adapter_mix), ADAPTER_MIXES)


@dataclass
class PoissonConfig(WorkloadConfig):
    name: str = "poisson"
    input_len: Any = 64
    output_len: Any = 16
    prefix_len: int = 0
    num_prefixes: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        for key, limit in (("input_len", MAX_INPUT_TOKENS), ("output_len", MAX_OUTPUT_TOKENS)):
            bounds = length_bounds(getattr(self, key))
            for bound in bounds:
                _require_count(key, bound, limit)
            if len(bounds) != 2 or None in bounds or bounds[0] > bounds[1]:
                raise UserError(f"workload.{key} must be a count or [low,high], not {getattr(self, key)}")
        shortest = length_bounds(self.input_len)[0]
        if not 0 <= self.prefix_len <= shortest:
            raise UserError(
                f"workload.prefix_len is a part of workload.input_len, so it must be in [0, {shortest}], "
                f"not {self.prefix_len}"
            )
        require_range("workload.num_prefixes", self.num_prefixes, 1, MAX_REQUESTS)
        if self.num_prompts is not None and self.num_prompts <= 0 and self.duration_s is None:
            raise UserError("poisson has no end: set workload.num_prompts above 0, or workload.duration_s")


@dataclass
class FileConfig(WorkloadConfig):
    """A workload whose rows come from a file."""

    path: str | None = None
    category: Any = None  # one label or several
    max_turns: int | None = None
    think_s: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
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
    keep_times: bool = True
    time_unit: str | None = None
    day_first: bool | None = None
    columns: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("workload.start_s", self.start_s, 0, MAX_SPAN_S)
        require_positive("workload.speedup", self.speedup)
        require_choice("workload.time_unit", self.time_unit, UNITS_PER_SECOND)


@dataclass
class TraceConfig(RecordingConfig):
    name: str = "trace"
    source: str | None = None
    input_len: int | None = None
    length_scale: float = 1.0
    block_size: int | None = None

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

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.path is None:
            raise UserError("workload=dataset needs workload.path: a file with `prompt` or `messages`")
        require_choice("workload.answers", self.answers, ["live", "recorded"])


WORKLOADS: dict[str, type[WorkloadConfig]] = {
    each.name: each for each in (SpecBenchConfig, PoissonConfig, TraceConfig, DatasetConfig)
}


def length_bounds(length: Any) -> list[int]:
    return length if isinstance(length, list) else [length, length]


def _require_count(key: str, value: Any, high: int) -> None:
    if value is not None and type(value) is not int:
        raise UserError(f"workload.{key} must be a whole number in [1, {high}], not {value!r}")
    require_range(f"workload.{key}", value, 1, high)


def _require_weights(weights: dict[str, Any]) -> None:
    for name, weight in weights.items():
        if type(weight) not in (int, float):
            raise UserError(f"workload.adapter_mix.{name} must be a number, not {weight!r}")
        require_range(f"workload.adapter_mix.{name}", weight, 0)
    if not any(weights.values()):
        raise UserError("workload.adapter_mix needs a weight above 0")
