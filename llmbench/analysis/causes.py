"""The causes of a missed SLO. Each says which requests it explains, and gives its evidence for them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from llmbench.analysis.scene import SLOWER_DECODING, Scene, correlation, least, median
from llmbench.analysis.table import Mask
from llmbench.analysis.windows import count_until

FULL_KV_CACHE = 0.9
LONG_PROMPT_TOKENS = 1000
STRONG_CORRELATION = 0.7


@dataclass(frozen=True)
class Cause:
    label: str
    explains: Callable[[Scene], Mask]
    evidence: Callable[[Scene, Mask], str]


def _failure_evidence(scene: Scene, _: Mask) -> str:
    return f"The commonest error was: {scene.run.table.columns.errors.most_common(1)[0][0]}"


def _client_evidence(scene: Scene, rows: Mask) -> str:
    for_slot = median(scene.run.latencies_ms["cap_wait"], rows) > median(scene.client_ms, rows) / 2
    why = (
        "for a slot under workload.concurrency or for an earlier turn"
        if for_slot
        else "because it fell behind"
    )
    return f"They waited a median of {median(scene.client_ms, rows):,.0f} ms in the client, {why}, before being sent."


def _network_evidence(scene: Scene, rows: Mask) -> str:
    if scene.run.delivery.buffered[rows].mean() > 0.5:
        return "Their replies were buffered on the way, so the first token came only with many later ones."
    return (
        f"At the median, connecting took {median(scene.run.latencies_ms['connect'], rows):,.0f} ms and "
        f"reaching the server {median(scene.transit_ms, rows):,.0f} ms, while the server took "
        f"{median(scene.server_ms, rows):,.0f} ms."
    )


def _lacked_kv_cache(scene: Scene) -> Mask:
    usage, preemptions = scene.telemetry.values("kv_cache_usage"), scene.telemetry.growth("preemptions") or 0
    was_preempting = preemptions >= 0.05 * scene.missed.sum()
    was_full = bool(len(usage) and np.percentile(usage, 75) >= FULL_KV_CACHE)
    if was_full and was_preempting:
        return scene.missed
    return np.asarray(
        (scene.was_held & (was_full or was_preempting)) | (scene.decoded_slowly & was_preempting)
    )


def _kv_cache_evidence(scene: Scene, _: Mask) -> str:
    peak, preemptions = scene.telemetry.peak("kv_cache_usage"), scene.telemetry.growth("preemptions")
    signs = [
        f"its KV cache was up to {peak:.0%} full" if peak else "",
        f"it preempted {preemptions:,.0f} times" if preemptions else "",
    ]
    return f"While they were on the server, {' and '.join(filter(None, signs))}."


def _had_long_prompt(scene: Scene) -> Mask:
    """Its own prefill was much of its wait.

    The quickest of the short prompts and the quickest of the long ones give the time that a token adds, free
    of queueing. Where all prompts are alike, they must be long and the wait must be the same at any load.
    """
    tokens, server_ms = scene.new_prompt_tokens, scene.server_ms
    if len(known := np.flatnonzero(np.isfinite(tokens + server_ms))):
        low, high = np.percentile(tokens[known], [10, 95])
        short, long = (
            rows[np.argmin(server_ms[rows])]
            for rows in (known[tokens[known] <= low], known[tokens[known] >= high])
        )
        if tokens[long] > 1.5 * tokens[short]:
            per_token_ms = (server_ms[long] - server_ms[short]) / (tokens[long] - tokens[short])
            return np.asarray(
                scene.started_late & (tokens > 1.5 * low) & (tokens * per_token_ms > 0.4 * server_ms)
            )
    return scene.started_late & (tokens >= LONG_PROMPT_TOKENS) & ~scene.was_held


def _long_prompt_evidence(scene: Scene, rows: Mask) -> str:
    tokens, server_ms, others = scene.new_prompt_tokens, scene.server_ms, scene.run.table.ok & ~scene.missed
    own = f"a median of {median(tokens, rows):,.0f} uncached prompt tokens"
    if median(tokens, rows) < LONG_PROMPT_TOKENS and _met_long_prompt(scene)[rows].mean() > 0.5:
        return f"They had {own}, but each was held up while the server processed another request's far longer prompt."
    found = f"They had {own}, and the server took {median(server_ms, rows):,.0f} ms to begin their replies."
    if not others.any():
        return f"{found} It was not much quicker for any request."
    return (
        f"{found} The other requests had {median(tokens, others):,.0f} and took "
        f"{median(server_ms, others):,.0f} ms."
    )


def _met_long_prompt(scene: Scene) -> Mask:
    """Another request's far longer prompt was prefilled while this one waited or streamed."""
    tokens, table = scene.new_prompt_tokens, scene.run.table
    is_long = tokens >= max(LONG_PROMPT_TOKENS, 4 * median(tokens, scene.missed))
    until_s = (
        np.where(scene.started_late, scene.first_s, table["ended_s"]) + 0.005
    )  # a step's tokens leave in turn
    met = count_until(scene.first_s[is_long], until_s) > count_until(scene.first_s[is_long], table["sent_s"])
    return met & ~is_long & (scene.was_held | scene.decoded_slowly)


