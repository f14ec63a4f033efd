"""Why a run missed its SLO: when, which limit, and the cause that most of the missed requests point to."""

import numpy as np
from msgspec import Struct

from llmbench.measure.causes import CAUSES
from llmbench.measure.measurement import Measurement
from llmbench.measure.miss_context import MissContext
from llmbench.measure.table import Mask

CLEAR_SHARE = 2 / 3  # a cause is named if it explains this share of the missed requests
NOTABLE_SHARE = 0.2
THROUGHOUT_SHARE = 0.7
UNCLEAR = "unclear"


class SloMiss(Struct, kw_only=True):
    tenant: str | None
    """In a mix, the tenant that fell furthest short."""
    limit: str
    """`ttft`, `tpot` or `e2el`, whichever most requests exceeded, or `failures`."""
    start_s: float | None
    end_s: float | None
    """The missed requests, but for a few strays, were scheduled between these times."""
    when: str
    cause: str
    """A key of `causes.CAUSES`, or `unclear`."""
    evidence: str


def explain_miss(whole: Measurement) -> SloMiss | None:
    if not whole.has_slo or whole.slo_met is not False or not whole.bad.any():
        return None
    missing = {name: each for name, each in whole.groups("tenant").items() if each.slo_met is False}
    tenant = max(missing, key=lambda name: missing[name].bad.mean(), default=None)
    m = whole if tenant is None else missing[tenant]
    reasons = {name: m.over_limit(name) for name in m.run.judgement.over}
    # A search stops a probe because it is overloaded, so the stopped requests are an effect and not the cause.
    reasons["failures"] = m.requests.failed & ~m.requests.stopped
    if not np.any([*reasons.values()]):
        reasons["failures"] = m.requests.failed
    counts = {name: int(rows.sum()) for name, rows in reasons.items()}
    # A late first token makes the end late too, so the earlier limit is preferred when they are about equal.
    limit = next(name for name, count in counts.items() if count >= 0.8 * max(counts.values()))
    missed = np.zeros(len(m.run.table), bool)
    missed[m.requests.row_numbers[reasons[limit]]] = True
    start_s, end_s, when = _when(m, m.bad)
    cause, evidence = _likely_cause(MissContext(m.run, limit, missed, whole.uneven_replica))
    return SloMiss(
        tenant=tenant, limit=limit, start_s=start_s, end_s=end_s, when=when, cause=cause, evidence=evidence
    )


def _when(m: Measurement, missed: Mask) -> tuple[float | None, float | None, str]:
    scheduled_s = m.requests["scheduled_s"]
    if m.run.blocks or np.isnan(scheduled_s[missed]).all():
        return None, None, "during the run"
    # A few stray misses, far from the rest, must not stretch the period.
    low_s, high_s = np.nanpercentile(scheduled_s[missed], [5, 95], method="nearest")
    near_s = scheduled_s[missed & (np.abs(scheduled_s - (low_s + high_s) / 2) <= 1.5 * (high_s - low_s))]
    start_s, end_s = float(near_s.min()), float(near_s.max())
    covered = (start_s <= scheduled_s) & (scheduled_s <= end_s)
    first_s, last_s = np.nanmin(scheduled_s), np.nanmax(scheduled_s)
    if covered.mean() >= THROUGHOUT_SHARE and end_s - start_s >= THROUGHOUT_SHARE * (last_s - first_s):
        return start_s, end_s, "throughout the run"
    when = f"from {start_s:,.1f} s to {end_s:,.1f} s" if end_s - start_s >= 0.1 else f"at {start_s:,.1f} s"
    stages = [stage.name for stage in m.run.stages if stage.start_s <= end_s and start_s < stage.end_s]
    if stages:
        when += f" (stage {stages[0]})" if len(stages) == 1 else f" (stages {stages[0]} to {stages[-1]})"
    return start_s, end_s, when if len(near_s) == missed.sum() else f"mostly {when}"


def _likely_cause(miss: MissContext) -> tuple[str, str]:
    """Each missed request goes to the first cause that explains it."""
    unexplained, total, found = miss.missed.copy(), int(miss.missed.sum()), {}
    for name, cause in CAUSES.items():
        if (explained := unexplained & cause.explains(miss)).sum() >= NOTABLE_SHARE * total:
            found[name] = explained
        if not (unexplained := unexplained & ~explained).any():
            break
    shares = {name: rows.sum() / total for name, rows in found.items()}
    for name, share in shares.items():
        if share >= CLEAR_SHARE or (share >= 0.5 and len(shares) == 1):
            return name, CAUSES[name].evidence(miss, found[name])
    if not found:
        return UNCLEAR, miss.what_is_known()
    parts = [f"{share:.0%} point to {CAUSES[name].label}" for name, share in shares.items()]
    return UNCLEAR, f"Of the requests that missed, {' and '.join(parts)}."
