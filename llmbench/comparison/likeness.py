"""Warns when compared runs are not like for like, so that a change may have another cause than the swept one."""

from collections.abc import Callable, Collection, Iterator, Sequence
from fnmatch import fnmatch
from statistics import fmean

from llmbench.comparison.matchups import Lineup, Matchup
from llmbench.comparison.variants import Repeats, SavedRun
from llmbench.core.checks import Check, pooled

MOVED_SHARE = 0.02
MOVED_CACHE_SHARE = 0.05
MOVED_SETTING_SHARE = 0.05  # the size of a KV cache differs a little between launches
MISSED_REUSE_SHARE = 0.1
NOTABLE_UNDERSTATEMENT = 2

PROMPT_KEYS = ("workload*", "seed", "engine.model", "engine.tokenizer")
SERVER_KEYS = ("engine", "engine.url", "engine.command")
# What should be equal in all runs: its name in words, how to read it, and the swept keys that explain a difference.
CONDITIONS: dict[str, tuple[str, Callable[[SavedRun], object], tuple[str, ...]]] = {
    "data": (
        "data",
        lambda run: f"{run.summary['data']} {(run.summary['data_digest'] or '')[:8]}".strip(),
        ("workload", "workload.path", "workload.source", "workload.tenants*"),
    ),
    "plan": ("prompts or lengths", lambda run: f"plan {run.summary['plan_hash'][:8]}", PROMPT_KEYS),
    "logit_bias": (
        "logit biases",
        lambda run: run.provenance.logit_bias,
        ("sampling", "sampling.*bias*", *PROMPT_KEYS),
    ),
    "hardware": ("hardware", lambda run: run.provenance.hardware, ("engine.gpu*", *SERVER_KEYS)),
    "server": (
        "servers or models",
        lambda run: " ".join(
            str(run.provenance.engine.get(key) or "") for key in ("name", "version", "model")
        ),
        ("engine.model", *SERVER_KEYS),
    ),
}
# Metrics whose own change can explain a result: their names in words, and the swept keys that are meant to move them.
CONFOUNDERS = {
    "mean_output_tokens": ("mean output length", ("workload*",)),
    "mean_input_tokens": ("mean input length", ("workload*",)),
    "spec_decode_acceptance_length": ("acceptance length", ("engine.speculative*",)),
    "cached_token_share": ("share of cached input", ("workload*",)),
}
# These workload keys change when requests are sent, and are not meant to change what they hold.
PACING_KEYS = {f"workload.{key}" for key in ("rate", "concurrency", "burstiness", "speedup", "stream")}


def unequal_conditions(variants: Sequence[Repeats], swept: Collection[str]) -> Iterator[Check]:
    pools = [each.runs for each in variants]
    for name, (words, read, causes) in CONDITIONS.items():
        # A swept key explains a difference between variants, never one between repeats.
        for runs in pools if _is_swept(causes, swept) else [[run for pool in pools for run in pool]]:
            if len(seen := list(dict.fromkeys(str(read(run)) for run in runs))) > 1:
                yield Check(name, f"The runs had different {words}: {seen[0]} against {seen[1]}.")
                break


def _is_swept(patterns: Collection[str], swept: Collection[str]) -> bool:
    return any(fnmatch(key.replace("/", "."), pattern) for key in swept for pattern in patterns)


def find_unlikeness(lineup: Lineup, swept: Collection[str]) -> list[Check]:
    variants, matchups = lineup.variants, lineup.matchups
    dotted = {key.replace("/", ".") for key in swept}
    found = list(unequal_conditions(variants, swept))
    for metric, (words, causes) in CONFOUNDERS.items():
        if not _is_swept(causes, dotted - PACING_KEYS) and (moves := "; ".join(_moves(matchups, metric))):
            found.append(Check(metric, f"The {words} moved too, which may explain a change: {moves}."))
    if changed := "; ".join(_changed_settings(matchups, dotted)):
        found.append(Check("server_settings", f"The servers ran with different settings: {changed}."))
    if (
        len({bool(each.runs[0].provenance.engine.get("pads_drafts")) for each in variants if _drafts(each)})
        > 1
    ):
        message = (
            "One engine pads its n-gram drafts to a fixed length and the other does not, so their acceptance "
            "rates can't be compared. Compare their tokens per step."
        )
        found.append(Check("padded_drafts", message))
    limits = {check.name: check for each in matchups for check in _limits_of_design(each)}
    return [*limits.values(), *found, *_same_offered_rate(variants), *_raised_checks(variants)]


