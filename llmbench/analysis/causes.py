"""The causes of a missed SLO. Each says which requests it explains, and gives its evidence for them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from llmbench.analysis.latencies import upload_ms
from llmbench.analysis.run import Run
from llmbench.analysis.slo import JUDGED_LATENCY
from llmbench.analysis.table import Floats, Mask
from llmbench.analysis.telemetry import Telemetry
from llmbench.analysis.windows import Window, count_until, time_since

FULL_KV_CACHE = 0.9
LONG_PROMPT_TOKENS = 1000
STRONG_CORRELATION = 0.7
SLOWER_DECODING = 1.15
SAMPLE_INTERVAL_S = 1.0


@dataclass(frozen=True)
class Scene:
    """What each request met on its way. Arrays cover every record, since other tenants load the server too."""

    run: Run
    limit: str
    missed: Mask

    @cached_property
    def first_s(self) -> Floats:
        """When its reply began. A user who left before that waited until they left."""
        table = self.run.table
        return np.fmin(table["sent_s"] + table["ttft_ms"] / 1000, table["ended_s"])

    @cached_property
    def client_ms(self) -> Floats:
        return 1000 * (self.run.table["started_s"] - self.run.table["scheduled_s"])

    @cached_property
    def transit_ms(self) -> Floats:
        """The request's upload or one round trip, where either was measured."""
        round_trip_ms = self.run.provenance.engine.get("round_trip_ms") if self.run.provenance else None
        return np.fmax(upload_ms(self.run.table, self.run.provenance), round_trip_ms or 0)

    @cached_property
    def network_ms(self) -> Floats:
        return self.run.latencies_ms["connect"] + self.transit_ms

    @cached_property
    def server_ms(self) -> Floats:
        """From its arrival at the server to the start of its reply: queueing and prefill."""
        waited_ms = 1000 * (self.first_s - self.run.table["sent_s"]) - self.transit_ms
        return np.where(self.run.table.failed, np.nan, np.maximum(waited_ms, 0))

    @cached_property
    def tpot_ms(self) -> Floats:
        return self.run.latencies_ms["decode_tpot"]

    @cached_property
    def new_prompt_tokens(self) -> Floats:
        return self.run.table["prompt_tokens"] - np.nan_to_num(self.run.table["cached_tokens"])

    @cached_property
    def ahead(self) -> Floats:
        """How many requests were in flight when it was sent."""
        sent_s, ended_s = self.run.table["sent_s"], self.run.table["ended_s"]
        place = np.argsort(np.argsort(sent_s, kind="stable"))
        return place - count_until(ended_s[np.isfinite(sent_s)], sent_s)

    @cached_property
    def batch(self) -> Floats:
        """The mean number of streaming requests while it streamed, itself included."""
        ok, first_s, ended_s = self.run.table.ok, self.first_s, self.run.table["ended_s"]
        first, last = (
            time_since(first_s[ok], at_s) - time_since(ended_s[ok], at_s) for at_s in (first_s, ended_s)
        )
        return (last - first) / np.where(ended_s > first_s, ended_s - first_s, np.nan)

    @cached_property
    def telemetry(self) -> Telemetry:
        """While the missed requests were in flight."""
        start_s, end_s = self.run.table["scheduled_s"][self.missed], self.run.table["ended_s"][self.missed]
        return Telemetry(self.run.series, [Window(np.nanmin(start_s), np.nanmax(end_s) + SAMPLE_INTERVAL_S)])

    @cached_property
    def started_late(self) -> Mask:
        """Whether the wait for the reply to begin is at fault, and not the decoding after it."""
        if self.limit != "e2el":
            return np.full(len(self.missed), self.limit == "ttft")
        waited_ms = 1000 * (self.first_s - self.run.table["scheduled_s"])
        decoding_ms = 1000 * (self.run.table["ended_s"] - self.first_s)
        lost_in_decoding_ms = np.nan_to_num(
            (self.tpot_ms - _least(self.tpot_ms)) * (self.run.table["output_tokens"] - 1)
        )
        return (waited_ms > decoding_ms) | (
            waited_ms - _least(waited_ms) > np.fmax(lost_in_decoding_ms, self.excess_ms / 2)
        )

    @cached_property
    def excess_ms(self) -> Floats:
        """How far past its limit it was."""
        if self.limit not in JUDGED_LATENCY:
            return np.full(len(self.missed), np.nan)
        return self.run.latencies_ms[JUDGED_LATENCY[self.limit]] - self.run.judgement.limits_ms[self.limit]

    @cached_property
    def reports_queue(self) -> bool:
        queued = self.telemetry.values("queued")
        return bool(len(queued) and np.median(queued) >= 1)

    @cached_property
    def was_held(self) -> Mask:
        """Whether the server took much longer to begin this reply than it can, or said that it had a queue."""
        return self.started_late & ((self.server_ms > 2 * _least(self.server_ms)) | self.reports_queue)

    @cached_property
    def decoded_slowly(self) -> Mask:
        return ~self.started_late & (self.tpot_ms > SLOWER_DECODING * _least(self.tpot_ms))

    def is_due_to(self, part_ms: Floats) -> Mask:
        """Whether a part of the wait was most of it, or was large and made the difference."""
        share = part_ms / np.maximum(1000 * (self.first_s - self.run.table["scheduled_s"]), 1e-9)
        return self.started_late & ((share > 0.5) | ((share > 0.25) & (part_ms > self.excess_ms)))

    def what_is_known(self) -> str:
        """For a miss that no cause explains."""
        alone = self.missed & (self.ahead == 0) & ~(self.batch > 1.5)
        if alone.sum() >= 3:
            return (
                f"{alone.sum():,} requests missed although no other was in flight, so lowering the load will not help. "
                "The server is this slow by itself, or it is far away."
            )
        blind = "" if "queued" in self.run.series else " The server publishes no queue or KV cache figures."
        return f"Sweep the rate or the concurrency to see whether the load is at fault.{blind}"


