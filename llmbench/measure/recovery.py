"""How long a server takes to get back to normal after an overload."""

from dataclasses import dataclass

import numpy as np

from llmbench.core.records import Stage
from llmbench.measure.run import Run
from llmbench.measure.table import Mask

SLOW_FACTOR = 2.0
SLOW_MARGIN_MS = 50.0
MIN_REQUESTS = 3


@dataclass(frozen=True)
class Recovery:
    after_s: float | None
    """From the start of the stage. None if requests were still slow when the load rose again or the run ended."""


def recovery_in(run: Run, index: int) -> Recovery | None:
    """None unless stage `index` lowers the load, and the stage before it ended overloaded."""
    stages = run.stages
    if not index or min(_loads(stages[index])) >= _loads(stages[index - 1])[1]:
        return None
    scheduled_s, before = run.table["scheduled_s"], stages[index - 1]
    last_quarter = (before.end_s - (before.end_s - before.start_s) / 4 <= scheduled_s) & (
        scheduled_s < before.end_s
    )
    # The SLO says what is slow if the overload broke it. Otherwise the server's own best stage does.
    for slow in (run.judgement.bad, _much_slower_than_at_best(run)):
        if last_quarter.any() and slow[last_quarter].mean() > 0.5:
            return _recovery(run, index, slow)
    return None


def _recovery(run: Run, index: int, slow: Mask) -> Recovery:
    """Splits the requests where most before are slow and most after are not, so a stray one moves nothing."""
    stages, scheduled_s = run.stages, run.table["scheduled_s"]
    rises = (
        each for each in range(index + 1, len(stages)) if max(_loads(stages[each])) > _loads(stages[index])[1]
    )
    start_s, end_s = stages[index].start_s, stages[next(rises, len(stages)) - 1].end_s
    if not any(_loads(stages[index])):  # a pause has no requests to show it, so the backlog's end does
        drained_s = float(np.nanmax(run.table["ended_s"][scheduled_s < start_s]))
        return Recovery(max(drained_s - start_s, 0) if drained_s <= end_s else None)
    rows = np.flatnonzero((start_s <= scheduled_s) & (scheduled_s < end_s))
    rows = rows[np.argsort(scheduled_s[rows], kind="stable")]
    first_normal = int(np.argmax(np.r_[0, np.cumsum(slow[rows] - 0.5)]))
    if len(rows) - first_normal < MIN_REQUESTS:
        return Recovery(None)
    if not first_normal:
        return Recovery(0.0)
    # The backlog was gone when the last slow request's reply began, or when the next request came, if sooner.
    last_slow, next_s = rows[first_normal - 1], scheduled_s[rows[first_normal]]
    return Recovery(float(np.fmin(scheduled_s[last_slow] + run.wait_ms[last_slow] / 1000, next_s) - start_s))


def _much_slower_than_at_best(run: Run) -> Mask:
    wait_ms, usual_ms = run.wait_ms, []
    for _, stage in run.table.select(np.isfinite(wait_ms)).split("stage"):
        own_ms = wait_ms[stage.rows]
        # Without a calm stage before the overload, the end of a later one shows what is usual.
        usual_ms += [np.median(part) for part in (own_ms, own_ms[-max(len(own_ms) // 4, MIN_REQUESTS) :])]
    limit_ms = SLOW_FACTOR * min(usual_ms, default=np.inf) + SLOW_MARGIN_MS
    return np.asarray(run.table.failed | (wait_ms > limit_ms))


def _loads(stage: Stage) -> tuple[float, float]:
    """Its rate or concurrency at its start and at its end."""
    first, last = (
        (stage.concurrency, stage.to_concurrency) if stage.rate is None else (stage.rate, stage.to_rate)
    )
    return first or 0, (first or 0) if last is None else last
