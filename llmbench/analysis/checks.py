"""A run checks itself. Each check returns a message when the numbers deserve doubt; a healthy run raises none."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from llmbench.analysis.metrics import latencies_ms
from llmbench.analysis.table import RequestTable
from llmbench.records import Check, Metrics, Provenance

NEGLIGIBLE_MS = 5.0
MATERIAL_SHARE = 0.05  # of a latency, or of the chunks
BUSY_CPU_SHARE = 0.9
TEMPLATE_TOKENS = 64  # a chat template's preamble, which every prompt shares and any cache serves
UNPLANNED_HIT_SHARE = 0.1
MIN_REQUESTS_FOR_TREND = 20


@dataclass(frozen=True)
class _Run:
    summary: Metrics
    table: RequestTable
    provenance: Provenance


def raise_checks(summary: Metrics, table: RequestTable, provenance: Provenance) -> list[Check]:
    run = _Run(summary, table, provenance)
    from_data = [Check(name, message) for name, message in provenance.data.get("warnings", {}).items()]
    found = [Check(name, message) for name, check in CHECKS.items() if (message := check(run))]
    return from_data + found + provenance.checks


def _partial(run: _Run) -> str | None:
    if not run.summary["partial"]:
        return None
    missing = f" {run.summary['missing']} planned requests have no record." if run.summary["missing"] else ""
    return (
        f"The run is partial: {run.provenance.stop_reason or 'it was killed before it could end'}.{missing}"
    )


def _failures(run: _Run) -> str | None:
    if not run.summary["failed"]:
        return None
    return (
        f"{run.summary['failed']} of {len(run.table)} requests failed, and the latencies leave them out. "
        f"Most often: {run.table.errors.most_common(1)[0][0]}"
    )


def _client_limit(run: _Run) -> str | None:
    """Only delays of the client's own count. Connecting is left out, since a slow server lengthens it."""
    summary, signs = run.summary, []
    late_ms = (run.table["started_s"] - run.table["ready_s"]) * 1000
    if np.isfinite(late_ms).any():
        for name, percent in (("median", 50), ("p99", 99)):
            lag_ms = float(np.nanpercentile(late_ms, percent))
            if _is_material(lag_ms, summary[f"{name}_ttft_ms"], 1 if name == "median" else 4):
                signs.append(f"requests left {lag_ms:.0f} ms late at the {name}")
                break
    delay_ms, merged = summary["client_p99_loop_delay_ms"] or 0, summary["merged_chunk_share"] or 0
    if summary["client_clock"] != "kernel":
        if _is_material(delay_ms, summary["median_ttft_ms"]):
            signs.append(f"replies were stamped up to {delay_ms:.0f} ms late")
    elif merged > MATERIAL_SHARE and _is_material(delay_ms, summary["median_ttft_ms"]):
        # Merged reads with a prompt event loop are the server's own bursts.
        signs.append(f"{merged:.0%} of chunks were read late, together with the next, which blurs ITL")
    if (summary["client_cpu_share"] or 0) > BUSY_CPU_SHARE and (summary["duration"] or 0) > 1:
        signs.append(f"a worker used {summary['client_cpu_share']:.0%} of a core")
    if not signs:
        return None
    return (
        f"The client was the limit, so these numbers are not the server's alone: {'; '.join(signs)}. Set "
        f"client.workers={2 * max(len(run.provenance.workers), 1)} on free cores, or client.ray_address."
    )


def _is_material(delay_ms: float, latency_ms: float | None, leeway: float = 1) -> bool:
    return delay_ms > leeway * max(NEGLIGIBLE_MS, MATERIAL_SHARE * (latency_ms or 0))


def _concurrency_cap(run: _Run) -> str | None:
    wait_ms = run.summary["p90_cap_wait_ms"]
    if (
        not run.provenance.open_loop
        or not wait_ms
        or not _is_material(wait_ms, run.summary["median_ttft_ms"])
    ):
        return None
    return (
        f"Requests waited in the client for a free slot or an earlier turn ({wait_ms:.0f} ms at p90), so the "
        "client limited the load. The scheduled_* latencies include the wait; raise workload.concurrency to end it."
    )


