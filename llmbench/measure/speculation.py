"""Speculative decoding in the terms of its field."""

from dataclasses import dataclass

import numpy as np

from llmbench.core.records import Acceptance
from llmbench.measure.table import RequestTable, ratio


@dataclass(frozen=True)
class Speculation:
    counts: Acceptance
    decoded_tokens: int | None
    """The output tokens after each request's first, which comes from prefill."""

    @property
    def acceptance_length(self) -> float | None:
        """1 + accepted / drafts. It covers only the steps that had a draft."""
        per_draft = ratio(self.counts.accepted_tokens, self.counts.drafts)
        return None if per_draft is None else 1 + per_draft

    @property
    def acceptance_pct(self) -> float | None:
        return ratio(self.counts.accepted_tokens, self.counts.draft_tokens, times=100)

    @property
    def rates_by_position(self) -> list[float] | None:
        positions, drafts = self.counts.accepted_per_position, self.counts.drafts
        return [count / drafts for count in positions] if positions and drafts else None

    @property
    def tokens_per_step(self) -> float | None:
        """Covers every decoding step, so it is lower for n-gram drafting, which often has no draft.

        Each step yields one token of its own besides those accepted. A server may count a last draft's tokens
        beyond the length limit, so there are at least `drafts` steps.
        """
        if self.decoded_tokens is None or self.counts.accepted_tokens is None:
            return None
        steps = max(self.decoded_tokens - self.counts.accepted_tokens, self.counts.drafts or 0)
        return self.decoded_tokens / steps if steps > 0 else None


def speculation_of(table: RequestTable, counters: Acceptance | None = None) -> Speculation | None:
    """Sums the completed requests' counts. None if they report no draft and no `counters` are given."""

    def total(column: str) -> int | None:
        values = table[column][table.ok]
        return None if np.isnan(values).all() else int(np.nansum(values))

    if counters is None:
        if (draft_tokens := total("draft_tokens")) is None:
            return None
        positions = table.accepted_per_position or None
        counters = Acceptance(draft_tokens, total("accepted_tokens"), total("drafts"), positions)
    output_tokens = total("output_tokens")
    return Speculation(counters, None if output_tokens is None else output_tokens - int(table.ok.sum()))
