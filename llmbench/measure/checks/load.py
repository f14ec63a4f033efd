"""Checks that the load reached the server as planned, and that it settled."""

import numpy as np

from llmbench.core.records import Provenance, WorkerStats
from llmbench.measure.measurement import Measurement
from llmbench.measure.metrics import METRICS

NEGLIGIBLE_MS = 5.0
MATERIAL_SHARE = 0.05  # of a latency, or of the chunks
BUSY_CPU_SHARE = 0.9
MIN_REQUESTS_FOR_TREND = 20
MIN_STEADY_LIFETIMES = 2


def client_limit(m: Measurement, provenance: Provenance) -> str | None:
    if not (signs := _signs_of_a_slow_client(m)):
        return None
    evidence = f"The client fell behind, so these numbers are not the server's alone: {'; '.join(signs)}."
    if starved := max(
        filter(_is_starved, provenance.workers), key=lambda each: each.cpu_wait_s or 0, default=None
    ):
        return (
            f"{evidence} The host was busy: a worker waited {starved.cpu_wait_s:.1f} s for a core and ran for "
            f"{starved.cpu_s:.1f} s. More workers would make that worse. Stop the other work on this machine, or run "
            "the client on another one."
        )
    if (METRICS["client_cpu_share"].value(m) or 1) < 0.25:
        return (
            f"{evidence} The workers were mostly idle, so more of them would not help. The machine itself may have "
            "paused, as a shared virtual machine does. Run again, or use a quieter machine."
        )
    if any(len(provenance.workers) >= (each.host_cores or np.inf) for each in provenance.workers):
        return f"{evidence} Every core has a worker already. Use a larger machine, or several with client.ray_address."
    return (
        f"{evidence} Spread the load over more processes with client.workers={2 * max(len(provenance.workers), 1)} "
        "if there are free cores, or over more machines with client.ray_address."
    )


def client_bound(m: Measurement, _: Provenance) -> str | None:
    """The kernel times the replies however late they are read, but a full core sends and finishes requests late."""
    share = METRICS["client_cpu_share"].value(m) or 0
    if share <= BUSY_CPU_SHARE or (m.duration_s or 0) <= 1:
        return None
    return f"A worker used {share:.0%} of a core, so a faster server would have measured no faster."


def _signs_of_a_slow_client(m: Measurement) -> list[str]:
    """Only the client's own delays count.

    Connecting is left out, since a slow server lengthens it. Merged chunks count only if the event loop was
    late, since otherwise the server sent them together.
    """
    signs = []
    late_ms = (m.requests["started_s"] - m.requests["ready_s"]) * 1000
    if np.isfinite(late_ms).any():
        for name, lag_ms in zip(("median", "p99"), np.nanpercentile(late_ms, [50, 99]), strict=True):
            if _is_material(lag_ms / (1 if name == "median" else 4), m, name):
                signs.append(
                    f"{'half' if name == 'median' else '1%'} of the requests were sent {lag_ms:.0f} ms late or more"
                )
                break
    delay_ms, merged, cpu_share = (
        METRICS[key].value(m) or 0
        for key in ("client_p99_loop_delay_ms", "merged_chunk_share", "client_cpu_share")
    )
    if _is_material(delay_ms, m):
        if any(worker.clock != "kernel" for worker in m.run.workers):
            signs.append(f"replies were timed up to {delay_ms:.0f} ms late")
        elif merged > MATERIAL_SHARE and not m.is_buffered:
            signs.append(f"{merged:.0%} of chunks were read late, together with the next, which blurs ITL")
    if cpu_share > BUSY_CPU_SHARE and (m.duration_s or 0) > 1:
        signs.append(f"a worker used {cpu_share:.0%} of a core")
    return signs


def _is_starved(worker: WorkerStats) -> bool:
    """Whether the worker waited long for a core, on a host that has no free core for another worker."""
    has_no_free_core = worker.host_cpu_share is None or worker.host_cpu_share > 0.8
    return has_no_free_core and (worker.cpu_wait_s or 0) > 0.2 * worker.cpu_s


def _is_material(delay_ms: float, m: Measurement, statistic: str = "median") -> bool:
    latency_ms = m.statistics_ms("e2el" if m.is_unstreamed else "ttft").get(statistic, 0)
    return delay_ms > max(NEGLIGIBLE_MS, MATERIAL_SHARE * latency_ms)


def concurrency_cap(m: Measurement, _: Provenance) -> str | None:
    for whose, part in _open_loops(m):
        if _is_material(wait_ms := part.statistics_ms("cap_wait").get("p90", 0), part):
            return (
                f"A tenth of the requests{whose} waited {wait_ms:,.0f} ms or more before the client could send them, "
                "so the server got less load than planned. The SLO and the latencies from schedule include that wait. "
                "Either workload.concurrency caps the requests in flight, and you can raise it or set it to null, "
                "or a turn was due before the previous turn's reply had ended."
            )
    return None


def queue_growing(m: Measurement, provenance: Provenance) -> str | None:
    """In a steady state late requests wait no longer than early ones. After a spike, the waits fall again."""
    for whose, part in () if provenance.blocks else _open_loops(m):
        scheduled_s = part.requests["scheduled_s"]
        waits_ms = m.run.wait_ms[part.requests.rows][np.argsort(scheduled_s, kind="stable")]
        if len(waits_ms := waits_ms[np.isfinite(waits_ms)]) < MIN_REQUESTS_FOR_TREND:
            continue
        early, middle, late = (float(np.median(third)) for third in np.array_split(waits_ms, 3))
        peak = max(np.median(tenth) for tenth in np.array_split(waits_ms, 10))
        span_ms = 1000 * float(np.nanmax(scheduled_s) - np.nanmin(scheduled_s))
        has_risen = early < middle < late and late > 2 * early and late - early > 0.03 * span_ms > 0
        if has_risen and np.median(waits_ms[-5:]) >= 0.7 * peak:
            return (
                f"The queue was still growing when the run ended: the median wait for a reply{whose} rose from "
                f"{early:,.0f} ms in the first third to {late:,.0f} ms in the last. The load is above capacity, so a "
                "longer run would show longer latencies. Lower the rate, or find the capacity with search=rate."
            )
    return None


def _open_loops(m: Measurement) -> list[tuple[str, Measurement]]:
    parts = {f" of tenant {name}": tenant for name, tenant in m.groups("tenant").items()} or {"": m}
    return [(whose, part) for whose, part in parts.items() if part.is_open_loop]


def short_steady_state(m: Measurement, _: Provenance) -> str | None:
    if m.run.skip_s is None or not m.run.table.ok.any():
        return None
    steady_s, lifetime_s = m.duration_s or 0, float(np.nanmedian(m.run.latencies_ms["e2el"])) / 1000
    if steady_s >= MIN_STEADY_LIFETIMES * lifetime_s:
        return None
    return (
        f"Only {steady_s:.3g} s lie between measure.skip_s={m.run.skip_s:g} and the start of the last request, "
        f"and a request takes {lifetime_s:.3g} s. That is too short for a steady throughput. Send more "
        "requests, or skip less."
    )
