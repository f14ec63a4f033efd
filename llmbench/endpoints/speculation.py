"""Reads the counts of drafted and accepted tokens, which each server adds to a reply in its own shape."""

from msgspec import Struct

from llmbench.core.records import Acceptance


class _VllmSpeculation(Struct):
    num_spec_steps: int | None = None
    num_draft_tokens: int | None = None
    num_accepted_draft_tokens: int | None = None
    acceptance_histogram: list[int] | None = None


class _VllmMetrics(Struct):
    speculative_decoding: _VllmSpeculation | None = None


class _SglangSpeculation(Struct):
    spec_verify_ct: int | None = None
    spec_num_proposed_drafts: int | None = None
    spec_num_correct_drafts: int | None = None
    spec_correct_drafts_histogram: list[int] | None = None


class _SglangExtension(Struct):
    spec_tokens_details: _SglangSpeculation | None = None


class _LlamacppTimings(Struct):
    cache_n: int = 0
    prompt_n: int = 0
    predicted_n: int | None = None
    draft_n: int | None = None
    draft_n_accepted: int | None = None


class SpeculationFields(Struct, gc=False):
    metrics: _VllmMetrics | None = None
    sglext: _SglangExtension | None = None
    timings: _LlamacppTimings | None = None


def read_acceptance(event: SpeculationFields) -> Acceptance | None:
    if event.metrics and (vllm := event.metrics.speculative_decoding):
        return Acceptance(
            draft_tokens=vllm.num_draft_tokens,
            accepted_tokens=vllm.num_accepted_draft_tokens,
            drafts=vllm.num_spec_steps,
            accepted_per_position=_per_position(vllm.acceptance_histogram),
        )
    if event.sglext and (sglang := event.sglext.spec_tokens_details):
        return Acceptance(
            draft_tokens=sglang.spec_num_proposed_drafts,
            accepted_tokens=sglang.spec_num_correct_drafts,
            drafts=sglang.spec_verify_ct,
            accepted_per_position=_per_position(sglang.spec_correct_drafts_histogram),
        )
    if event.timings and event.timings.draft_n is not None:
        return Acceptance(draft_tokens=event.timings.draft_n, accepted_tokens=event.timings.draft_n_accepted)
    return None


def _per_position(histogram: list[int] | None) -> list[int] | None:
    """`histogram[j]` steps accepted exactly j tokens, so position i was accepted in every step with j > i."""
    if histogram is None:
        return None
    remaining, counts = sum(histogram), []
    for steps in histogram[:-1]:
        remaining -= steps
        counts.append(remaining)
    return counts
