"""Judges each request against its SLO. Limits count from the scheduled time, so that no queue is hidden."""

from dataclasses import dataclass

import numpy as np

from llmbench.config.slo import SloConfig, Slos
from llmbench.measure.table import Floats, Mask, RequestTable

JUDGED_LATENCY = {"ttft": "scheduled_ttft", "tpot": "decode_tpot", "e2el": "scheduled_e2el"}


@dataclass(frozen=True)
class Judgement:
    """Each mask has a value for each request of a run. No request is in two of the first three."""

    good: Mask
    bad: Mask
    """The request failed, or exceeded a limit."""
    unjudged: Mask
    """The request kept the limits that could be checked, but had another limit that could not be."""
    over: dict[str, Mask]
    """For each limit, the requests that exceeded it."""
    limits_ms: dict[str, Floats]
    """NaN where a request has no such limit."""


def judge(table: RequestTable, latencies_ms: dict[str, Floats], buffered: Mask, slos: Slos) -> Judgement:
    """A request to which no limit applies is neither good nor bad, unless it failed."""
    limits_ms = _limits_ms(table, slos)
    has_slo = np.isfinite([*limits_ms.values()]).any(axis=0)
    streamed = table["streamed"] == 1
    for name in ("ttft", "tpot"):
        limits_ms[name] = np.where(streamed, limits_ms[name], np.nan)
    values_ms = {name: latencies_ms[judged] for name, judged in JUDGED_LATENCY.items()}

    # A user who gave up is judged on what they saw. Otherwise a server would gain by driving its users away.
    gave_up, waited_ms = table.has("status", "gave_up"), 1000 * (table["ended_s"] - table["scheduled_s"])
    first_token_ms = table["ttft_ms"] + 1000 * (table["sent_s"] - table["scheduled_s"])
    values_ms["ttft"] = np.where(gave_up, np.fmin(first_token_ms, waited_ms), values_ms["ttft"])
    values_ms["e2el"] = np.where(gave_up, waited_ms, values_ms["e2el"])
    has_limit = {name: np.isfinite(limit_ms) for name, limit_ms in limits_ms.items()}
    left_satisfied = gave_up & np.isfinite(first_token_ms) & ~has_limit["e2el"] & ~has_limit["tpot"]

    over = {name: values_ms[name] > limit_ms for name, limit_ms in limits_ms.items()}
    # A buffered reply's first token was ready some time before it arrived, so the model may have been in time.
    # The user was not served in time either way, so a late one is still bad.
    bad = (table.failed & has_slo) | np.any([*over.values()], axis=0)
    unjudged = buffered & has_limit["tpot"] & ~bad
    good = (table.ok | left_satisfied) & np.any([*has_limit.values()], axis=0) & ~bad & ~unjudged
    return Judgement(good, bad, unjudged, over, limits_ms)


def is_met(good: int, bad: int, unjudged: int, slo: SloConfig) -> bool | None:
    """None when the answer depends on requests that could not be judged, or when no request was judged."""
    if not (judged := good + bad + unjudged):
        return None
    if good / judged >= slo.attainment:
        return True
    return None if (good + unjudged) / judged >= slo.attainment else False


def _limits_ms(table: RequestTable, slos: Slos) -> dict[str, Floats]:
    limits_ms = {
        name: np.full(len(table), slos.run.limits_ms.get(name, np.nan), float) for name in JUDGED_LATENCY
    }
    for tenant, slo in slos.tenants.items():
        rows = table.has("tenant", tenant)
        for name, column in limits_ms.items():
            column[rows] = slo.limits_ms.get(name, np.nan)
    return limits_ms
