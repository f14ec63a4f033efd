"""How long a server takes to reach its steady state under an open loop, starting from idle."""

import numpy as np

from llmbench.measure.measurement import Measurement
from llmbench.measure.table import Floats

QUEUE_FACTOR = 4.0


def settling_s(measured: Measurement, window_s: float) -> float:
    """`window_s` is the time over which the requests arrived. In a mix, the slowest tenant decides."""
    tenants = measured.groups("tenant").values() or [measured]
    return max(_batch_s(each) + _queue_s(each, len(measured.requests) / window_s) for each in tenants)


def _batch_s(measured: Measurement) -> float:
    """The batch fills in the time of a long conversation, and takes longer if a fuller batch decodes slower."""
    lasted_ms = max(_percentile(measured.latency_ms(name), 90) for name in ("e2el", "task"))
    tpot_ms = measured.latency_ms("tpot")
    quickest_ms = _percentile(tpot_ms, 5)
    return lasted_ms / 1000 * (_percentile(tpot_ms, 50) / quickest_ms if quickest_ms else 1)


def _queue_s(measured: Measurement, rate: float) -> float:
    """A queue whose waits spread by w seconds forgets its past in about 4 × rate × w² seconds.

    That is the relaxation time of a queue in heavy traffic, written in terms that a client can see.
    """
    return QUEUE_FACTOR * rate * _wait_spread_s(measured) ** 2


def congestion(measured: Measurement) -> float:
    """How much the waits in the queue spread, as a share of the time that a request takes. 0 is no queue."""
    tenants = measured.groups("tenant").values() or [measured]
    return max(
        1000 * _wait_spread_s(each) / (_percentile(each.latency_ms("e2el"), 25) or np.inf) for each in tenants
    )


def _wait_spread_s(measured: Measurement) -> float:
    """The standard deviation of the time to the first output, less the part that the request's size explains."""
    times_ms, sizes = measured.latency_ms("scheduled_ttft"), ["prompt_tokens"]
    if not len(_known(times_ms)):
        times_ms, sizes = measured.latency_ms("scheduled_e2el"), ["prompt_tokens", "output_tokens"]
    known = np.isfinite(times_ms)
    terms = np.nan_to_num([np.ones(len(known)), *(measured.requests[name] for name in sizes)]).T[known]
    if len(terms) <= len(sizes) + 1:
        return 0.0
    return float((times_ms[known] - terms @ np.linalg.lstsq(terms, times_ms[known])[0]).std()) / 1000


def _percentile(values: Floats, percent: float) -> float:
    return float(np.percentile(values, percent)) if len(values := _known(values)) else 0.0


def _known(values: Floats) -> Floats:
    return values[np.isfinite(values)]
