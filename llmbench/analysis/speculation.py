"""Speculative decoding in the terms of its field, and under vLLM's names."""

from collections import Counter

from llmbench.analysis.metrics import ratio, total
from llmbench.analysis.table import RequestTable
from llmbench.records import Acceptance, Metrics


def summed_acceptance(table: RequestTable) -> Acceptance | None:
    """Over the good requests. None when the server reported none of them."""
    ok = table.ok
    draft_tokens = total(table["draft_tokens"][ok])
    if draft_tokens is None:
        return None
    positions = Counter[int]()
    for pool in table.pools.values():
        positions.update(pool.accepted_per_position)
    return Acceptance(
        draft_tokens=draft_tokens,
        accepted_tokens=total(table["accepted_tokens"][ok]),
        drafts=total(table["drafts"][ok]),
        accepted_per_position=[positions[position] for position in range(len(positions))] or None,
    )


def acceptance_metrics(acceptance: Acceptance, output_tokens: int | None, requests: int) -> Metrics:
    """Acceptance length is 1 + accepted / drafts, and covers only the steps that had a draft.

    Tokens per step covers every decoding step, so it is lower for n-gram, which often has no draft. Each
    step yields one token of its own besides those accepted, and a request's first token comes from prefill.
    A server may count a last draft's tokens beyond the length limit, so there are at least `drafts` steps.
    """
    accepted, drafts = acceptance.accepted_tokens, acceptance.drafts
    per_draft, rate = ratio(accepted, drafts), ratio(accepted, acceptance.draft_tokens)
    positions, tokens_per_step = acceptance.accepted_per_position, None
    if output_tokens is not None and accepted is not None:
        decoded = output_tokens - requests
        steps = max(decoded - accepted, drafts or 0)
        tokens_per_step = decoded / steps if steps > 0 else None
    return {
        "spec_decode_num_drafts": drafts,
        "spec_decode_draft_tokens": acceptance.draft_tokens,
        "spec_decode_accepted_tokens": accepted,
        "spec_decode_acceptance_length": None if per_draft is None else 1 + per_draft,
        "spec_decode_acceptance_rate": None if rate is None else 100 * rate,
        "spec_decode_per_position_acceptance_rates": (
            [count / drafts for count in positions] if positions and drafts else None
        ),
        "spec_decode_tokens_per_step": tokens_per_step,
    }
