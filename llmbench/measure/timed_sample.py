"""ITL and the time to the first answer token, which come only from the replies whose chunks were all timed.

Under a heavy load those replies are a random sample, and each counts as often as its `sample_weight` says.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the table of metrics imports this module, and must not import numpy
    from llmbench.measure.table import RequestTable

MIN_SAMPLED_REPLIES = 10
MIN_SAMPLED_GAPS = 100
MAX_LATE_SHARE = 0.1  # short gaps merge most easily, so the gaps that remain would be too long


def timed_replies(requests: RequestTable) -> RequestTable:
    return requests.select(requests.ok & (requests["chunks_timed"] == 1))


def timed_share(requests: RequestTable) -> float | None:
    streams = requests.ok & (requests["chunks"] > 0)
    return float(requests["chunks_timed"][streams].mean()) if streams.any() else None


def share_of_timed_chunks(requests: RequestTable, column: str) -> float | None:
    timed = timed_replies(requests)
    return float(timed[column].sum() / chunks) if (chunks := timed["chunks"].sum()) else None


def why_sample_is_too_small(requests: RequestTable) -> str | None:
    timed = len(timed_replies(requests))
    if timed >= MIN_SAMPLED_REPLIES or not _is_sampled(requests):
        return None
    return (
        f"The load was so heavy that the client timed a sample of the streams, and only {timed} of these replies "
        "are in it. Send more requests, or raise client.workers."
    )


def why_gaps_are_unknown(requests: RequestTable) -> str | None:
    if reason := why_sample_is_too_small(requests):
        return reason
    if (late_share := share_of_timed_chunks(requests, "late_chunks") or 0) > MAX_LATE_SHARE:
        return (
            f"The client read {late_share:.0%} of the chunks too late to tell them apart. Read TPOT, or give the "
            "client more CPU."
        )
    gaps = int(requests["gaps"].sum())
    if gaps < MIN_SAMPLED_GAPS and _is_sampled(requests):
        return f"The sample of streams that the client timed holds only {gaps} gaps. Send more requests."
    if not gaps and (requests["chunks"][requests.ok] > 1).any():
        return "Each reply's chunks arrived together, so there is no gap to measure."
    return None


def _is_sampled(requests: RequestTable) -> bool:
    return not requests["chunks_timed"][requests.ok].all()
