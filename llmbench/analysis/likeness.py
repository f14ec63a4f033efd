"""Warns when compared runs are not like for like, so that a change may have another cause than the swept one."""

from collections.abc import Callable, Collection, Iterator, Sequence
from fnmatch import fnmatch
from statistics import fmean

from llmbench.analysis.variants import Repeats, SavedRun
from llmbench.records import Check

MOVED_SHARE = 0.02
MOVED_CACHE_SHARE = 0.05

# What should be equal: its name, how to read it, and the swept keys that would explain a difference.
PROMPT_KEYS = ("workload*", "seed", "engine.model", "engine.tokenizer")
SERVER_KEYS = ("engine", "engine.url", "engine.command")
CONDITIONS: dict[str, tuple[str, Callable[[SavedRun], object], tuple[str, ...]]] = {
    "data": (
        "data",
        lambda run: f"{run.summary['data']} {(run.summary['data_digest'] or '')[:8]}".strip(),
        ("workload", "workload.path", "workload.source"),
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
# What moves a result by itself: its name, and the swept keys that are meant to move it.
SHAPE_KEYS = tuple(f"workload{key}" for key in ("", ".path", ".source", ".category", ".length_scale"))
CONFOUNDERS = {
    "mean_output_tokens": ("mean output length", ("workload.output_len", *SHAPE_KEYS)),
    "mean_input_tokens": ("mean input length", ("workload.input_len", *SHAPE_KEYS)),
    "spec_decode_acceptance_length": ("acceptance length", ("engine.speculative*",)),
    "cached_token_share": ("share of cached input", ("workload.prefix_len", "workload.num_prefixes")),
}


def find_unlikeness(variants: Sequence[Repeats], swept: Collection[str]) -> list[Check]:
    dotted = {key.replace("/", ".") for key in swept}

    def is_swept(keys: tuple[str, ...]) -> bool:
        return any(fnmatch(each, pattern) for each in dotted for pattern in keys)

    found = []
    for name, (words, read, causes) in CONDITIONS.items():
        # A swept key explains a difference between variants, never one between repeats.
        pools = [each.runs for each in variants]
        for runs in pools if is_swept(causes) else [[run for pool in pools for run in pool]]:
            if len(seen := list(dict.fromkeys(str(read(run)) for run in runs))) > 1:
                found.append(Check(name, f"The runs had different {words}: {seen[0]} against {seen[1]}."))
                break
    for metric, (words, causes) in CONFOUNDERS.items():
        if not is_swept(causes) and (moves := "; ".join(_moves(variants, metric))):
            found.append(Check(metric, f"The {words} moved too, which may explain a change: {moves}."))
    return [*found, *_same_offered_rate(variants), *_raised_checks(variants)]


def _moves(variants: Sequence[Repeats], metric: str) -> Iterator[str]:
    if not (baseline := variants[0].values(metric)):
        return
    before = fmean(baseline)
    leeway = MOVED_CACHE_SHARE if metric == "cached_token_share" else MOVED_SHARE * before
    for variant in variants[1:]:
        if (values := variant.values(metric)) and abs(fmean(values) - before) > leeway:
            yield f"{before:,.2f} to {fmean(values):,.2f} at {variant.label}"


def _same_offered_rate(variants: Sequence[Repeats]) -> Iterator[Check]:
    rates = {variant.runs[0].summary.get("offered_request_rate") for variant in variants}
    if len(variants) > 1 and len(rates) == 1 and None not in rates:
        yield Check(
            "open_loop",
            "Every variant was offered the same rate, which caps its throughput, so a cost shows in the "
            "latencies alone. To compare throughput, use workload.concurrency with no rate.",
        )


def _raised_checks(variants: Sequence[Repeats]) -> Iterator[Check]:
    raised: dict[str, list[tuple[str, str]]] = {}
    for variant in variants:
        for run in variant.runs:
            for check in run.summary["checks"]:
                raised.setdefault(check["name"], []).append((variant.label, check["message"]))
    total = sum(len(variant.runs) for variant in variants)
    for name, cases in raised.items():
        where = "" if len(cases) == total else f" ({'; '.join(dict.fromkeys(label for label, _ in cases))})"
        lead = "" if len({message for _, message in cases}) == 1 else "The first says: "
        yield Check(name, f"In {len(cases)} of {total} runs{where}. {lead}{cases[0][1]}")
