"""Finds a run's checks. Each finder returns its evidence and a remedy, or None. A healthy run raises none."""

from collections.abc import Callable

from llmbench.core.checks import Check
from llmbench.core.records import Provenance
from llmbench.measure.checks import counts, load, outcomes, server, stream
from llmbench.measure.measurement import Measurement

FINDERS: dict[str, Callable[[Measurement, Provenance], str | None]] = {
    "partial": outcomes.partial,
    "failures": outcomes.failures,
    "too_many_failures": outcomes.too_many_failures,
    "rate_limited": outcomes.rate_limited,
    "finish_reasons": outcomes.finish_reasons,
    "invalid_answers": outcomes.invalid_answers,
    "slo_coverage": outcomes.slo_coverage,
    "buffering": stream.buffering,
    "large_first_chunk": stream.large_first_chunk,
    "early_first_chunk": stream.early_first_chunk,
    "late_finish": stream.late_finish,
    "slow_upload": stream.slow_upload,
    "client_limit": load.client_limit,
    "client_bound": load.client_bound,
    "busy_host": server.busy_host,
    "concurrency_cap": load.concurrency_cap,
    "queue_growing": load.queue_growing,
    "short_steady_state": load.short_steady_state,
    "blank_answers": counts.blank_answers,
    "short_answers": counts.short_answers,
    "output_length": counts.output_length,
    "output_limit_ignored": counts.output_limit_ignored,
    "prompt_length": counts.prompt_length,
    "prompt_truncated": counts.prompt_truncated,
    "short_replay": counts.short_replay,
    "unplanned_cache_hits": server.unplanned_cache_hits,
    "token_counts": counts.token_counts,
    "implausible_usage": counts.implausible_usage,
    "hidden_reasoning": counts.hidden_reasoning,
    "counter_reset": server.counter_reset,
    "uneven_replica": server.uneven_replica,
    "replica_header": server.replica_header,
    "speculation_on_synthetic": server.speculation_on_synthetic,
    "speculation_statistics": server.speculation_statistics,
    "preflight": server.preflight,
}


def raise_checks(measurement: Measurement, provenance: Provenance) -> list[Check]:
    from_data = [Check(name, message) for name, message in provenance.data.get("warnings", {}).items()]
    found = [Check(name, text) for name, find in FINDERS.items() if (text := find(measurement, provenance))]
    # Where the server counts its cache hits, `unplanned_cache_hits` replaces the doubt with a fact.
    counts_hits = bool(len(measurement.known("cached_tokens")))
    noted = [each for each in provenance.checks if not (counts_hits and each.name == "prefix_cache")]
    return from_data + found + noted


def spoiling_checks(part: Measurement, provenance: Provenance, raised: list[Check]) -> list[Check]:
    """Those of the run's checks that null figures, and that hold for this part of it."""
    return [
        check
        for check in raised
        if check.consequence.nulls
        and (not part.group or check.name not in FINDERS or FINDERS[check.name](part, provenance))
    ]
