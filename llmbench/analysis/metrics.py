"""The formulas. Failed requests are counted, stay out of every latency, and miss every SLO."""

import numpy as np

from llmbench.analysis.table import Floats, Mask, RequestTable
from llmbench.analysis.tally import Tally
from llmbench.config.slo import SloConfig
from llmbench.records import Metrics

PERCENTILES = {"median": 50, "p90": 90, "p95": 95, "p99": 99}
FAILED_STATUSES = ("error", "timeout", "empty", "cancelled")


def has_enough_samples(percent: float, samples: int) -> bool:
    """Whether at least one sample lies beyond the percentile. Otherwise it is little more than the maximum."""
    return samples * (100 - percent) >= 100


def latencies_ms(table: RequestTable) -> dict[str, Floats]:
    """Each per-request latency, by its name in the summary. NaN for a failed request, or where undefined."""
    waited = (table["sent_s"] - table["scheduled_s"]) * 1000
    gaps = np.where(table["output_tokens"] > 1, table["output_tokens"] - 1, np.nan)
    columns = {
        "ttft": table["ttft_ms"],
        "tpot": (table["e2el_ms"] - table["ttft_ms"]) / gaps,
        "e2el": table["e2el_ms"],
        "scheduled_ttft": table["ttft_ms"] + waited,
        "scheduled_e2el": table["e2el_ms"] + waited,
        "first_answer": table["first_answer_ms"],
    }
    ok = table.ok
    return {name: np.where(ok, column, np.nan) for name, column in columns.items()}


def client_delays_ms(table: RequestTable) -> dict[str, Floats]:
    """What passed between a request's scheduled time and its write."""
    return {
        "cap_wait": (table["ready_s"] - table["scheduled_s"]) * 1000,
        "send_lag": (table["sent_s"] - table["ready_s"]) * 1000,
        "connect": (table["sent_s"] - table["started_s"]) * 1000,  # part of the send lag
    }


def duration_s(table: RequestTable) -> float | None:
    """From the first request's scheduled time to the end of the last reply."""
    if np.isnan(table["ended_s"]).all() or np.isnan(table["scheduled_s"]).all():
        return None
    return float(np.nanmax(table["ended_s"]) - np.nanmin(table["scheduled_s"]))


def request_metrics(table: RequestTable, duration: float | None, slo: SloConfig) -> Metrics:
    """For a whole run or one group of it. A group's rates are over the whole run's duration."""
    ok, latencies = table.ok, latencies_ms(table)
    completed, failed = int(ok.sum()), int((~ok).sum())
    tokens_in, tokens_out = total(table["prompt_tokens"][ok]), total(table["output_tokens"][ok])
    cached = total(table["cached_tokens"][ok])
    metrics: Metrics = {
        "completed": completed,
        "failed": failed,
        "failure_rate": ratio(failed, len(table)),
        **{f"failed_{status}": int((table.labels["status"] == status).sum()) for status in FAILED_STATUSES},
        "total_input_tokens": tokens_in,
        "total_output_tokens": tokens_out,
        "mean_input_tokens": ratio(tokens_in, int(np.isfinite(table["prompt_tokens"][ok]).sum())),
        "mean_output_tokens": ratio(tokens_out, completed),
        "asked_input_tokens": total(table["asked_prompt_tokens"][ok]),
        "asked_output_tokens": total(table["asked_output_tokens"][ok]),
        "cached_tokens": cached,
        "cached_token_share": ratio(cached, tokens_in),
        "request_throughput": ratio(completed, duration),
        "output_throughput": ratio(tokens_out, duration),
        "total_token_throughput": ratio(tokens_in and tokens_in + (tokens_out or 0), duration),
    }
    for name, values in latencies.items():
        metrics |= distribution(name, values)
    metrics |= _itl(Tally.merged(pool.gaps_us for pool in table.pools.values()))
    metrics["num_tpot_samples"] = int(np.isfinite(latencies["tpot"]).sum())
    return metrics | _goodput(ok, latencies, duration, slo)


def distribution(name: str, values: Floats) -> Metrics:
    values = values[np.isfinite(values)]
    if not len(values):
        return _named(name, None)
    return _named(name, [values.mean(), values.std(), *np.percentile(values, list(PERCENTILES.values()))])


def total(values: Floats) -> int | None:
    return None if np.isnan(values).all() else int(np.nansum(values))


def ratio(part: float | None, whole: float | None) -> float | None:
    return None if part is None or not whole else part / whole


def _itl(gaps_us: Tally) -> Metrics:
    if not len(gaps_us):
        return _named("itl", None) | {"num_itl_samples": 0}
    statistics_us = [*gaps_us.mean_and_std(), *gaps_us.percentiles(PERCENTILES.values())]
    return _named("itl", [each / 1000 for each in statistics_us]) | {"num_itl_samples": len(gaps_us)}


def _named(name: str, statistics: list[float] | None) -> Metrics:
    keys = [f"{statistic}_{name}_ms" for statistic in ("mean", "std", *PERCENTILES)]
    return dict.fromkeys(keys) if statistics is None else dict(zip(keys, map(float, statistics), strict=True))


def _goodput(ok: Mask, latencies: dict[str, Floats], duration: float | None, slo: SloConfig) -> Metrics:
    """Limits apply from the scheduled time, so that a cap cannot hide queueing. One token meets any TPOT."""
    if not slo.limits_ms:
        return {"request_goodput": None}
    judged = {"ttft": "scheduled_ttft", "tpot": "tpot", "e2el": "scheduled_e2el"}
    missed = {name: latencies[judged[name]] > limit for name, limit in slo.limits_ms.items()}
    good = int((ok & ~np.any(list(missed.values()), axis=0)).sum())
    attainment = ratio(good, len(ok))
    return {
        "request_goodput": ratio(good, duration),
        "slo_attainment": attainment,
        "slo_met": attainment is not None and attainment >= slo.attainment,
        **{f"slo_missed_{name}": int(rows.sum()) for name, rows in missed.items()},
    }
