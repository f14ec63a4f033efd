"""Each workload's own keys."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from llmbench.config.rules import (
    Between,
    Count,
    CountOrRange,
    OneOf,
    Positive,
    require_choice,
    require_range,
)
from llmbench.config.workload.common import (
    MAX_AGENT_CALLS,
    MAX_CONCURRENCY,
    MAX_INPUT_TOKENS,
    MAX_OUTPUT_TOKENS,
    MAX_REQUESTS,
    MAX_SPAN_S,
    UNITS_PER_SECOND,
    WorkloadConfig,
    length_bounds,
)
from llmbench.core.errors import UserError

_MT_BENCH = ("writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities")
SPEC_BENCH_GROUPS: dict[str, str] = dict.fromkeys(_MT_BENCH, "mt_bench") | {
    label: label for label in ("translation", "summarization", "qa", "math_reasoning", "rag")
}


@dataclass
class PoissonConfig(WorkloadConfig):
    name: str = "poisson"
    input_len: Annotated[Any, CountOrRange(MAX_INPUT_TOKENS)] = 64
    output_len: Annotated[Any, CountOrRange(MAX_OUTPUT_TOKENS)] = 16
    prefix_len: int = 0
    num_prefixes: Annotated[int, Between(1, MAX_REQUESTS)] = 1
    query_len: Annotated[int | None, Count(MAX_INPUT_TOKENS)] = None
    text: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        shortest = length_bounds(self.input_len)[0]
        if not 0 <= self.prefix_len <= shortest:
            raise UserError(
                f"workload.prefix_len is a part of workload.input_len, so it must be in [0, {shortest}], "
                f"not {self.prefix_len}"
            )
        _require_end(self)


@dataclass
class AgentConfig(WorkloadConfig):
    name: str = "agent"
    concurrency: Annotated[Any, Count(MAX_CONCURRENCY, ("auto",))] = "auto"
    system_len: Annotated[int, Between(0, MAX_INPUT_TOKENS)] = 512
    input_len: Annotated[Any, CountOrRange(MAX_INPUT_TOKENS)] = 64
    steps: Annotated[Any, CountOrRange(MAX_AGENT_CALLS)] = 4
    branches: int = 1
    tool_result_len: Annotated[Any, CountOrRange(MAX_INPUT_TOKENS)] = 96
    tool_delay_s: Any = 0.2
    output_len: Annotated[Any, CountOrRange(MAX_OUTPUT_TOKENS)] = 16
    text: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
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
    max_turns: Annotated[int | None, Between(1)] = None
    think_s: Annotated[float, Between(0, MAX_SPAN_S)] = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (isinstance(self, DatasetConfig) and self.output_len == "answers"):
            Count(MAX_OUTPUT_TOKENS).require("workload.output_len", self.output_len)

    @property
    def categories(self) -> list[str]:
        if self.category is None:
            return []
        return [str(each) for each in (self.category if isinstance(self.category, list) else [self.category])]


@dataclass
class SpecBenchConfig(FileConfig):
    name: str = "spec_bench"
    output_len: Any = 64
    concurrency: Annotated[Any, Count(MAX_CONCURRENCY, ("auto",))] = "auto"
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

    start_s: Any = 0.0
    multiply: Annotated[float, Positive(MAX_REQUESTS)] = 1.0
    speedup: Annotated[float, Positive()] = 1.0
    laps: Annotated[int, Between(1, MAX_REQUESTS)] = 1
    keep_times: bool = True
    time_unit: Annotated[str | None, OneOf(UNITS_PER_SECOND)] = None
    day_first: bool | None = None
    columns: dict[str, str] = field(default_factory=dict)
    rows: str | None = None
    shuffle: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if type(self.start_s) in (int, float):
            require_range("workload.start_s", self.start_s, 0, MAX_SPAN_S)
        elif self.start_s != "busiest":
            raise UserError(f"workload.start_s must be seconds or busiest, not {self.start_s!r}")
        elif self.duration_s is None or not self.keep_times:
            raise UserError(
                "workload.start_s=busiest needs the rows' times, and the window's length in workload.duration_s"
            )
        if self.stages and (self.speedup, self.multiply) != (1, 1):
            raise UserError(
                "workload.stages replaces the rows' times, so workload.speedup and workload.multiply must be 1"
            )


@dataclass
class TraceConfig(RecordingConfig):
    name: str = "trace"
    source: str | None = None
    input_len: Annotated[int | None, Count(MAX_INPUT_TOKENS)] = None
    length_scale: Annotated[float, Between(1e-6, 1000)] = 1.0
    input_scale: Annotated[float, Between(1e-6, 1000)] = 1.0
    output_scale: Annotated[float, Between(1e-6, 1000)] = 1.0
    block_size: Annotated[int | None, Count(MAX_INPUT_TOKENS)] = None
    text: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.path is not None and self.source is not None:
            raise UserError("Set workload.path or workload.source, not both")

    @property
    def scales(self) -> tuple[float, float]:
        """The factors for input and for output lengths."""
        return self.length_scale * self.input_scale, self.length_scale * self.output_scale

    @property
    def resizes(self) -> bool:
        return (*self.scales, self.input_len, self.output_len) != (1, 1, None, None)


@dataclass
class DatasetConfig(RecordingConfig):
    name: str = "dataset"
    concurrency: Annotated[Any, Count(MAX_CONCURRENCY, ("auto",))] = "auto"
    answers: Annotated[str, OneOf(["live", "recorded"])] = "live"
    split_turns: bool | None = None
    tool_delay_s: Annotated[float | None, Between(0, MAX_SPAN_S)] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.path is None and not isinstance(self, PythonConfig):
            raise UserError("workload=dataset needs workload.path: a file with `prompt` or `messages`")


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


SINGLE_WORKLOADS: dict[str, type[WorkloadConfig]] = {
    each.name: each
    for each in (SpecBenchConfig, PoissonConfig, TraceConfig, DatasetConfig, AgentConfig, PythonConfig)
}


def _require_end(workload: WorkloadConfig) -> None:
    if workload.num_prompts is not None and workload.num_prompts <= 0 and workload.duration_s is None:
        raise UserError(
            f"workload.num_prompts=0 means all prompts, but {workload.name} has no end. "
            "Set workload.num_prompts above 0, or set workload.duration_s"
        )
