"""Which of a file's rows are sent, and when: the window, the multiple of its traffic, and the pace."""

import dataclasses
import math
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from llmbench.config.workload import RecordingConfig, TraceConfig
from llmbench.core.errors import UserError
from llmbench.core.plan import Source
from llmbench.sources.cells import Floats, Integers
from llmbench.workloads import shaping
from llmbench.workloads.arrivals import (
    Schedule,
    draw_times,
    drawn_gaps,
    mean_rate,
    random_stream,
    schedule_untimed,
    within_limit,
)
from llmbench.workloads.prefixes import Blocks

Config = TypeVar("Config", bound=RecordingConfig)


def with_start(
    workload: Config, source: Source, tokens: Callable[[], tuple[Floats, Integers]]
) -> tuple[Config, Source]:
    """Settles `start_s=busiest`. `tokens` gives each row's time and its tokens."""
    if workload.start_s != "busiest" or not workload.duration_s:
        return workload, source
    start_s = shaping.busiest_start_s(*tokens(), workload.duration_s)
    note = f"The busiest {workload.duration_s:g} s, by tokens, start {start_s:,.3f} s after the first row."
    return dataclasses.replace(workload, start_s=start_s), source.noting(note)


def window_s(workload: RecordingConfig) -> tuple[float, float]:
    return workload.start_s, workload.start_s + ((workload.keep_times and workload.duration_s) or math.inf)


def schedule_rows(
    times_s: Floats | None,
    usable: NDArray[np.bool_],
    workload: RecordingConfig,
    seed: int,
    mean_output: float,
    blocks: Callable[[], Blocks | None],
    from_zero: bool = True,
) -> Schedule:
    """Schedules rows by their times, which need not be sorted, or else in their order."""
    if times_s is None:
        if workload.start_s:
            raise UserError("workload.start_s needs rows that have times")
        return _in_order(np.flatnonzero(usable), workload, seed, mean_output)
    start_s, end_s = window_s(workload)
    rows, notes = np.flatnonzero(usable & (times_s >= start_s) & (times_s < end_s)), []
    if not len(rows):
        raise UserError(
            f"The selection is empty: no usable row is in the window from {start_s:g} s, and the "
            f"file spans {times_s.max():,.3f} s. Change workload.start_s or workload.duration_s"
        )
    if len(rows) < usable.sum():
        notes.append(f"The window holds {len(rows):,} of {usable.sum():,} rows.")
    at_s = times_s[rows]
    if out_of_order := np.count_nonzero(at_s[1:] < at_s[:-1]):
        order = np.argsort(at_s, kind="stable")
        rows, at_s = rows[order], at_s[order]
        notes.append(f"Sorted by time: {out_of_order:,} rows were earlier than the row before.")
    if workload.keep_times and not workload.stages:
        at_s -= at_s[0] if from_zero else 0
        schedule = _at_own_times(rows, at_s, workload, seed, blocks)
    else:
        schedule = _in_order(rows, workload, seed, mean_output)
    schedule.notes[:0] = notes
    return schedule


def _in_order(rows: Integers, workload: RecordingConfig, seed: int, mean_output: float) -> Schedule:
    if workload.speedup != 1 or workload.multiply != 1:
        raise UserError(
            "workload.speedup and workload.multiply need the rows' times. Set workload.rate instead"
        )
    if isinstance(workload, TraceConfig) and workload.shuffle:
        rows = random_stream(seed, "subset").permutation(rows)
    schedule = schedule_untimed(
        workload, seed, available=len(rows), default_count=len(rows), mean_output=mean_output
    )
    schedule.rows = rows[schedule.rows]
    return schedule


def _at_own_times(
    rows: Integers, at_s: Floats, workload: RecordingConfig, seed: int, blocks: Callable[[], Blocks | None]
) -> Schedule:
    if workload.shuffle and isinstance(workload, TraceConfig):
        raise UserError("workload.shuffle is for rows without times. Set workload.keep_times=false as well")
    notes = []
    if workload.shuffle:
        notes.append(
            "workload.shuffle has no effect on rows with times, unless workload.keep_times is false."
        )
    if workload.num_prompts is not None and workload.num_prompts > 0:
        rows, at_s = rows[: workload.num_prompts], at_s[: workload.num_prompts]
    repeats, lap_s = None, None
    if workload.multiply != 1:
        lap_s = (rate := mean_rate(at_s)) and len(at_s) / rate
        shared = blocks() if workload.multiply % 1 else None
        taken, at_s, repeats = shaping.multiplied(at_s, workload.multiply, shared and shared.take(rows), seed)
        notes.append(
            f"{workload.multiply:g} times the traffic: {len(taken):,} conversations in place of {len(rows):,}."
        )
        rows = rows[taken]
    speedup = _speedup(at_s, workload)
    if workload.rate is not None and workload.speedup != 1:
        notes.append("workload.rate takes the place of workload.speedup.")
    if workload.burstiness is None:
        at_s /= speedup
        pace = f"at the recorded times, {speedup:.4g}× as fast" if speedup != 1 else "at the recorded times"
    else:
        rate = workload.rate or speedup * (mean_rate(at_s) or math.inf)
        at_s = draw_times(len(rows), rate, workload.burstiness, seed)
        pace = drawn_gaps(rate, workload.burstiness)
    cap = None if workload.concurrency == "auto" else workload.concurrency
    lap_s = lap_s / speedup if lap_s and workload.burstiness is None else None
    return Schedule(
        rows, within_limit(at_s), cap, speedup=speedup, notes=notes, repeats=repeats, pace=pace, lap_s=lap_s
    )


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