@dataclass(frozen=True)
class Cause:
    label: str
    explains: Callable[[Scene], Mask]
    evidence: Callable[[Scene, Mask], str]


def _failure_evidence(scene: Scene, rows: Mask) -> str:
    commonest = scene.run.table.columns.errors.most_common(1)[0][0]
    return f"A failed request misses every limit, and {rows.sum():,} failed. The commonest error was: {commonest}"


def _client_evidence(scene: Scene, rows: Mask) -> str:
    for_slot = _median(scene.run.latencies_ms["cap_wait"], rows) > _median(scene.client_ms, rows) / 2
    why = (
        "for a slot under workload.concurrency or for an earlier turn"
        if for_slot
        else "because it fell behind"
    )
    return f"They waited a median of {_median(scene.client_ms, rows):,.0f} ms in the client, {why}, before being sent."


def _network_evidence(scene: Scene, rows: Mask) -> str:
    if scene.run.delivery.buffered[rows].mean() > 0.5:
        return "Their replies were buffered on the way, so the first token came only with many later ones."
    return (
        f"At the median, connecting took {_median(scene.run.latencies_ms['connect'], rows):,.0f} ms and "
        f"reaching the server {_median(scene.transit_ms, rows):,.0f} ms, while the server took "
        f"{_median(scene.server_ms, rows):,.0f} ms."
    )


def _lacked_kv_cache(scene: Scene) -> Mask:
    usage, preemptions = scene.telemetry.values("kv_cache_usage"), scene.telemetry.growth("preemptions") or 0
    was_preempting = preemptions >= 0.05 * scene.missed.sum()
    was_full = bool(len(usage) and np.percentile(usage, 75) >= FULL_KV_CACHE)
    if was_full and was_preempting:
        return scene.missed
    return (scene.was_held & (was_full or was_preempting)) | (scene.decoded_slowly & was_preempting)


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
    own = f"a median of {_median(tokens, rows):,.0f} uncached prompt tokens"
    if _median(tokens, rows) < LONG_PROMPT_TOKENS and _met_long_prompt(scene)[rows].mean() > 0.5:
        return f"They had {own}, but each was held up while the server processed another request's far longer prompt."
    found = f"They had {own}, and the server took {_median(server_ms, rows):,.0f} ms to begin their replies."
    if not others.any():
        return f"{found} It was not much quicker for any request."
    return (
        f"{found} The other requests had {_median(tokens, others):,.0f} and took "
        f"{_median(server_ms, others):,.0f} ms."
    )


def _met_long_prompt(scene: Scene) -> Mask:
    """Another request's far longer prompt was prefilled while this one waited or streamed."""
    tokens, table = scene.new_prompt_tokens, scene.run.table
    is_long = tokens >= max(LONG_PROMPT_TOKENS, 4 * _median(tokens, scene.missed))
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
        was_full = np.full(len(ok), _correlation(scene.ahead, scene.server_ms) > STRONG_CORRELATION)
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
        f"They arrived behind a median of {_median(scene.ahead, rows):,.0f} requests, and the server took "
        f"{_median(scene.server_ms, rows):,.0f} ms to begin their replies, against "
        f"{_least(scene.server_ms):,.0f} ms at best.{reported}"
    )


def _was_in_large_batch(scene: Scene) -> Mask:
    grows = _correlation(scene.batch, scene.tpot_ms) > STRONG_CORRELATION
    return scene.decoded_slowly & grows & (scene.batch > SLOWER_DECODING * _least(scene.batch))


def _batch_evidence(scene: Scene, rows: Mask) -> str:
    known = np.isfinite(scene.batch + scene.tpot_ms)
    smallest = known & (scene.batch <= SLOWER_DECODING * _least(scene.batch[known]))
    return (
        f"TPOT was {_median(scene.tpot_ms, rows):.3g} ms with about {_median(scene.batch, rows):.0f} requests "
        f"streaming, against {_median(scene.tpot_ms, smallest):.3g} ms with {_median(scene.batch, smallest):.0f}."
    )


def _had_long_output(scene: Scene) -> Mask:
    """It would have missed the end-to-end limit even at the server's best speed."""
    tokens = scene.run.table["output_tokens"]
    too_long = (tokens - 1) * _least(scene.tpot_ms) > scene.run.judgement.limits_ms["e2el"]
    return too_long & (scene.limit == "e2el")


def _long_output_evidence(scene: Scene, rows: Mask) -> str:
    return (
        f"Their median of {_median(scene.run.table['output_tokens'], rows):,.0f} output tokens does not fit in the "
        f"limit even at the best TPOT of the run, {_least(scene.tpot_ms):.3g} ms."
    )


def _least(values: Floats) -> float:
    return float(np.fmin.reduce(values, initial=np.nan))


def _median(values: Floats, rows: Mask) -> float:
    known = values[rows & np.isfinite(values)]
    return float(np.median(known)) if len(known) else 0.0


def _correlation(first: Floats, second: Floats) -> float:
    known = np.isfinite(first + second)
    if known.sum() < 5 or not (np.ptp(first[known]) > 1e-6 and np.ptp(second[known]) > 1e-6):
        return 0.0
    return float(np.corrcoef(first[known], second[known])[0, 1])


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