def _waited_for_slot(scene: Scene) -> Mask:
    """It found the server as full as it ever got, and its reply began only after another had ended."""
    table, ok = scene.run.table, scene.run.table.ok
    another_ended = count_until(table["ended_s"], scene.first_s - 1e-6) > count_until(
        table["ended_s"], table["sent_s"]
    )
    if table["streamed"][scene.missed].mean() < 0.5:
        was_full = np.full(len(ok), correlation(scene.ahead, scene.server_ms) > STRONG_CORRELATION)
    else:
        streaming = count_until(scene.first_s[ok], scene.first_s) - count_until(
            table["ended_s"][ok], scene.first_s
        )
        slots = max(np.percentile(streaming[ok], 90), 1) if ok.any() else np.inf
        was_full = scene.ahead >= slots
    return np.asarray(scene.was_held & ((another_ended & was_full) | scene.reports_queue))


def _slot_evidence(scene: Scene, rows: Mask) -> str:
    running, queued = scene.telemetry.peak("running"), scene.telemetry.peak("queued")
    reported = (
        f" It reported up to {running:,.0f} running and {queued:,.0f} queued." if running and queued else ""
    )
    return (
        f"They arrived behind a median of {median(scene.ahead, rows):,.0f} requests, and the server took "
        f"{median(scene.server_ms, rows):,.0f} ms to begin their replies, against "
        f"{least(scene.server_ms):,.0f} ms at best.{reported}"
    )


def _was_in_large_batch(scene: Scene) -> Mask:
    grows = correlation(scene.batch, scene.tpot_ms) > STRONG_CORRELATION
    return scene.decoded_slowly & grows & (scene.batch > SLOWER_DECODING * least(scene.batch))


def _batch_evidence(scene: Scene, rows: Mask) -> str:
    known = np.isfinite(scene.batch + scene.tpot_ms)
    smallest = known & (scene.batch <= SLOWER_DECODING * least(scene.batch[known]))
    return (
        f"TPOT was {median(scene.tpot_ms, rows):.3g} ms with about {median(scene.batch, rows):.0f} requests "
        f"streaming, against {median(scene.tpot_ms, smallest):.3g} ms with {median(scene.batch, smallest):.0f}."
    )


def _had_long_output(scene: Scene) -> Mask:
    """It would have missed the end-to-end limit even at the server's best speed."""
    tokens = scene.run.table["output_tokens"]
    too_long = (tokens - 1) * least(scene.tpot_ms) > scene.run.judgement.limits_ms["e2el"]
    return too_long & (scene.limit == "e2el")


def _long_output_evidence(scene: Scene, rows: Mask) -> str:
    return (
        f"Their median of {median(scene.run.table['output_tokens'], rows):,.0f} output tokens does not fit in the "
        f"limit even at the best TPOT of the run, {least(scene.tpot_ms):.3g} ms."
    )


CAUSES = {
    "failures": Cause("failed requests", lambda scene: scene.run.table.failed, _failure_evidence),
    "long_outputs": Cause("long outputs", _had_long_output, _long_output_evidence),
    "client": Cause("the client", lambda scene: scene.is_due_to(scene.client_ms), _client_evidence),
    "network": Cause(
        "the network",
        lambda scene: (
            scene.is_due_to(scene.network_ms) | (scene.run.delivery.buffered & (scene.limit == "ttft"))
        ),
        _network_evidence,
    ),
    "kv_cache": Cause("a full KV cache", _lacked_kv_cache, _kv_cache_evidence),
    "queue": Cause(
        "waiting for a slot", lambda scene: _waited_for_slot(scene) & ~_had_long_prompt(scene), _slot_evidence
    ),
    "long_prompts": Cause(
        "long prompts", lambda scene: _had_long_prompt(scene) | _met_long_prompt(scene), _long_prompt_evidence
    ),
    "batch_size": Cause("slower decoding as the batch grew", _was_in_large_batch, _batch_evidence),
}
"""In the order in which they are tried."""
