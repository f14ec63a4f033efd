"""For each setting, the greedy requests whose replies show whether it takes effect."""

import itertools
import re
import time
from collections.abc import Callable
from typing import Any, Literal

from llmbench.core.redaction import quoted
from llmbench.endpoints import ENDPOINTS, Reply
from llmbench.engines.counters import acceptance_between
from llmbench.engines.preflight.prober import ProbeError, Prober, repeats_itself

Finding = tuple[Literal["applied", "rejected", "ignored", "not_shown"], str]
Options = dict[str, Any]
"""Keyword arguments of `Prober.ask`."""

OPEN_PROMPTS = (
    "Continue this story: the cat saw the dog, and the dog saw the",
    "Make up a poem about a lighthouse. It begins: The light, the",
    "List some things that you might find in an attic: a lamp, a",
)
# A round is a prompt and a number of tokens. The short ones show nearly every setting that works, and the long
# ones are needed to prove that one does not.
SHORT_ROUNDS = ((OPEN_PROMPTS[0], 8), (OPEN_PROMPTS[0], 16))
LONG_ROUNDS = tuple((prompt, 48) for prompt in OPEN_PROMPTS)
ROUNDS = SHORT_ROUNDS + LONG_ROUNDS
MIN_PROOF_TOKENS = 96
SHORT_ANSWER = "What is 2+2? Answer with one word."
PROSE_QUESTION = "In one sentence, why is the sky blue?"
CONSTRAINED_TOKENS = (64, 1024)  # the second leaves a reasoning model room to answer
COUNTING = "one two three four five six seven eight nine ten. " * 6 + "one two three"
BIAS_TOKENS = (3000, 4000)  # past the special and byte tokens of common vocabularies
PENALTY_EXTREMES = {
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
    "repetition_penalty": (0.05, 2),
}
# Most probes start from these options, and so share their plain replies.
FULL_LENGTH: Options = {"exact": True}
TOKEN = re.compile(r"\w+|[^\w ]")  # roughly
JSON_START = re.compile(r'\s*([{\["\d-]|true|false|null)')
TRUNCATED_TOKENS = 8
COUNTER_LAG_S = 0.5
CHANGED: Finding = ("applied", "it changed the greedy reply, in each of five tries")
NOISY: Finding = (
    "not_shown",
    "the server's replies vary between identical requests, so a change proves nothing",
)


def refusal_of(prober: Prober, **options: Any) -> str | None:
    """The server's words, if it twice refuses a request with these options and takes it without them."""
    errors = []
    for _ in range(2):
        try:
            prober.ask(OPEN_PROMPTS[0], 1, **options)
            return None
        except ProbeError as error:
            errors.append(error)
    if not all(each.refused for each in errors):
        raise errors[-1]
    prober.send(OPEN_PROMPTS[0], 1)  # if this fails too, the setting is not to blame
    return str(errors[-1])


def _find_change(
    prober: Prober, variants: list[Options], base: Options, rounds: tuple[tuple[str, int], ...]
) -> Finding | None:
    """Judges the first variant that changes a reply. None if none does.

    Only that first change is tested, because every further look would give noise another chance.
    """
    for (text, max_tokens), variant in itertools.product(rounds, variants):
        plain, changed = (
            prober.says(text, max_tokens, **base),
            prober.says(text, max_tokens, **base | variant),
        )
        if changed != plain:
            break
    else:
        return None
    # What follows the first difference is left out, so that noise late in a reply does not hide an early effect.
    length = next(size for size in itertools.count(1) if plain[:size] != changed[:size])

    def looks_changed(has_setting: bool, attempt: int) -> bool:
        options = base | variant if has_setting else base
        return prober.says(text, max_tokens, attempt=attempt, **options)[:length] != plain[:length]

    return CHANGED if repeats_itself(looks_changed) else NOISY


def _probe_penalty(prober: Prober, key: str) -> Finding:
    low, high = PENALTY_EXTREMES[key]
    variants = [{"values": {key: each}} for each in (low, high)]
    if finding := _find_change(prober, variants, FULL_LENGTH, ROUNDS):
        return finding
    replies = [prober.ask(text, max_tokens, exact=True) for text, max_tokens in LONG_ROUNDS]
    tokens = sum(each.output_tokens or len(each.chunk_ends) for each in replies if each.output)
    unchanged = f"{low} and {high} changed none of {tokens} greedy tokens"
    # The frequency and repetition penalties grow large enough to change any model's reply. The presence penalty
    # moves a logit by 2 at most, which need not change a confident model's.
    if tokens >= MIN_PROOF_TOKENS and (key != "presence_penalty" or _has_close_choice(prober)):
        return "ignored", unchanged
    return "not_shown", f"{unchanged}, which a confident model could explain"


