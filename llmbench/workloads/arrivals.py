"""When conversations start: in a closed loop, at a rate, or in stages."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import numpy as np
from msgspec.structs import replace

from llmbench.config.workload import MAX_REQUESTS, MAX_SPAN_S, WorkloadConfig
from llmbench.core.errors import UserError
from llmbench.core.plan import Conversation, Lane, Source, Stage
from llmbench.sources.cells import Floats, Integers

AUTO_CONCURRENCY = 4
# A closed loop with a duration needs a plan that outlasts it: enough for a server faster than any real one.
FASTEST_SLOT_TOKENS_PER_S = 2_000
MIN_TIMED_LOOP_PROMPTS = 10_000
MAX_TIMED_LOOP_PROMPTS = 200_000


@dataclass
class Schedule:
    rows: Integers
    """The rows to send, in order. A row appears again when a duration needs more than there are."""
    at_s: Floats | None
    """None in a closed loop."""
    concurrency: int | None
    duration_s: float | None = None
    speedup: float = 1.0
    notes: list[str] = field(default_factory=list)
    warnings: dict[str, str] = field(default_factory=dict)
    stages: tuple[Stage, ...] = ()
    repeats: Integers | None = None
    """Set when a row that is sent again must get new prompts. Rows with the same number still share prefixes."""
    pace: str | None = None
    """How rows that have times are paced."""
    repeats_after: int | None = None
    lap_s: float | None = None

    def annotate(self, source: Source, span_s: float = 0.0) -> Source:
        paced = [_open_loop_note(f"{self.pace}, over {span_s:,.1f} s", self.concurrency)] if self.pace else []
        return replace(source, repeats_after=self.repeats_after).noting(*self.notes, *paced, **self.warnings)

    def lane(self, conversations: Iterable[Conversation], source: Source, seed: int) -> Lane:
        lane = Lane(tuple(conversations), source, seed, self.concurrency, self.duration_s, self.stages)
        times_s = [turn.at_s for turn in lane.turns() if turn.at_s is not None] if self.pace else [0.0]
        return replace(lane, source=self.annotate(source, max(times_s) - min(times_s)), lap_s=self.lap_s)


def random_stream(seed: int, name: str) -> np.random.Generator:
    """Each name has an independent stream, so that changing one key leaves every other draw as it was."""
    return np.random.default_rng([seed, *name.encode()])


def draw_times(count: int, rate: float, burstiness: float | None, seed: int) -> Floats:
    """Arrival times from 0, with gamma gaps of shape `burstiness` and mean 1 / rate.

    Another rate gives the same times, stretched.
    """
    shape = burstiness or 1.0
    gaps = np.ones(count - 1)
    if shape != math.inf:
        gaps = random_stream(seed, "arrivals").gamma(shape, 1 / shape, count - 1)
    return np.asarray(np.concatenate([[0.0], np.cumsum(gaps)]) / rate)


def schedule_untimed(
    workload: WorkloadConfig,
    seed: int,
    *,
    available: int | None,
    default_count: int,
    mean_output: float,
    turns_each: int = 1,
) -> Schedule:
    """Schedules rows that have no times. `available` is their number, or None if any number can be made."""
    rate, duration_s, wanted = workload.rate, workload.duration_s, workload.num_prompts
    cap = workload.concurrency
    if cap == "auto":
        cap = AUTO_CONCURRENCY if rate is None else None
    if wanted is not None and wanted <= 0:
        wanted = available
    count = min(wanted or default_count, available or MAX_REQUESTS)
    fills_duration = duration_s is not None and wanted is None

    if workload.stages:
        schedule = _schedule_stages(workload, seed, mean_output, turns_each)
    elif rate is None and cap is not None:
        if fills_duration and duration_s:
            count = _count_to_keep_busy(cap * duration_s, mean_output, turns_each)
        until = f", for {duration_s:g} s or {count:,} prompts, whichever ends first" if duration_s else ""
        schedule = Schedule(np.arange(count), None, cap, duration_s)
        schedule.notes.append(f"Closed loop at concurrency {cap}{until}.")
        if workload.burstiness is not None:
            schedule.notes.append("workload.burstiness has no effect without workload.rate.")
    else:
        rate = rate or math.inf
        if fills_duration and duration_s and rate != math.inf:
            count = _count_to_outlast(duration_s, rate, workload.burstiness, seed)
        at_s = draw_times(count, rate, workload.burstiness, seed)
        at_s = within_limit(at_s[at_s < (duration_s or math.inf)])
        schedule = Schedule(np.arange(len(at_s)), at_s, cap)
        schedule.notes.append(_open_loop_note(drawn_gaps(rate, workload.burstiness), cap))

    if available is not None and len(schedule.rows) > available:
        laps, schedule.rows = np.divmod(schedule.rows, available)
        if workload.unique_prompts:
            schedule.repeats = laps
            schedule.notes.append(f"The {available:,} prompts repeat, and each repeat starts differently.")
        else:
            schedule.repeats_after = available
            if schedule.at_s is not None:  # whether a closed loop gets that far is not known yet
                schedule.warnings["repeated_prompts"] = repeats_warning(available)
    elif available is not None and wanted is not None and wanted > available:
        schedule.warnings["fewer_prompts"] = (
            f"workload.num_prompts is {wanted:,}, but there are only {available:,}. Each is sent once."
        )
    return schedule


def repeats_warning(available: int) -> str:
    return (
        f"The {available:,} prompts repeat to fill the run, so cache hits may make the server look faster. "
        "Set workload.unique_prompts=true to start each repeat differently."
    )


def _schedule_stages(workload: WorkloadConfig, seed: int, mean_output: float, turns_each: int) -> Schedule:
    stages = _plan_stages(workload)
    length_s = stages[-1].end_s
    in_stages = f"in {len(stages)} stage{'s' * (len(stages) > 1)}, over {length_s:g} s"
    if stages[0].rate is None:
        users = max(users for stage in stages for _, users in stage.user_steps())
        user_s = sum(
            (each.end_s - each.start_s) * max(each.concurrency or 0, each.to_concurrency or 0)
            for each in stages
        )
        rows = np.arange(_count_to_keep_busy(user_s, mean_output, turns_each))
        note = f"Closed loop {in_stages}, with a concurrency of up to {users}."
        return Schedule(rows, None, users, length_s, notes=[note], stages=stages)
    expected = float(_arrivals_by_end(stages)[-1])
    steady_s = draw_times(
        _count_to_outlast(expected, 1, workload.burstiness, seed), 1, workload.burstiness, seed
    )
    at_s = stretch_over(stages, steady_s[steady_s < expected])
    cap = None if workload.concurrency == "auto" else workload.concurrency
    note = _open_loop_note(f"{in_stages}, {drawn_gaps(expected / length_s, workload.burstiness)}", cap)
    return Schedule(
        np.arange(len(at_s)), at_s, cap, notes=[note.replace(", at ", ", at a mean of ")], stages=stages
    )


def _count_to_keep_busy(user_s: float, mean_output: float, turns_each: int) -> int:
    requests = math.ceil(user_s * FASTEST_SLOT_TOKENS_PER_S / max(mean_output, 1))
    return -(-min(max(requests, MIN_TIMED_LOOP_PROMPTS), MAX_TIMED_LOOP_PROMPTS) // turns_each)


def mean_rate(at_s: Floats) -> float | None:
    """Arrivals a second, as one over the mean gap. None if all arrivals are at one time."""
    span_s = float(at_s[-1] - at_s[0])
    return (len(at_s) - 1) / span_s if span_s else None


def _count_to_outlast(duration_s: float, rate: float, burstiness: float | None, seed: int) -> int:
    count = math.ceil(min(duration_s * rate, MAX_REQUESTS)) + 1
    while count <= MAX_REQUESTS:
        if draw_times(count, rate, burstiness, seed)[-1] >= duration_s:
            return count
        count += count // 4 + 1
    raise UserError(f"This rate and duration would send over {MAX_REQUESTS:,} requests, which is the limit")


def within_limit(at_s: Floats) -> Floats:
    if not at_s[-1] <= MAX_SPAN_S:
        raise UserError(
            "The run would last longer than a year, the limit. Raise workload.rate or workload.speedup"
        )
    return at_s


def drawn_gaps(rate: float, burstiness: float | None) -> str:
    if rate == math.inf:
        return "with everything sent at once"
    gaps = {1.0: "Poisson", math.inf: "even"}.get(burstiness or 1.0, f"gamma (shape {burstiness})")
    return f"at {rate:.4g}/s, with {gaps} gaps"


def _open_loop_note(pace: str, cap: int | None) -> str:
    return f"Open loop {pace}; {f'at most {cap}' if cap else 'no cap on requests'} in flight."


def _plan_stages(workload: WorkloadConfig) -> tuple[Stage, ...]:
    """A stage with no name is called by its number, from 1."""
    configs = workload.stage_configs
    bounds_s = pairwise([0.0, *accumulate(each.duration_s for each in configs)])
    return tuple(
        Stage(
            each.name or str(number), *span_s, each.rate, each.to_rate, each.concurrency, each.to_concurrency
        )
        for number, (each, span_s) in enumerate(zip(configs, bounds_s, strict=True), 1)
    )


def stretch_over(stages: Sequence[Stage], steady_s: Floats) -> Floats:
    """Turns arrivals at one a second into arrivals at the stages' rates.

    An arrival at `u` moves to the moment by which the stages expect `u` arrivals. Within a stage that is the
    root of `rate * t + slope * t² / 2 = u`.
    """
    by_end = _arrivals_by_end(stages)
    index = np.searchsorted(by_end, steady_s, side="right")
    within = steady_s - np.concatenate([[0.0], by_end])[index]
    start_s, length_s, rate, to_rate = _columns(stages)[:, index]
    rate_then = np.sqrt(np.maximum(rate**2 + 2 * (to_rate - rate) / length_s * within, 0))
    return np.asarray(start_s + 2 * within / np.where(within > 0, rate + rate_then, 1))


def _arrivals_by_end(stages: Sequence[Stage]) -> Floats:
    _, length_s, rate, to_rate = _columns(stages)
    return np.cumsum(length_s * (rate + to_rate) / 2)


def _columns(stages: Sequence[Stage]) -> Floats:
    ends = [(each.rate, each.rate if each.to_rate is None else each.to_rate) for each in stages]
    spans_s = [(each.start_s, each.end_s - each.start_s) for each in stages]
    return np.hstack([spans_s, np.array(ends, np.float64)]).T