def _moves(matchups: Sequence[Matchup], metric: str) -> Iterator[str]:
    for each in matchups:
        if (baseline := each.baseline.values(metric)) and (values := each.variant.values(metric)):
            before, after = fmean(baseline), fmean(values)
            if abs(after - before) > (
                MOVED_CACHE_SHARE if metric == "cached_token_share" else MOVED_SHARE * before
            ):
                yield f"{before:,.2f} to {after:,.2f} at {each.variant.label}"


def _changed_settings(matchups: Sequence[Matchup], swept: Collection[str]) -> Iterator[str]:
    """A server may change one setting because of another, as SGLang caps its batch under speculation."""
    for each in matchups:
        before, after = (
            side.runs[0].provenance.engine.get("settings", {}) for side in (each.baseline, each.variant)
        )
        for key in (key for key in before if key in after and before[key] != after[key]):
            is_noise = key == "kv_cache_tokens" and abs(after[key] / before[key] - 1) < MOVED_SETTING_SHARE
            if not is_noise and not any(axis.endswith(f".{key}") for axis in swept):
                yield f"{key} went from {before[key]} to {after[key]} at {each.variant.label}"


def _drafts(variant: Repeats) -> bool:
    return variant.runs[0].summary.get("spec_decode_draft_tokens") is not None


def _limits_of_design(matchup: Matchup) -> Iterator[Check]:
    """Warns of what this way of measuring can't show."""
    runs = matchup.baseline.runs[0], matchup.variant.runs[0]
    if matchup.design == "apart" and min(len(matchup.baseline.runs), len(matchup.variant.runs)) > 1:
        yield Check(
            "different_times",
            "The two sides ran at different times, and their repeats say nothing about how the machine drifted "
            f"in between. The intervals leave that drift out, and the decisions allow {matchup.drift_pct:g}% for it "
            "(compare --drift-pct). To measure it, give several earlier results with compare --baseline. To cancel "
            "it, use verdict=paired, or list repeat first in one sweep.",
        )
    if not matchup.pairing:
        return
    if matchup.pairing.understatement > NOTABLE_UNDERSTATEMENT:
        yield Check(
            "short_blocks",
            "Requests queue at this rate, and a queue builds further in a long run than in a block. A long run "
            "would show higher latencies and a larger change, so the intervals are widened to allow for that. "
            "For a sharper answer, compare throughput in a closed loop, or latency at a lower rate.",
        )
    # If one side comes near the ideal, the other's misses are its own, as with a router that takes turns.
    best = max(runs, key=lambda run: run.summary.get("cached_token_share") or 0)
    ideal, cached = (best.summary.get(key) for key in ("ideal_prefix_reuse", "cached_token_share"))
    if ideal and cached is not None and ideal - cached > MISSED_REUSE_SHARE:
        yield Check(
            "cold_blocks",
            f"Each block starts with an empty prefix cache, and {cached:.0%} of the input was cached where a long "
            f"run could reach {ideal:.0%}. If the change concerns the cache, compare whole runs with repeat=0,1,2,3,4.",
        )


def _same_offered_rate(variants: Sequence[Repeats]) -> Iterator[Check]:
    rates = [variant.runs[0].summary.get("offered_request_rate") or 0 for variant in variants]
    are_open = all(variant.runs[0].provenance.open_loop for variant in variants)
    if len(variants) > 1 and are_open and 0 < max(rates) <= min(rates) * (1 + MOVED_SHARE):
        yield Check(
            "open_loop",
            "Every variant was offered the same rate, which caps its throughput, so a cost shows in the "
            "latencies alone. To compare throughput, use workload.concurrency with no rate.",
        )


def _raised_checks(variants: Sequence[Repeats]) -> list[Check]:
    return pooled([(variant.label, run.checks) for variant in variants for run in variant.runs], "runs")