def _has_close_choice(prober: Prober) -> bool:
    """Whether a presence penalty of 2 or -2 must change one of the model's replies.

    Until a token repeats, the frequency penalty equals the presence penalty. So if the frequency penalty changes a
    reply before any token has repeated, the presence penalty must change it too.
    """
    for (text, max_tokens), value in itertools.product(LONG_ROUNDS, PENALTY_EXTREMES["frequency_penalty"]):
        variant = {"values": {"frequency_penalty": value}}
        plain = prober.says(text, max_tokens, exact=True)
        penalized = prober.says(text, max_tokens, exact=True, **variant)
        pairs = zip(TOKEN.findall(plain), TOKEN.findall(penalized), strict=False)
        shared = list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        if penalized != plain and len(set(shared)) == len(shared):
            return _find_change(prober, [variant], FULL_LENGTH, ((text, max_tokens),)) == CHANGED
    return False


def _probe_bias(prober: Prober, key: str) -> Finding:
    """Sends +100 last in a bias of the user's size, to catch a server that reads only the first entries."""
    text, max_tokens = ROUNDS[0]
    others = [token for token in prober.sampling.logit_bias if token not in BIAS_TOKENS][:-1]
    variants = [{"values": {key: dict.fromkeys(others, 0) | {each: 100}}} for each in BIAS_TOKENS]
    forced = [prober.says(text, max_tokens, variant["values"]) for variant in variants]
    if forced[0] != forced[1] and all(
        re.fullmatch(r"(?s)\s?(.+?)(\s?\1){3,}\s?", each[:999]) for each in forced
    ):
        return "applied", "+100 on a token forced it"
    if finding := _find_change(prober, variants, {}, ROUNDS[:1]):
        return finding
    if not forced[0]:
        return "not_shown", "the probes' replies had no text"
    return "ignored", f"+100 on token {BIAS_TOKENS[0]}, then on {BIAS_TOKENS[1]}, left the reply as it was"


def _probe_length(prober: Prober, key: str) -> Finding:
    # The probe needs a reply that ends by itself. A bare completion seldom does, so chat is tried too.
    is_bare = ENDPOINTS[prober.endpoint].takes == "text"
    for endpoint, max_tokens in ((prober.endpoint, 16), ("chat" if is_bare else prober.endpoint, 128)):
        plain = prober.ask(SHORT_ANSWER, max_tokens, endpoint=endpoint)
        if plain.finish_reason == "stop" and (finding := _lengthen(prober, key, endpoint, plain)):
            return finding
    return "not_shown", "the test needs a reply that ends by itself and has a token count, and none did"


def _lengthen(prober: Prober, key: str, endpoint: str, plain: Reply) -> Finding | None:
    wanted = (plain.output_tokens or len(plain.chunk_ends)) + 4
    values = {key: True if key == "ignore_eos" else wanted}

    def goes_on(has_setting: bool, attempt: int) -> bool:
        reply = prober.ask(
            SHORT_ANSWER, wanted, values if has_setting else None, endpoint=endpoint, attempt=attempt
        )
        return reply.finish_reason == "length" or (reply.output_tokens or 0) >= wanted

    if goes_on(True, 0):
        applied: Finding = ("applied", f"a reply that ends by itself went on to {wanted} tokens")
        return applied if repeats_itself(goes_on) else NOISY
    reply = prober.ask(SHORT_ANSWER, wanted, values, endpoint=endpoint)
    if reply.finish_reason == "stop" and reply.output_tokens is not None:
        return "ignored", f"the reply stopped at {reply.output_tokens} of {wanted} tokens"
    return None


def _probe_truncation(prober: Prober, key: str) -> Finding:
    whole = prober.ask(OPEN_PROMPTS[0], 1).prompt_tokens
    cut = prober.ask(OPEN_PROMPTS[0], 1, {key: TRUNCATED_TOKENS}).prompt_tokens
    if whole is None or cut is None or whole <= TRUNCATED_TOKENS:
        return "not_shown", "the server gave no usable count of prompt tokens"
    detail = f"a prompt of {whole} tokens, limited to {TRUNCATED_TOKENS}, was served with {cut}"
    return "applied" if cut < whole else "ignored", detail


def _probe_extra_args(prober: Prober, key: str) -> Finding:
    extra_body = prober.sampling.extra_body  # SGLang's logits processor is sent in it
    base = FULL_LENGTH | ({"values": {"extra_body": extra_body}} if extra_body else {})
    variants = [{"values": {"extra_body": extra_body, key: prober.sampling.extra_args}}]
    return (
        _find_change(prober, variants, base, ROUNDS[:1])
        or _find_change(prober, variants, {**base, "endpoint": "completions"}, ((COUNTING, 24),))
        or ("not_shown", "it changed no probe's reply. A server ignores arguments that no processor reads")
    )


