"""The causes of a missed SLO. Each cause picks the requests that it explains, and gives its evidence for them.

The evidence follows a sentence such as "40 requests exceeded the TTFT limit", so its "they" are those requests.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from llmbench.core.redaction import quoted
from llmbench.measure.miss_context import SLOWER_DECODING, MissContext, correlation, least, median
from llmbench.measure.table import Floats, Mask
from llmbench.measure.windows import count_until

FULL_KV_CACHE = 0.9
AT_LIMIT_SHARE = 0.9
LONG_PROMPT_TOKENS = 1000
STRONG_CORRELATION = 0.7
SAME_STEP_S = 0.005  # the tokens of one decoding step reach their requests within about this time


@dataclass(frozen=True)
class Cause:
    label: str
    explains: Callable[[MissContext], Mask]
    evidence: Callable[[MissContext, Mask], str]


def _failure_evidence(miss: MissContext, _: Mask) -> str:
    return f"The commonest error was: {quoted(miss.run.table.commonest_error)}"


def _was_on_uneven_replica(miss: MissContext) -> Mask:
    """Where the other replicas miss too, removing this one would not help."""
    if miss.uneven_replica is None:
        return np.zeros(len(miss.missed), bool)
    rows = miss.run.table.has("replica", miss.uneven_replica.replica) & miss.run.measured
    others = miss.run.measured & ~rows
    return rows & bool(rows.any() and miss.missed[rows].mean() > 3 * miss.missed[others].mean())


def _replica_evidence(miss: MissContext, rows: Mask) -> str:
    found = miss.uneven_replica
    return f"{rows.sum():,} of them went to replica {found.name}, which {found.finding}." if found else ""


def _client_evidence(miss: MissContext, rows: Mask) -> str:
    for_slot = median(miss.run.latencies_ms["cap_wait"], rows) > median(miss.client_ms, rows) / 2
    why = (
        "The client was holding them for a free slot under workload.concurrency, or for an earlier turn."
        if for_slot
        else "The client had fallen behind its schedule."
    )
    return f"They waited a median of {median(miss.client_ms, rows):,.0f} ms in the client before being sent. {why}"


def _network_evidence(miss: MissContext, rows: Mask) -> str:
    if miss.run.delivery.buffered[rows].mean() > 0.5:
        return "Their replies were buffered on the way, so the first token came only with many later ones."
    return (
        f"At the median, connecting took {median(miss.run.latencies_ms['connect'], rows):,.0f} ms and "
        f"reaching the server {median(miss.transit_ms, rows):,.0f} ms, while the server took "
        f"{median(miss.server_ms, rows):,.0f} ms."
    )


def _lacked_kv_cache(miss: MissContext) -> Mask:
    usage, preemptions = miss.telemetry.values("kv_cache_usage"), miss.telemetry.growth("preemptions") or 0
    was_preempting = preemptions >= 0.05 * miss.missed.sum()
    was_full = bool(len(usage) and np.percentile(usage, 75) >= FULL_KV_CACHE)
    if was_full and was_preempting:
        return miss.missed
    held_requests_back = was_preempting or (was_full and not _ran_at_a_fixed_limit(miss))
    return np.asarray((miss.was_held & held_requests_back) | (miss.decoded_slowly & was_preempting))


def _ran_at_a_fixed_limit(miss: MissContext) -> bool:
    """Whether requests queued behind one and the same number of running ones.

    The cache fills as a limit of requests is reached, so a full cache fits both causes. Where the cache is the
    limit, the number that run varies with their lengths, or stays below the server's own limit.
    """
    running, queued = (miss.telemetry.values(name) for name in ("running", "queued"))
    running = running[queued > 0] if len(running) == len(queued) and queued.any() else running
    if not len(running):
        return False
    facts = miss.run.provenance.engine if miss.run.provenance else {}
    slots = facts.get("settings", {}).get("max_batch", 0) * len(facts.get("replicas") or [None])
    return bool(np.median(running) >= (slots or miss.run.series["running"][1].max()) * AT_LIMIT_SHARE)


def _kv_cache_evidence(miss: MissContext, _: Mask) -> str:
    peak, preemptions = miss.telemetry.peak("kv_cache_usage"), miss.telemetry.growth("preemptions")
    signs = [
        f"its KV cache was up to {peak:.0%} full" if peak else "",
        f"it preempted a request {preemptions:,.0f} times" if preemptions else "",
    ]
    return f"While they were on the server, {' and '.join(filter(None, signs))}."


def _had_long_prompt(miss: MissContext) -> Mask:
    """Which requests spent much of their wait on the prefill of their own prompt.

    The quickest of the short prompts and the quickest of the long ones give the time that a token adds, free
    of queueing. Where all prompts are alike, they must be long and the wait must be the same at any load.
    """
    tokens, server_ms = miss.new_prompt_tokens, miss.server_ms
    if len(known := np.flatnonzero(np.isfinite(tokens + server_ms))):
        low, high = np.percentile(tokens[known], [10, 95])
        short, long = (
            rows[np.argmin(server_ms[rows])]
            for rows in (known[tokens[known] <= low], known[tokens[known] >= high])
        )
        if tokens[long] > 1.5 * tokens[short]:
            per_token_ms = (server_ms[long] - server_ms[short]) / (tokens[long] - tokens[short])
            return np.asarray(
                miss.started_late & (tokens > 1.5 * low) & (tokens * per_token_ms > 0.4 * server_ms)
            )
    return miss.started_late & (tokens >= LONG_PROMPT_TOKENS) & ~miss.was_held


def _long_prompt_evidence(miss: MissContext, rows: Mask) -> str:
    tokens, server_ms, others = miss.new_prompt_tokens, miss.server_ms, miss.run.table.ok & ~miss.missed
    own = f"a median of {median(tokens, rows):,.0f} uncached prompt tokens"
    if median(tokens, rows) < LONG_PROMPT_TOKENS and _met_long_prompt(miss)[rows].mean() > 0.5:
        return f"They had {own}, but each was held up while the server processed another request's far longer prompt."
    found = f"They had {own}, and the server took {median(server_ms, rows):,.0f} ms to begin their replies."
    if not others.any():
        return f"{found} It was not much quicker for any request."
    return (
        f"{found} The other requests had {median(tokens, others):,.0f} tokens, and took "
        f"{median(server_ms, others):,.0f} ms."
    )


def _met_long_prompt(miss: MissContext) -> Mask:
    """Which requests were waiting or streaming while the server prefilled another, far longer prompt."""
    return (_prefill_met_ms(miss) > 0) & (miss.was_held | miss.decoded_slowly)


def _prefill_met_ms(miss: MissContext) -> Floats:
    """For each request, about how long the far longer prompts that it met took to prefill.

    The quickest of those prompts gives the time of one prefill, free of queueing.
    """
    tokens, table = miss.new_prompt_tokens, miss.run.table
    is_long = tokens >= max(LONG_PROMPT_TOKENS, 4 * median(tokens, miss.missed))
    until_s = np.where(miss.started_late, miss.first_s, table["ended_s"]) + SAME_STEP_S
    prefilled_s = np.unique(np.round(miss.first_s[is_long] / SAME_STEP_S)) * SAME_STEP_S  # once for each step
    met = count_until(prefilled_s, until_s) - count_until(prefilled_s, table["sent_s"])
    return np.where(is_long, 0, met * np.nan_to_num(least(miss.server_ms[is_long])))


def _waited_for_slot(miss: MissContext) -> Mask:
    """Which requests found every slot of the server taken, and began only after another reply had ended."""
    table, ok = miss.run.table, miss.run.table.ok
    another_ended = count_until(table["ended_s"], miss.first_s - 1e-6) > count_until(
        table["ended_s"], table["sent_s"]
    )
    if table["streamed"][miss.missed].mean() < 0.5:
        was_full = np.full(len(ok), correlation(miss.ahead, miss.server_ms) > STRONG_CORRELATION)
    else:
        streaming = count_until(miss.first_s[ok], miss.first_s) - count_until(
            table["ended_s"][ok], miss.first_s
        )
        slots = max(np.percentile(streaming[ok], 90), 1) if ok.any() else np.inf
        was_full = miss.ahead >= slots
    # A server also counts a request as queued while it is busy with a prefill, though slots are free.
    was_prefilling = _had_long_prompt(miss) | (_prefill_met_ms(miss) > miss.server_ms / 2)
    return np.asarray(miss.was_held & ((another_ended & was_full) | miss.reports_queue) & ~was_prefilling)


def _slot_evidence(miss: MissContext, rows: Mask) -> str:
    running, queued = miss.telemetry.peak("running"), miss.telemetry.peak("queued")
    reported = (
        f" The server reported up to {running:,.0f} requests running and {queued:,.0f} queued."
        if running and queued
        else ""
    )
    if (usage := miss.telemetry.peak("kv_cache_usage") or 0) >= FULL_KV_CACHE:
        reported += f" Its KV cache was up to {usage:.0%} full, so a higher limit may need more memory."
    if pools := [name[7:] for name in miss.run.series if re.fullmatch(r"queued@\D.*", name)]:
        longest = max(pools, key=lambda pool: miss.telemetry.mean(f"queued@{pool}") or 0)
        reported += f" The longest queue was in the {longest} pool." * bool(queued)
    return (
        f"They arrived behind a median of {median(miss.ahead, rows):,.0f} requests, and the server took "
        f"{median(miss.server_ms, rows):,.0f} ms to begin their replies, against "
        f"{least(miss.server_ms):,.0f} ms at best.{reported}"
    )


def _was_in_large_batch(miss: MissContext) -> Mask:
    grows = correlation(miss.batch, miss.tpot_ms) > STRONG_CORRELATION
    return miss.decoded_slowly & grows & (miss.batch > SLOWER_DECODING * least(miss.batch))


def _batch_evidence(miss: MissContext, rows: Mask) -> str:
    known = np.isfinite(miss.batch + miss.tpot_ms)
    smallest = known & (miss.batch <= SLOWER_DECODING * least(miss.batch[known]))
    return (
        f"TPOT was {median(miss.tpot_ms, rows):.3g} ms with about {median(miss.batch, rows):.0f} requests "
        f"streaming, against {median(miss.tpot_ms, smallest):.3g} ms with {median(miss.batch, smallest):.0f}."
    )


def _had_long_output(miss: MissContext) -> Mask:
    """Which requests would have missed the end-to-end limit even at the server's best speed."""
    tokens = miss.run.table["output_tokens"]
    too_long = (tokens - 1) * least(miss.tpot_ms) > miss.run.judgement.limits_ms["e2el"]
    return too_long & (miss.limit == "e2el")


