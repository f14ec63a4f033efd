"""Workloads of random tokens: prompts of stated lengths, and agents whose context grows with each call."""

import dataclasses
import math
from dataclasses import dataclass
from itertools import count as count_up
from itertools import pairwise
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from llmbench.config.workload import MAX_REQUESTS, AgentConfig, PoissonConfig, length_bounds
from llmbench.core.errors import UserError
from llmbench.core.plan import Conversation, Endpoint, Lane, Recorded, Source, Synthetic, Turn
from llmbench.sources.cells import Floats, Integers
from llmbench.workloads.arrivals import Schedule, random_stream, schedule_untimed
from llmbench.workloads.prefixes import Blocks, ideal_reuse
from llmbench.workloads.variation import lap_salt, varied

DEFAULT_PROMPTS = 24
DEFAULT_RATE = 1.0
DEFAULT_TASKS = 8


@dataclass
class LengthPlan:
    """A lane that has only lengths. It is stored in columns, so millions of rows need no object for each."""

    input_len: Integers
    output_len: Integers
    schedule: Schedule
    origin: Source
    endpoint: Endpoint
    seed: int
    blocks: Blocks | None = None
    block_size: int = 0
    category: NDArray[Any] | None = None
    adapter: NDArray[Any] | None = None
    recorded_ms: dict[str, Floats] = dataclasses.field(default_factory=dict)
    """The `ttft_ms` and `e2el_ms` that the file has, with NaN where a row has none."""

    def source(self) -> Source:
        reuse, blocks, at_s = None, self.blocks, self.schedule.at_s
        if blocks:
            if (repeats := self.schedule.repeats) is not None:
                blocks = Blocks(blocks.ids + (blocks.spread(repeats) << 32), blocks.offsets)
            reuse = ideal_reuse(self.input_len, blocks, self.block_size)
        source = self.schedule.annotate(self.origin, 0 if at_s is None else at_s[-1] - at_s[0])
        return replace(source, ideal_prefix_reuse=reuse)

    def to_lane(self) -> Lane:
        count, schedule = len(self.input_len), self.schedule
        if count > MAX_REQUESTS:
            raise UserError(
                f"{count:,} rows are past the limit of {MAX_REQUESTS:,} for one run. "
                "Cut a window with workload.start_s and workload.duration_s"
            )
        blocks: list[tuple[int, ...]] = [()] * count
        if self.blocks:
            ids = self.blocks.ids.tolist()
            blocks = [tuple(ids[start:end]) for start, end in pairwise(self.blocks.offsets.tolist())]
        at_s, categories, adapters = (
            [None] * count if each is None else each.tolist()
            for each in (schedule.at_s, self.category, self.adapter)
        )
        conversations = []
        rows = zip(self.input_len.tolist(), self.output_len.tolist(), self._recorded(), strict=True)
        for index, (length, output, recorded) in enumerate(rows):
            recipe = Synthetic(length, index, blocks[index], self.block_size)
            turn = Turn(
                recipe, output, True, at_s[index], endpoint=self.endpoint, stream=True, recorded=recorded
            )
            conversations.append(Conversation(str(index), (turn,), categories[index], adapters[index]))
        if schedule.repeats is not None and self.blocks:  # without blocks, each prompt is new already
            conversations = list(map(varied, conversations, map(lap_salt, schedule.repeats.tolist())))
        load = (schedule.concurrency, schedule.duration_s, schedule.stages)
        return Lane(tuple(conversations), self.source(), self.seed, *load, lap_s=schedule.lap_s)

    def _recorded(self) -> list[Recorded | None]:
        if not self.recorded_ms:
            return [None] * len(self.input_len)
        columns = {
            name: [None if math.isnan(ms) else ms for ms in each.tolist()]
            for name, each in self.recorded_ms.items()
        }
        columns |= {"prompt_tokens": self.input_len.tolist(), "output_tokens": self.output_len.tolist()}
        return [
            Recorded(**dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True)
        ]


def load_poisson(workload: PoissonConfig, seed: int) -> LengthPlan:
    if workload.rate is None and workload.concurrency is None and not workload.stages:
        workload = dataclasses.replace(workload, rate=DEFAULT_RATE)
    inputs, outputs = length_bounds(workload.input_len), length_bounds(workload.output_len)
    schedule = schedule_untimed(
        workload, seed, available=None, default_count=DEFAULT_PROMPTS, mean_output=sum(outputs) / 2
    )
    count = len(schedule.rows)
    if workload.num_prompts is None and workload.duration_s is None and not workload.stages:
        schedule.notes.append(f"{count} requests. For more, set workload.num_prompts or workload.duration_s.")

    def draw(name: str, low: int, high: int) -> Integers:
        return random_stream(seed, name).integers(low, high, count, endpoint=True)

    blocks = None
    if workload.prefix_len:
        blocks = Blocks(draw("prefixes", 0, workload.num_prefixes - 1), np.arange(count + 1))
    return LengthPlan(
        draw("input_len", *inputs),
        draw("output_len", *outputs),
        schedule,
        Source("poisson", "synthetic"),
        "completions",
        seed,
        blocks,
        workload.prefix_len,
    )


def load_agent(workload: AgentConfig, seed: int) -> Lane:
    schedule = schedule_untimed(
        workload,
        seed,
        available=None,
        default_count=DEFAULT_TASKS,
        mean_output=sum(length_bounds(workload.output_len)) / 2,
        turns_each=len(_steps_after(length_bounds(workload.steps)[0], workload.branches)),
    )
    tasks = len(schedule.rows)

    def draw(key: str, size: int) -> list[int]:
        low, high = length_bounds(getattr(workload, key))
        return list(random_stream(seed, key).integers(low, high, size, endpoint=True).tolist())

    steps = draw("steps", tasks)
    shapes = {each: _steps_after(each, workload.branches) for each in set(steps)}
    calls = sum(len(shapes[each]) for each in steps)
    if calls > MAX_REQUESTS:
        raise UserError(f"These agents would make {calls:,} calls, past the limit of {MAX_REQUESTS:,}")
    inputs, results, outputs = (
        draw("input_len", tasks),
        draw("tool_result_len", calls),
        draw("output_len", calls),
    )
    shortest_s, longest_s = length_bounds(workload.tool_delay_s)
    delays_s = random_stream(seed, "tool_delay_s").uniform(shortest_s, longest_s, calls).tolist()
    starts_s = [None] * tasks if schedule.at_s is None else schedule.at_s.tolist()

    system_len, numbers = workload.system_len, count_up()
    conversations = []
    for task, start_s in enumerate(starts_s):
        call = next(numbers)
        opening = Synthetic(
            system_len + inputs[task], call, (0,) * bool(system_len), system_len, system=bool(system_len)
        )
        turns = [Turn(opening, outputs[call], True, start_s, endpoint="chat")]
        for after, call in zip(shapes[steps[task]][1:], numbers, strict=False):
            result = Synthetic(results[call], call, follows=True)
            turns.append(
                Turn(result, outputs[call], True, think_s=delays_s[call], after=after, endpoint="chat")
            )
        conversations.append(Conversation(str(task), tuple(turns)))
    return schedule.lane(conversations, Source("agent", "synthetic"), seed)


def _steps_after(steps: int, branches: int) -> list[tuple[int, ...] | None]:
    """Each call's `after`. The steps between the first and the last run once in each branch."""
    if branches == 1:
        return [None] * steps
    middle = steps - 2
    branch: list[tuple[int, ...] | None] = [(0,), *[None] * (middle - 1)]
    return [None, *branch * branches, tuple(middle * (each + 1) for each in range(branches))]
