"""How long a server takes to reach its steady state under an open loop, starting from idle."""

import numpy as np

from llmbench.analysis.measurement import Measurement
from llmbench.analysis.table import Floats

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
    for name in ("scheduled_ttft", "scheduled_e2el"):
        if len(waits_ms := _known(measured.latency_ms(name))):
            return QUEUE_FACTOR * rate * float(waits_ms.std() / 1000) ** 2
    return 0.0


def _percentile(values: Floats, percent: float) -> float:
    return float(np.percentile(values, percent)) if len(values := _known(values)) else 0.0


def _known(values: Floats) -> Floats:
    return values[np.isfinite(values)]
