"""Checks on the server's cache, counters, speculation and settings."""

import numpy as np

from llmbench.core.records import Provenance
from llmbench.measure.measurement import Measurement
from llmbench.measure.telemetry import Telemetry

TEMPLATE_TOKENS = 64  # a chat template's preamble, which every prompt shares and any cache serves
UNPLANNED_HIT_SHARE = 0.1
BUSY_OTHER_CORES = 0.5
BUSY_HOST_SHARE = 0.85
RUNNING_TOTALS = ("preemptions", "prefix_cache_hits", "prefix_cache_queries", "gpu_energy_j")


def unplanned_cache_hits(m: Measurement, provenance: Provenance) -> str | None:
    """Only hits on a prompt's own text count, since any cache serves a template's preamble and the tools in it."""
    ideal, of_text = provenance.data.get("ideal_prefix_reuse"), provenance.shared_text_share
    planned = ideal or (float(provenance.prefix_sharing) if of_text is None else of_text)
    if (ideal and of_text is not None) or (provenance.prefix_sharing and m.group):
        return None  # the planned share is not that of these requests
    # The ideal reuse is a share of all the turns' input, and the shared text one of the opening prompts.
    requests = m.requests.select(m.requests.ok & ((m.requests["turn"] == 0) | bool(ideal)))
    prompt_tokens, own = requests["prompt_tokens"], requests["least_prompt_tokens"]
    own = np.minimum(np.where(np.isnan(own), prompt_tokens - TEMPLATE_TOKENS, own), prompt_tokens)
    own = np.where(prompt_tokens > TEMPLATE_TOKENS, own, 0)  # short prompts start alike by chance
    hits = np.nansum(np.maximum(own - (prompt_tokens - requests["cached_tokens"]), 0))
    if hits <= (planned + UNPLANNED_HIT_SHARE) * np.nansum(own):
        return None
    return (
        f"The server's prefix cache served at least {hits / np.nansum(own):.0%} of the prompts' own text, where the "
        f"workload's prefixes explain {planned:.0%}, so TTFT is lower than new prompts would see. Either prompts "
        "repeat, or an earlier run's cache is still warm. Set workload.unique_prompts=true with a new "
        "seed, or restart the server."
    )


def busy_host(m: Measurement, _: Provenance) -> str | None:
    """These gauges are sampled once, at the end of the load, and only for a launched engine."""
    whole_load = Telemetry(m.run.series)
    other_cores, busy_share = (whole_load.mean(name) or 0 for name in ("other_cpu_cores", "host_busy_share"))
    if other_cores < BUSY_OTHER_CORES or busy_share < BUSY_HOST_SHARE:
        return None
    remedy = (
        "All the variants were slowed alike, but the comparison takes longer to decide."
        if m.run.blocks
        else "Stop the other work, or compare variants with verdict=paired."
    )
    return (
        f"The host was busy: its cores were {busy_share:.0%} in use, and other programs took {other_cores:.1f} "
        f"of them. The engine was slower than it would be alone. {remedy}"
    )


def counter_reset(m: Measurement, _: Provenance) -> str | None:
    if not (fallen := [name for name in RUNNING_TOTALS if m.telemetry.has_reset(name)]):
        return None
    return (
        "These counters went down during the run, so the metrics that are computed from them are left out: "
        f"{', '.join(fallen)}. The server restarted, or a load balancer answered /metrics from different "
        "replicas. List each one's address in engine.metrics_urls."
    )


def uneven_replica(m: Measurement, _: Provenance) -> str | None:
    found = m.uneven_replica
    return f"Replica {found.name} {found.finding}. {found.evidence}" if found else None


def replica_header(m: Measurement, provenance: Provenance) -> str | None:
    header = provenance.engine.get("replica_header")
    if not header or not m.count("ok") or any(m.run.table.split("replica")):
        return None
    return f"No reply had the header {header}, so the requests are not grouped by replica. Have the router add it."


def speculation_on_synthetic(m: Measurement, provenance: Provenance) -> str | None:
    speculates = provenance.engine.get("speculates") or (m.speculation and m.speculation.counts.draft_tokens)
    if not (provenance.synthetic and speculates):
        return None
    return (
        "The server used speculative decoding on synthetic prompts. Acceptance on random tokens says nothing about "
        "real text. Use workload=spec_bench or workload=dataset."
    )


def speculation_statistics(m: Measurement, provenance: Provenance) -> str | None:
    if m.speculation is None:
        speculates = provenance.engine.get("speculates") and m.count("ok")
        message = "The server uses speculative decoding, but reported no drafts, so acceptance is unknown."
        return message if speculates else None
    if m.speculation.counts.draft_tokens is None:
        return (
            "The server reports only the number of drafts on this API, so the acceptance rate is unknown. SGLang "
            "gives every count on workload.endpoint=chat and completions."
        )
    if np.isnan(m.requests["draft_tokens"]).all():
        return (
            "The server does not report acceptance per request, so the figures come from its /metrics counters. They "
            "include any other client's traffic, and cannot be given for each category."
        )
    if m.speculation.counts.drafts is None:
        return "The server does not count its drafts, so acceptance length and the rates by position are missing."
    return None


def preflight(_: Measurement, provenance: Provenance) -> str | None:
    unseen = [
        f"{each.setting} ({each.detail})" for each in provenance.preflight if each.outcome == "not_shown"
    ]
    if not unseen:
        return None
    return f"The preflight could not show an effect of {'; '.join(unseen)}. The server may be ignoring it."
