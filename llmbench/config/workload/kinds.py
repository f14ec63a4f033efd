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
    """The input tokens of a request, or of each text to embed or rank."""
    output_len: Annotated[Any, CountOrRange(MAX_OUTPUT_TOKENS)] = 16
    """The output tokens of a request, which are forced."""
    prefix_len: int = 0
    """How many of the input tokens are a shared prefix."""
    num_prefixes: Annotated[int, Between(1, MAX_REQUESTS)] = 1
    """How many different prefixes there are."""
    query_len: Annotated[int | None, Count(MAX_INPUT_TOKENS)] = None
    """The tokens of a `rerank` request's query. By default it is 16."""
    text: str | None = None
    """Fills the synthetic prompts with passages of real text: `spec_bench`, a text file or a data set."""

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
    """The tokens of the system prompt, which all tasks share."""
    input_len: Annotated[Any, CountOrRange(MAX_INPUT_TOKENS)] = 64
    """The tokens of a task's request, with the chat template."""
    steps: Annotated[Any, CountOrRange(MAX_AGENT_CALLS)] = 4
    """The calls of the model in a task, from the first to the last."""
    branches: int = 1
    """The calls between the first and the last run in this many parallel branches. The last call waits for all of
    them, and continues the first branch's context."""
    tool_result_len: Annotated[Any, CountOrRange(MAX_INPUT_TOKENS)] = 96
    """The tokens that each later call adds."""
    tool_delay_s: Any = 0.2
    """The pause before each later call, in seconds or as `[low,high]`."""
    output_len: Annotated[Any, CountOrRange(MAX_OUTPUT_TOKENS)] = 16
    """The output tokens of a request, which are forced."""
    text: str | None = None
    """Fills the synthetic prompts with passages of real text: `spec_bench`, a text file or a data set."""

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
    """The file to read. For `trace` it may be a run's folder."""
    category: Any = None
    """Sends only the rows with this label, or with one of `[a,b]`."""
    max_turns: Annotated[int | None, Between(1)] = None
    """Sends only this many turns of each conversation."""
    think_s: Annotated[float, Between(0, MAX_SPAN_S)] = 0.0
    """The pause before a later turn, where the file gives none."""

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
    """Stops if the official file can't be had, where by default a model-written sample stands in for it."""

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
    """Where the window starts, in seconds from the file's earliest row. `busiest` picks the window of `duration_s`
    that has the most tokens."""
    multiply: Annotated[float, Positive(MAX_REQUESTS)] = 1.0
    """Sends this many times the sessions over the same time, with the same bursts and no prompt repeated."""
    speedup: Annotated[float, Positive()] = 1.0
    """Divides the rows' times, so that bursts get shorter too. The pauses of tools are not divided."""
    laps: Annotated[int, Between(1, MAX_REQUESTS)] = 1
    """Replays the window this many times in a row, with new prompts in each lap."""
    keep_times: bool = True
    """`false` ignores the rows' times, so that `concurrency` alone gives a closed loop."""
    time_unit: Annotated[str | None, OneOf(UNITS_PER_SECOND)] = None
    """The unit of the rows' times. It is needed only if neither the format, the column's name nor the values show
    it."""
    day_first: bool | None = None
    """Whether `01/02/2024` is in February. It is needed only if every date fits both orders."""
    columns: dict[str, str] = field(default_factory=dict)
    """The column, or the path into nested JSON, for each of a row's fields, as in `{time:t0}`."""
    rows: str | None = None
    """The path to the rows in a JSON file that has several lists, such as `trace.observations`."""
    shuffle: bool = False
    """Puts rows without times in a seeded random order, so that `num_prompts` takes a sample."""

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
    output_len: Any = None
    """Replaces every row's output length."""
    source: str | None = None
    """The name of a public trace, in place of `path`."""
    input_len: Annotated[int | None, Count(MAX_INPUT_TOKENS)] = None
    """Replaces every row's input length."""
    length_scale: Annotated[float, Between(1e-6, 1000)] = 1.0
    """Multiplies input and output lengths, on top of `input_scale` and `output_scale`."""
    input_scale: Annotated[float, Between(1e-6, 1000)] = 1.0
    """Multiplies input lengths. Shared prefixes keep their share of the input."""
    output_scale: Annotated[float, Between(1e-6, 1000)] = 1.0
    """Multiplies output lengths."""
    block_size: Annotated[int | None, Count(MAX_INPUT_TOKENS)] = None
    """The tokens that each of a row's `hash_ids` stands for. By default the format defines it."""
    text: str | None = None
    """Fills the synthetic prompts with passages of real text: `spec_bench`, a text file or a data set."""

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
    output_len: Any = None
    """The most output tokens of a row that sets none, 128 by default. `answers` forces each recorded answer's
    length, and needs the model's tokenizer."""
    concurrency: Annotated[Any, Count(MAX_CONCURRENCY, ("auto",))] = "auto"
    answers: Annotated[str, OneOf(["live", "recorded"])] = "live"
    """Whether later turns carry the answers that the server gives in this run, or the file's."""
    split_turns: bool | None = None
    """`true` sends each row's messages turn by turn, and `false` as one request. By default their roles decide."""
    tool_delay_s: Annotated[float | None, Between(0, MAX_SPAN_S)] = None
    """The pause before each request that brings a tool's result, in place of the recorded one."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.path is None and not isinstance(self, PythonConfig):
            raise UserError("workload=dataset needs workload.path: a file with `prompt` or `messages`")


@dataclass
class PythonConfig(DatasetConfig):
    """Conversations from a function of the user's."""

    name: str = "python"
    _target_: str | None = None
    """The function that returns the conversations, such as `my_package.traffic.make`."""
    args: dict[str, Any] = field(default_factory=dict)
    """The function's keyword arguments."""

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
