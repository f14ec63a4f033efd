"""Checks on how the run and its requests ended."""

import numpy as np

from llmbench.core.records import KNOWN_FINISH_REASONS, Provenance
from llmbench.core.redaction import quoted
from llmbench.measure.measurement import Measurement

USUAL_FINISH_REASONS = {None, *KNOWN_FINISH_REASONS} - {"content_filter"}
MAX_LISTED_REASONS = 5


def partial(m: Measurement, provenance: Provenance) -> str | None:
    if provenance.state == "finished":
        return None
    missing = 0 if provenance.blocks else (provenance.planned_requests or 0) - len(m.run.table)
    lost = f" {missing:,} planned requests have no record." if missing > 0 else ""
    return f"The run is partial: {provenance.stop_reason or 'it was killed before it could end'}.{lost}"


def failures(m: Measurement, _: Provenance) -> str | None:
    table = m.run.table
    if not (failed := int(table.failed.sum())):
        return None
    skipped, stopped = failed - int(m.requests.failed.sum()), int(table.stopped.sum())
    sentences = [
        f"{failed:,} of {len(table):,} requests failed, and the latencies leave them out.",
        skipped
        and f"{skipped:,} of them were outside the measured time, so the summary does not count them.",
        stopped and f"llmbench itself cancelled {stopped:,} of them when it stopped the run.",
        stopped < failed and f"The commonest error was: {quoted(table.commonest_error)}",
    ]
    return " ".join(each for each in sentences if each)


def too_many_failures(m: Measurement, _: Provenance) -> str | None:
    """The requests that llmbench itself stopped are not the server's failures."""
    table, allowed = m.run.table, m.run.max_failure_rate
    share = np.count_nonzero(table.failed & ~table.stopped) / max(len(table), 1)
    if share <= allowed:
        return None
    return f"{share:.1%} of the requests failed, and client.max_failure_rate allows {allowed:.1%}."


def rate_limited(m: Measurement, _: Provenance) -> str | None:
    refused = m.requests["http_status"] == 429
    if not refused.any():
        return None
    waits_s = m.requests["retry_after_s"][refused]
    waits_s = waits_s[np.isfinite(waits_s)]
    advice = "It sent no Retry-After."
    if len(waits_s):
        advice = (
            f"Its Retry-After was {np.median(waits_s):.3g} s at the median and {waits_s.max():.3g} s at most."
        )
    return (
        f"The server refused {refused.sum():,} of {len(refused):,} requests with HTTP 429, and none was sent again. "
        f"{advice} This run measured the rate limit as much as the model. Lower the load, or raise the quota."
    )


def finish_reasons(m: Measurement, _: Provenance) -> str | None:
    counts = m.requests.select(m.requests.ok).count_by("finish_reason").most_common()
    unusual = [
        f"{count:,} with {quoted(reason[:80])}"
        for reason, count in counts
        if reason not in USUAL_FINISH_REASONS
    ]
    if not unusual:
        return None
    return (
        f"Some replies ended for an unusual reason: {', '.join(unusual[:MAX_LISTED_REASONS])}. They are "
        "counted as completed. If the server cut them short, the latencies are too low. Its documentation "
        "says what the reason means."
    )


def invalid_answers(m: Measurement, _: Provenance) -> str | None:
    valid = m.known("valid")
    if valid.all():
        return None
    reasons = m.run.table.columns.invalid_reasons.most_common(1)
    commonest = f" The commonest fault was: {quoted(reasons[0][0].rstrip('.'))}." if reasons else ""
    invalid = m.requests.ok & (m.requests["valid"] == 0)
    was_cut = m.requests.has("finish_reason", "length")[invalid].mean() > 0.5
    remedy = (
        "Most of them reached the output limit, so raise it."
        if was_cut
        else "Check that the server enforces the constraint."
    )
    return (
        f"{invalid.sum():,} of {len(valid):,} answers did not fit their JSON schema or tools. They are counted as "
        f"completed.{commonest} {remedy}"
    )


def slo_coverage(m: Measurement, _: Provenance) -> str | None:
    unstreamed = 0
    for tenant, table in (dict(m.requests.split("tenant")) or {None: m.requests}).items():
        if m.slos.for_tenant(tenant).limits_ms.keys() - {"e2el"}:
            unstreamed += int((table["streamed"] == 0).sum())
    if not unstreamed:
        return None
    return (
        f"{unstreamed:,} of {len(m.requests):,} requests were not streamed, so the TTFT and TPOT limits say nothing "
        "about them. Only slo.e2el_ms can judge such a request."
    )
