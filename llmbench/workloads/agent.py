"""Synthetic agents: a shared system prompt, a context that grows with each call, and pauses for tools."""

from itertools import count as count_up

from llmbench.config.workload import MAX_REQUESTS, AgentConfig, length_bounds
from llmbench.core.errors import UserError
from llmbench.core.plan import Conversation, Lane, Source, Synthetic, Turn
from llmbench.workloads.arrivals import schedule_untimed
from llmbench.workloads.seeds import random_stream

DEFAULT_TASKS = 8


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
    source = schedule.annotate(Source("agent", "synthetic"))
    return Lane(
        tuple(conversations),
        source,
        seed,
        schedule.concurrency,
        schedule.duration_s,
        stages=schedule.stages,
    )


def _steps_after(steps: int, branches: int) -> list[tuple[int, ...] | None]:
    """Each call's `after`. The steps between the first and the last run once in each branch."""
    if branches == 1:
        return [None] * steps
    middle = steps - 2
    branch: list[tuple[int, ...] | None] = [(0,), *[None] * (middle - 1)]
    return [None, *branch * branches, tuple(middle * (each + 1) for each in range(branches))]
