"""Which rows are sent, and when."""

import dataclasses
import math
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from llmbench.config.workload import MAX_REQUESTS, MAX_SPAN_S, RecordingConfig, TraceConfig, WorkloadConfig
from llmbench.core.errors import UserError
from llmbench.core.plan import Source, Stage
from llmbench.workloads.seeds import random_stream
from llmbench.workloads.stages import expected_arrivals, plan_stages, stretch_over, user_seconds

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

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
    lap_rows: int | None = None
    """Set when the rows repeat after this many, and each lap must get prompts of its own."""

    def annotate(self, source: Source) -> Source:
        return replace(source, notes=(*source.notes, *self.notes), warnings=source.warnings | self.warnings)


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
        at_s = _within_limit(at_s[at_s < (duration_s or math.inf)])
        schedule = Schedule(np.arange(len(at_s)), at_s, cap)
        schedule.notes.append(_open_loop_note(_drawn_gaps(rate, workload.burstiness), cap))

    if available is not None and len(schedule.rows) > available:
        schedule.rows %= available
        repeats = (
            f"The {available:,} prompts repeat to fill the run, so cache hits may make the server look faster. "
            "Set workload.unique_prompts=true to start each repeat differently."
        )
        if workload.unique_prompts:
            schedule.lap_rows = available
            schedule.notes.append(f"The {available:,} prompts repeat, and each repeat starts differently.")
        elif schedule.at_s is None:  # whether a closed loop gets that far is not known yet
            schedule.notes.append(repeats)
        else:
            schedule.warnings["repeated_prompts"] = repeats
    elif available is not None and wanted is not None and wanted > available:
        schedule.warnings["fewer_prompts"] = (
            f"workload.num_prompts is {wanted:,}, but there are only {available:,}. Each is sent once."
        )
    return schedule


def _schedule_stages(workload: WorkloadConfig, seed: int, mean_output: float, turns_each: int) -> Schedule:
    stages = plan_stages(workload)
    length_s = stages[-1].end_s
    in_stages = f"in {len(stages)} stage{'s' * (len(stages) > 1)}, over {length_s:g} s"
    if stages[0].rate is None:
        users = max(users for stage in stages for _, users in stage.user_steps())
        rows = np.arange(_count_to_keep_busy(user_seconds(stages), mean_output, turns_each))
        note = f"Closed loop {in_stages}, with a concurrency of up to {users}."
        return Schedule(rows, None, users, length_s, notes=[note], stages=stages)
    expected = expected_arrivals(stages)
    steady_s = draw_times(
        _count_to_outlast(expected, 1, workload.burstiness, seed), 1, workload.burstiness, seed
    )
    at_s = stretch_over(stages, steady_s[steady_s < expected])
    cap = None if workload.concurrency == "auto" else workload.concurrency
    note = _open_loop_note(f"{in_stages}, {_drawn_gaps(expected / length_s, workload.burstiness)}", cap)
    return Schedule(
        np.arange(len(at_s)), at_s, cap, notes=[note.replace(", at ", ", at a mean of ")], stages=stages
    )