def _queue_growing(run: _Run) -> str | None:
    """Compares the thirds of an open loop: in a steady state, late requests wait no longer than early ones."""
    waits_ms = latencies_ms(run.table)["scheduled_ttft"][np.argsort(run.table["scheduled_s"], kind="stable")]
    waits_ms = waits_ms[np.isfinite(waits_ms)]
    if not run.provenance.open_loop or len(waits_ms) < MIN_REQUESTS_FOR_TREND:
        return None
    early, middle, late = (float(np.median(third)) for third in np.array_split(waits_ms, 3))
    span_ms = 1000 * float(np.nanmax(run.table["scheduled_s"]) - np.nanmin(run.table["scheduled_s"]))
    if not (early < middle < late and late > 2 * early and late - early > 0.03 * span_ms > 0):
        return None
    return (
        f"The queue was still growing: median TTFT rose from {early:.0f} ms in the first third to {late:.0f} ms "
        "in the last. The load is above capacity, so these latencies depend on the run's length."
    )


def _length_mismatch(run: _Run, kind: str, way_out: str) -> str | None:
    asked, served = run.table[f"asked_{kind}_tokens"][run.table.ok], run.table[f"{kind}_tokens"][run.table.ok]
    differs = np.abs(served - asked) > 0
    if not differs.any():
        return None
    return (
        f"{differs.sum()} requests had another {kind} length than asked for: {served[differs].sum():.0f} tokens "
        f"served against {asked[differs].sum():.0f} asked. {way_out}"
    )


def _unplanned_cache_hits(run: _Run) -> str | None:
    first_turns = run.table.ok & (run.table.labels["turn"] == "0")
    prompt_tokens = np.nansum(run.table["prompt_tokens"][first_turns])
    hits = np.nansum(np.maximum(run.table["cached_tokens"][first_turns] - TEMPLATE_TOKENS, 0))
    if run.provenance.prefix_sharing or hits <= UNPLANNED_HIT_SHARE * prompt_tokens:
        return None
    return (
        f"The server's prefix cache served {hits / max(prompt_tokens, hits):.0%} of the first turns' input, which "
        "the workload did not plan, so TTFT is flattered. Prompts repeat, or an earlier run's cache is still warm."
    )


def _token_counts(run: _Run) -> str | None:
    sources = set(run.table.labels["token_source"][run.table.ok]) - {"usage"}
    if not sources:
        return None
    count = (run.table.labels["token_source"][run.table.ok] != "usage").sum()
    return (
        f"The server sent no usage for {count} requests, so their output tokens were counted by "
        f"{' and '.join(sorted(sources))}. Throughput and TPOT are estimates."
    )


def _hidden_reasoning(run: _Run) -> str | None:
    hidden = np.nansum(run.table["hidden_reasoning_tokens"])
    if not hidden:
        return None
    return (
        f"The usage counts {hidden:.0f} reasoning tokens that were never streamed. TTFT includes their time, "
        "and TPOT is too low."
    )


def _speculation_on_synthetic(run: _Run) -> str | None:
    if not run.provenance.synthetic or not (_speculates(run) or run.summary.get("spec_decode_draft_tokens")):
        return None
    return (
        "Speculation met synthetic prompts. Acceptance on random tokens says nothing of real text: use "
        "workload=spec_bench or workload=dataset."
    )


def _speculation_statistics(run: _Run) -> str | None:
    summary = run.summary
    if "spec_decode_draft_tokens" not in summary:
        return "The server speculates, but reported no draft for any request." if _speculates(run) else None
    if np.isnan(run.table["draft_tokens"]).all():
        return (
            "The server gives no acceptance per request, so the figures are differences of its counters: they "
            "include any other client's traffic, and there are none per category."
        )
    if summary["spec_decode_num_drafts"] is None:
        return "The server does not count its drafts, so acceptance length and rates by position are missing."
    return None


def _speculates(run: _Run) -> bool:
    return bool(run.provenance.engine.get("speculates"))


def _preflight(run: _Run) -> str | None:
    unseen = [
        f"{each.setting} ({each.detail})" for each in run.provenance.preflight if each.outcome == "not_shown"
    ]
    return f"The preflight could not show an effect of {'; '.join(unseen)}." if unseen else None


CHECKS: dict[str, Callable[[_Run], str | None]] = {
    "partial": _partial,
    "failures": _failures,
    "client_limit": _client_limit,
    "concurrency_cap": _concurrency_cap,
    "queue_growing": _queue_growing,
    "output_length": lambda run: _length_mismatch(
        run, "output", "The server cannot force a length, or lowered it to fit its context."
    ),
    "prompt_length": lambda run: _length_mismatch(
        run, "prompt", "The server adds tokens of its own, or engine.tokenizer is not its tokenizer."
    ),
    "unplanned_cache_hits": _unplanned_cache_hits,
    "token_counts": _token_counts,
    "hidden_reasoning": _hidden_reasoning,
    "speculation_on_synthetic": _speculation_on_synthetic,
    "speculation_statistics": _speculation_statistics,
    "preflight": _preflight,
}
