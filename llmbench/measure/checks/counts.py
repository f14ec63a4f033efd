"""Checks for work that is not what was asked for, and for token counts that are not what they seem."""

import numpy as np

from llmbench.core.records import Provenance
from llmbench.core.shortfall import lost_input, lost_output
from llmbench.measure.measurement import Measurement
from llmbench.measure.table import Floats, Mask, RequestTable

CUT_PROMPT_SHARE = 0.8  # tokenizers differ by less than this, and a cut prompt usually by more
LEEWAY_TOKENS = 16
OUTPUT_LEEWAY_TOKENS = 2  # some servers count an end token beyond the limit
SERVED_SHARE = 0.95  # of the output that was asked for
MATERIAL_REQUEST_SHARE = 0.05


def blank_answers(m: Measurement, _: Provenance) -> str | None:
    """A healthy model may answer random tokens with white space, so only replies with no output at all count."""
    table = m.run.table
    blank = table.ok & (table["blank"] == 1) & (table["reasoned"] == 0) & np.isnan(table["first_answer_ms"])
    if blank.sum() <= max(MATERIAL_REQUEST_SHARE * table.ok.sum(), 1):
        return None
    return (
        f"{blank.sum():,} of {table.ok.sum():,} replies count output tokens, but hold no output. "
        "Either the server is broken, or the model answers these prompts with nothing but special tokens."
    )


def short_answers(m: Measurement, provenance: Provenance) -> str | None:
    table = m.run.table
    due = due_output_tokens(table, forces_length=True)
    judged = np.isfinite(due) & ~table.has("token_source", "chunks")
    served, asked = table["output_tokens"][judged].sum(), due[judged].sum()
    was_cut = cut_answers(table, provenance)[judged]
    is_clearly_less = served < SERVED_SHARE * asked - judged.sum()  # a server may leave the end token out
    if not is_clearly_less and was_cut.sum() <= max(MATERIAL_REQUEST_SHARE * judged.sum(), 1):
        return None
    remedy = (
        "It cuts answers short, perhaps to fit its context."
        if was_cut.any()
        else "It can't force a length. If it reads ignore_eos, set engine.extensions=[ignore_eos]."
    )
    return (
        f"The server gave {served / judged.sum():,.1f} output tokens for each request, where "
        f"{asked / judged.sum():,.1f} were asked for, so it did less work than the workload describes. {remedy}"
    )


def due_output_tokens(table: RequestTable, *, forces_length: bool) -> Floats:
    """The length that each completed answer should have: the forced one, or the limit that it says it reached."""
    at_limit = np.where(table.has("finish_reason", "length"), table["max_tokens"], np.nan)
    due = np.fmax(table["asked_output_tokens"], at_limit) if forces_length else at_limit
    return np.where(table.ok & np.isfinite(table["output_tokens"]), due, np.nan)


def cut_answers(table: RequestTable, provenance: Provenance) -> Mask:
    """The answers that fell short of a length to which the server had agreed."""
    due = due_output_tokens(table, forces_length=provenance.forces_length)
    # Tokens that llmbench had to count itself may have been merged.
    share = np.where(table.has("token_source", "usage"), SERVED_SHARE, 0.7)
    return table["output_tokens"] < np.minimum(share * due, due - 1)


def output_length(m: Measurement, _: Provenance) -> str | None:
    remedy = "The server cannot force a length, or lowered it to fit its context. Compare only runs of equal lengths."
    return _length_mismatch(m, "output", ~_over_output_limit(m), remedy)


def prompt_length(m: Measurement, _: Provenance) -> str | None:
    remedy = "The server's chat template or tokenizer is not that of engine.tokenizer."
    return _length_mismatch(m, "prompt", ~_truncated(m), remedy)


def _length_mismatch(m: Measurement, kind: str, unexplained: Mask, remedy: str) -> str | None:
    asked, served = m.requests[f"asked_{kind}_tokens"], m.requests[f"{kind}_tokens"]
    differs = m.requests.ok & unexplained & (np.abs(served - asked) > 0)
    if not differs.any():
        return None
    return (
        f"{differs.sum():,} requests had a different {kind} length than was asked for: {served[differs].sum():,.0f} "
        f"tokens served against {asked[differs].sum():,.0f} asked. {remedy}"
    )


def output_limit_ignored(m: Measurement, _: Provenance) -> str | None:
    if not (over := _over_output_limit(m)).any():
        return None
    served, allowed = (m.requests[name][over].sum() for name in ("output_tokens", "max_tokens"))
    if m.requests.has("endpoint", "responses")[over].all() and m.requests["output_tokens"][over].max() <= 16:
        return (
            f"The server raised the output limit of {over.sum():,} requests to 16 tokens, which is the least that "
            "OpenAI's Responses API takes. Set workload.output_len to 16 or more, or use workload.endpoint=chat."
        )
    return (
        f"The server ignored the output limit of {over.sum():,} requests: {served:,.0f} tokens came where "
        f"{allowed:,.0f} were allowed, so it did more work than the workload describes. It may read only one of "
        "max_tokens and max_completion_tokens, or leave reasoning out of the limit. Choose the engine that matches "
        "the server, or send its own field with sampling.extra_body."
    )