def _long_output_evidence(miss: MissContext, rows: Mask) -> str:
    return (
        f"Their median of {median(miss.run.table['output_tokens'], rows):,.0f} output tokens does not fit in the "
        f"limit even at the best TPOT of the run, {least(miss.tpot_ms):.3g} ms."
    )


CAUSES = {
    "replica": Cause("one replica", _was_on_uneven_replica, _replica_evidence),
    "failures": Cause("failed requests", lambda miss: miss.run.table.failed, _failure_evidence),
    "long_outputs": Cause("long outputs", _had_long_output, _long_output_evidence),
    "client": Cause("the client", lambda miss: miss.is_due_to(miss.client_ms), _client_evidence),
    "network": Cause(
        "the network",
        lambda miss: miss.is_due_to(miss.network_ms) | (miss.run.delivery.buffered & (miss.limit == "ttft")),
        _network_evidence,
    ),
    "kv_cache": Cause("a full KV cache", _lacked_kv_cache, _kv_cache_evidence),
    "queue": Cause("waiting for a slot", _waited_for_slot, _slot_evidence),
    "long_prompts": Cause(
        "long prompts", lambda miss: _had_long_prompt(miss) | _met_long_prompt(miss), _long_prompt_evidence
    ),
    "batch_size": Cause("slower decoding as the batch grew", _was_in_large_batch, _batch_evidence),
}
"""The causes are tried in this order."""