def _count_to_keep_busy(user_s: float, mean_output: float, turns_each: int) -> int:
    requests = math.ceil(user_s * FASTEST_SLOT_TOKENS_PER_S / max(mean_output, 1))
    return -(-min(max(requests, MIN_TIMED_LOOP_PROMPTS), MAX_TIMED_LOOP_PROMPTS) // turns_each)


def schedule_in_order(rows: Integers, workload: RecordingConfig, seed: int, mean_output: float) -> Schedule:
    """Schedules a file's rows in their order, and ignores any times that they have."""
    if workload.start_s or workload.speedup != 1:
        raise UserError(
            "workload.start_s and workload.speedup need the rows' times. Set workload.rate instead"
        )
    count = len(rows)
    if isinstance(workload, TraceConfig) and workload.shuffle:
        rows = random_stream(seed, "subset").permutation(rows)
    schedule = schedule_untimed(workload, seed, available=count, default_count=count, mean_output=mean_output)
    schedule.rows = rows[schedule.rows]
    return schedule


def schedule_recorded(
    times_s: Floats, usable: NDArray[np.bool_], workload: RecordingConfig, seed: int, mean_output: float
) -> Schedule:
    """Schedules rows by their times, which need not be sorted. The window counts from the earliest row."""
    end_s = workload.start_s + ((workload.keep_times and workload.duration_s) or math.inf)
    rows = np.flatnonzero(usable & (times_s >= workload.start_s) & (times_s < end_s))
    if not len(rows):
        raise UserError(
            f"The selection is empty: no usable row is in the window from {workload.start_s:g} s, and the "
            f"file spans {times_s.max():,.3f} s. Change workload.start_s or workload.duration_s"
        )
    notes = []
    if len(rows) < usable.sum():
        notes.append(f"The window holds {len(rows):,} of {usable.sum():,} rows.")
    at_s = times_s[rows]
    if out_of_order := np.count_nonzero(at_s[1:] < at_s[:-1]):
        order = np.argsort(at_s, kind="stable")
        rows, at_s = rows[order], at_s[order]
        notes.append(f"Sorted by time: {out_of_order:,} rows were earlier than the row before.")

    if not workload.keep_times or workload.stages:
        schedule = schedule_in_order(rows, dataclasses.replace(workload, start_s=0), seed, mean_output)
        schedule.notes[:0] = notes
        return schedule

    if isinstance(workload, TraceConfig) and workload.shuffle:
        raise UserError("workload.shuffle is for rows without times. Set workload.keep_times=false as well")
    if getattr(workload, "shuffle", False):
        notes.append(
            "workload.shuffle has no effect on rows with times, unless workload.keep_times is false."
        )
    if workload.num_prompts is not None and workload.num_prompts > 0:
        rows, at_s = rows[: workload.num_prompts], at_s[: workload.num_prompts]
    at_s -= at_s[0]
    speedup = _speedup(at_s, workload)
    if workload.rate is not None and workload.speedup != 1:
        notes.append("workload.rate takes the place of workload.speedup.")
    if workload.burstiness is None:
        at_s /= speedup
        pace = f"at the recorded times, {speedup:.4g}× as fast" if speedup != 1 else "at the recorded times"
    else:
        rate = workload.rate or speedup * (mean_rate(at_s) or math.inf)
        at_s, pace = (
            draw_times(len(rows), rate, workload.burstiness, seed),
            _drawn_gaps(rate, workload.burstiness),
        )
    pace += f", over {at_s[-1]:,.1f} s"
    cap = None if workload.concurrency == "auto" else workload.concurrency
    return Schedule(
        rows, _within_limit(at_s), cap, speedup=speedup, notes=[*notes, _open_loop_note(pace, cap)]
    )


def mean_rate(at_s: Floats) -> float | None:
    """Arrivals a second, as one over the mean gap. None if all arrivals are at one time."""
    span_s = float(at_s[-1] - at_s[0])
    return (len(at_s) - 1) / span_s if span_s else None


def _speedup(at_s: Floats, workload: RecordingConfig) -> float:
    if workload.rate is None:
        return workload.speedup
    recorded = mean_rate(at_s)
    if recorded is None and len(at_s) > 1 and workload.burstiness is None and workload.rate != math.inf:
        raise UserError(
            "The selected rows all have the same time, so they can't be sped up to workload.rate. "
            "Widen the window, or set workload.keep_times=false"
        )
    return workload.rate / (recorded or workload.rate) if workload.rate != math.inf else math.inf


def _count_to_outlast(duration_s: float, rate: float, burstiness: float | None, seed: int) -> int:
    count = math.ceil(min(duration_s * rate, MAX_REQUESTS)) + 1
    while count <= MAX_REQUESTS:
        if draw_times(count, rate, burstiness, seed)[-1] >= duration_s:
            return count
        count += count // 4 + 1
    raise UserError(f"This rate and duration would send over {MAX_REQUESTS:,} requests, which is the limit")


def _within_limit(at_s: Floats) -> Floats:
    if not at_s[-1] <= MAX_SPAN_S:
        raise UserError(
            "The run would last longer than a year, the limit. Raise workload.rate or workload.speedup"
        )
    return at_s


def _drawn_gaps(rate: float, burstiness: float | None) -> str:
    if rate == math.inf:
        return "with everything sent at once"
    gaps = {1.0: "Poisson", math.inf: "even"}.get(burstiness or 1.0, f"gamma (shape {burstiness})")
    return f"at {rate:.4g}/s, with {gaps} gaps"


def _open_loop_note(pace: str, cap: int | None) -> str:
    return f"Open loop {pace}; {f'at most {cap}' if cap else 'no cap on requests'} in flight."