def _over_output_limit(m: Measurement) -> Mask:
    requests = m.requests
    # Another tokenizer than the server's may count more than the server generated.
    leeway = np.where(requests.has("token_source", "tokenizer"), 0.5 * requests["max_tokens"], 0)
    return requests.ok & (requests["output_tokens"] > requests["max_tokens"] + leeway + OUTPUT_LEEWAY_TOKENS)


def prompt_truncated(m: Measurement, _: Provenance) -> str | None:
    if not (cut := _truncated(m)).any():
        return None
    sent = np.fmax(m.requests["least_prompt_tokens"], m.requests["asked_prompt_tokens"])[cut]
    return (
        f"The server cut the prompts of {cut.sum():,} requests: it counted "
        f"{np.median(m.requests['prompt_tokens'][cut]):,.0f} tokens where at least {np.median(sent):,.0f} were "
        "sent, at the median. TTFT is that of the shorter prompts. Raise the server's context length (num_ctx "
        "in Ollama), or send shorter prompts."
    )


def _truncated(m: Measurement) -> Mask:
    requests = m.requests
    least = np.fmax(requests["least_prompt_tokens"], CUT_PROMPT_SHARE * requests["asked_prompt_tokens"])
    return requests.ok & (requests["prompt_tokens"] > 0) & (requests["prompt_tokens"] < least - LEEWAY_TOKENS)


def short_replay(m: Measurement, _: Provenance) -> str | None:
    requests = m.requests.select(m.requests.ok)
    # Without a count from the server, the body's size is an upper bound.
    at_most = np.fmin(requests["asked_prompt_tokens"], requests["request_bytes"])
    sent = np.where(requests["prompt_tokens"] > 0, requests["prompt_tokens"], at_most)
    served = np.where(requests.has("token_source", "chunks"), np.nan, requests["output_tokens"])
    return lost_input(sent, requests["recorded_prompt_tokens"]) or lost_output(
        served, requests["recorded_output_tokens"]
    )


def token_counts(m: Measurement, _: Provenance) -> str | None:
    batch = np.isfinite(m.requests["inputs"])
    counts = np.where(batch, m.requests["prompt_tokens"], m.requests["output_tokens"])
    if uncounted := np.count_nonzero(m.requests.ok & np.isnan(counts)):
        return (
            f"The server sent no usage for {uncounted:,} requests, and their tokens could not be counted here, "
            "so token totals and throughputs leave them out. For generated text, set engine.tokenizer to get "
            "an estimate."
        )
    sources = m.requests.select(m.requests.ok).count_by("token_source")
    ways = {"chunks": "by counting chunks", "tokenizer": "with the local tokenizer"}
    if not (estimated := sum(sources[source] for source in ways)):
        return None
    return (
        f"The server sent no usage for {estimated:,} requests, so their output tokens were estimated "
        f"{' or '.join(way for source, way in ways.items() if sources[source])}. Throughput and TPOT are estimates "
        "too. For exact counts, the server and any gateway must honour stream_options.include_usage."
    )


def implausible_usage(m: Measurement, _: Provenance) -> str | None:
    requests = m.requests
    too_few = requests.ok & (requests["output_tokens"] < requests["chunks"] / 2 - OUTPUT_LEEWAY_TOKENS)
    no_prompt = requests.ok & (requests["prompt_tokens"] == 0)
    if too_few.any():
        return (
            f"The usage of {too_few.sum():,} replies counts {requests['output_tokens'][too_few].sum():,.0f} output "
            f"tokens for {requests['chunks'][too_few].sum():,.0f} chunks. Either a gateway cuts the text into smaller "
            "pieces, and ITL is not the model's, or the usage is not a total, and throughput and TPOT are wrong. "
            "Compare one reply's text in requests.jsonl with its count."
        )
    if (overcached := requests.ok & (requests["cached_tokens"] > requests["prompt_tokens"])).any():
        return (
            f"The usage of {overcached.sum():,} replies counts more cached tokens than input tokens, and its total "
            "confirms the input. The cached share and the cost can't be known."
        )
    if no_prompt.any():
        return (
            f"The usage of {no_prompt.sum():,} replies counts no prompt token, so the input totals are too low. "
            "A gateway may be filling in the usage itself. Point engine.url at the server to get its own counts."
        )
    return None


def hidden_reasoning(m: Measurement, _: Provenance) -> str | None:
    if unshown := m.total("has_unshown_tokens"):
        return (
            f"The usage of {unshown:,} replies counts tokens that the stream never showed, and does not say how "
            "many. TTFT includes their time, and these replies have no TPOT. Read ITL for the model's pace."
        )
    if not (hidden := m.total("hidden_reasoning_tokens")):
        return None
    return (
        f"The usage counts {hidden:,} reasoning tokens that were not streamed, or only as a summary. The time to the "
        "first answer token includes them, and TPOT is that of the answer."
    )
