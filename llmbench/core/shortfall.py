"""Whether a replay has far fewer tokens than its log counts. `plan` and a run's checks share the rule."""

import numpy as np
from numpy.typing import NDArray

Counts = NDArray[np.float64]
"""A count for each request, or NaN where it is unknown."""

SHORT_SHARE = 0.5  # two models' tokenizers and templates differ by less than this
LEEWAY_TOKENS = 16
MATERIAL_SHARE = 0.1


def lost_input(sent: Counts, recorded: Counts) -> str | None:
    """A log that keeps only the last turn has whole first turns, so each request is held against its own count."""
    known = np.isfinite(sent) & np.isfinite(recorded)
    short = known & (sent < SHORT_SHARE * recorded - LEEWAY_TOKENS)
    lost = (recorded - sent)[short].sum()
    if short.sum() <= MATERIAL_SHARE * known.sum() and lost <= MATERIAL_SHARE * recorded[known].sum():
        return None
    return (
        f"{short.sum():,} of {known.sum():,} requests have far less input than the log counts: "
        f"{sent[short].sum():,.0f} tokens against {recorded[short].sum():,.0f}. The log may keep only each "
        "request's last turn, or lack its tools or system prompt. workload=trace replays the logged lengths."
    )


def lost_output(served: Counts, recorded: Counts) -> str | None:
    """Answers that end by themselves differ one by one, so only their total is held against the log's."""
    known = np.isfinite(served) & np.isfinite(recorded)
    now, then = served[known].sum(), recorded[known].sum()
    if now >= SHORT_SHARE * then - LEEWAY_TOKENS * known.sum():
        return None
    return (
        f"The answers have far fewer tokens than the log counts: {now:,.0f} against {then:,.0f}. A stop string or a "
        "schema ends an answer whatever length is forced. workload=trace replays the logged lengths."
    )