def _probe_schema(prober: Prober, key: str) -> Finding:
    """The question invites prose, so an answer in JSON can only come from the schema."""
    values = {key: prober.sampling.json_schema, "extra_body": prober.sampling.extra_body}
    reply = _answer(prober, values)
    if not reply.text.strip():
        return "not_shown", "the model gave no answer to check"
    if not JSON_START.match(reply.text):
        return "ignored", f"the answer was not JSON: it began {quoted(reply.text.strip()[:40])}"
    constraint = prober.request_format().constraint(values)
    fault = constraint and constraint.fault(reply)
    if fault and reply.finish_reason != "length":
        return "not_shown", f"the answer was JSON, but {quoted(fault)}"
    return "applied", "a question that invites prose was answered in JSON"


def _probe_tools(prober: Prober, key: str) -> Finding:
    tools, choice = prober.sampling.tools, prober.sampling.tool_choice
    if choice in (None, "auto", "none"):  # the model is free not to call one, so look for them in its prompt
        without = prober.ask(PROSE_QUESTION, 1).prompt_tokens
        with_tools = prober.ask(PROSE_QUESTION, 1, {key: tools}).prompt_tokens
        if without and with_tools and with_tools > without:
            return "applied", f"the tools added {with_tools - without} tokens to the prompt"
        if _answer(prober, {key: tools, "tool_choice": "required"}).tool_calls:
            return "applied", "the model called a tool when it was told to"
        if without and with_tools:
            return (
                "ignored",
                "the tools added nothing to the prompt, so the model's chat template has no place for them",
            )
        return "not_shown", "the model called no tool, and the server counts no prompt tokens"
    reply = _answer(prober, {key: tools, "tool_choice": choice})
    if reply.tool_calls:
        return "applied", "the model called a tool when it was told to"
    if reply.finish_reason == "stop":
        return "ignored", "the model called no tool, although sampling.tool_choice requires one"
    return "not_shown", "the model had called no tool when the probe reached its limit of tokens"


def _answer(prober: Prober, values: dict[str, Any]) -> Reply:
    for max_tokens in CONSTRAINED_TOKENS:
        reply = prober.ask(PROSE_QUESTION, max_tokens, values)
        if reply.text.strip() or reply.tool_calls or reply.finish_reason != "length":
            break
    return reply


def probe_adapter(prober: Prober, adapter: str) -> Finding:
    if finding := _find_change(prober, [{"adapter": adapter}], FULL_LENGTH, ROUNDS[:-1]):
        return finding
    if adapter not in prober.engine.adapters and not refusal_of(prober, adapter="llmbench-no-such-adapter"):
        return "ignored", "the server does not list it, takes any name, and answers as the base model does"
    return "not_shown", "its replies equal the base model's: it is weak, or it is not applied"


def probe_speculation(prober: Prober) -> Finding:
    engine, before = prober.engine, prober.engine.read_acceptance()
    reply = prober.send(COUNTING, 12, endpoint="completions", exact=True)
    counts = reply.acceptance
    for wait_s in (0, COUNTER_LAG_S):
        if not counts or not (counts.draft_tokens or counts.drafts):
            time.sleep(wait_s)
            counts = acceptance_between(before, engine.read_acceptance())
    if counts and (drafted := counts.draft_tokens or counts.drafts):
        return (
            "applied",
            f"the server counted {drafted} {'drafted tokens' if counts.draft_tokens else 'drafts'}",
        )
    # A draft model drafts at every step. An n-gram lookup must draft once the reply repeats enough of the prompt.
    method = engine.config.speculative
    repeats = len(reply.text.split()) > method.ngram_min + 2 and reply.text.strip() in COUNTING
    must_draft = method.method != "none" and (method.method != "ngram" or repeats)
    if counts and must_draft and engine.config.name != "llamacpp":  # llama.cpp skips uncertain drafts
        return "ignored", "the server generated tokens, but its counters of drafts did not increase"
    return "not_shown", "the server reported no draft for a repetitive prompt"


PROBES: dict[str, Callable[[Prober, str], Finding] | None] = {
    **dict.fromkeys(PENALTY_EXTREMES, _probe_penalty),
    "logit_bias": _probe_bias,
    "ignore_eos": _probe_length,
    "min_tokens": _probe_length,
    "truncate_prompt_tokens": _probe_truncation,
    "extra_args": _probe_extra_args,
    "json_schema": _probe_schema,
    "tools": _probe_tools,
    "min_p": None,  # greedy replies can't show it, but a server that speculates can refuse it
}
"""The probe of each sampling key. A key with None is only checked for a refusal."""
