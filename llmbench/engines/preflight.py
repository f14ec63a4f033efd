"""Tiny greedy requests whose replies show whether each setting takes effect.

A run is stopped on two grounds only. `rejected`: the server twice refuses the user's own value, and takes the
same request without it. `ignored`: a reply that the setting, had it been applied, would have ruled out.
"""

import itertools
import re
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Literal

from llmbench.config.sampling import SamplingConfig
from llmbench.engines.control import NoReplyError
from llmbench.engines.counters import acceptance_between
from llmbench.engines.engine import Engine
from llmbench.engines.support import NEUTRAL
from llmbench.load.stream import Reply, decode_reply, error_message
from llmbench.plan import Endpoint, Prompt
from llmbench.records import PreflightFinding

Finding = tuple[Literal["applied", "rejected", "ignored", "not_shown"], str]

OPEN_PROMPTS = (
    "Continue this story: the cat saw the dog, and the dog saw the",
    "Make up a poem about a lighthouse. It begins: The light, the",
    "List some things that you might find in an attic: a lamp, a",
)
# The first round settles nearly every good run. The long ones are for proof.
ROUNDS = ((OPEN_PROMPTS[0], 8), *((prompt, 48) for prompt in OPEN_PROMPTS))
MIN_PROOF_TOKENS = 96
SHORT_ANSWER = "What is 2+2? Answer with one word."
COUNTING = "one two three four five six seven eight nine ten. " * 6 + "one two three"
BIAS_TOKENS = (3000, 4000)  # past the special and byte tokens of common vocabularies
PENALTY_EXTREMES = {
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
    "repetition_penalty": (0.05, 2),
}
TOKEN = re.compile(r"\w+|[^\w ]")  # roughly
TRUNCATED_TOKENS = 8
COUNTER_LAG_S = 0.5
REFUSALS = (200, 400, 404, 413, 422)  # a refusal can be an event inside a 200


class _ProbeError(Exception):
    def __init__(self, message: str, refused: bool) -> None:
        super().__init__(message)
        self.refused = refused


class _Prober:
    def __init__(self, engine: Engine, sampling: SamplingConfig, endpoint: Endpoint) -> None:
        self.engine, self.sampling, self.endpoint = engine, sampling, endpoint
        self._replies: dict[tuple[bytes, int], Reply] = {}
        self._silence: str | None = None

    def ask(
        self,
        text: str,
        max_tokens: int,
        values: dict[str, Any] | None = None,
        *,
        adapter: str | None = None,
        endpoint: Endpoint | None = None,
        exact: bool = False,
        attempt: int = 0,
    ) -> Reply:
        """With neutral sampling but for `values`. A request is sent once for each `attempt`."""
        endpoint = endpoint or self.endpoint
        request = self.engine.request_format(NEUTRAL, endpoint)
        prompt: Prompt = [{"role": "user", "content": text}] if endpoint == "chat" else text
        body = request.encode(prompt, max_tokens, exact_output=exact, adapter=adapter, overrides=values)
        if (body, attempt) not in self._replies:
            self._replies[body, attempt] = self._send(request.path, body)
        return self._replies[body, attempt]

    def says(self, text: str, max_tokens: int, values: dict[str, Any] | None = None, **options: Any) -> str:
        reply = self.ask(text, max_tokens, values, **options)
        return reply.reasoning + reply.text

    def _send(self, path: str, body: bytes) -> Reply:
        control = self.engine.control
        try:
            if self._silence is None:  # a server that hangs is waited for once
                status, data, _ = control.request(path, body, self.engine.client.idle_timeout_s)
        except NoReplyError as error:
            self._silence = str(error)
        if self._silence is not None:
            raise _ProbeError(self._silence, refused=False)
        reply = (
            decode_reply(data) if status == 200 else Reply("error", f"HTTP {status}: {error_message(data)}")
        )
        if reply.status == "error":
            refused = status in REFUSALS and not reply.chunk_ends
            raise _ProbeError(control.secrets.mask(str(reply.error)), refused)
        return reply


def run_preflight(
    engine: Engine, sampling: SamplingConfig, endpoint: Endpoint, adapters: Sequence[str]
) -> list[PreflightFinding]:
    """A verdict for each setting in use. With none in use, nothing is sent."""
    prober = _Prober(engine, sampling, endpoint)
    verdicts = [
        PreflightFinding(setting, *_judge(prober, own, probe))
        for setting, own, probe in _in_use(prober, adapters)
    ]
    return [verdict for verdict in verdicts if verdict.setting != "min_p" or verdict.outcome == "rejected"]


def _in_use(
    prober: _Prober, adapters: Sequence[str]
) -> Iterator[tuple[str, dict[str, Any] | None, Callable[[], Finding]]]:
    """Each setting's name, the arguments of a request with the user's own value, and its probe."""
    probes: dict[str, Callable[[_Prober, str], Finding]] = {
        **dict.fromkeys(PENALTY_EXTREMES, _probe_penalty),
        "logit_bias": _probe_bias,
        "ignore_eos": _probe_length,
        "min_tokens": _probe_length,
        "truncate_prompt_tokens": _probe_truncation,
        "extra_args": _probe_extra_args,
        "min_p": lambda *_: ("not_shown", ""),  # greedy replies can't show it, but speculation can refuse it
    }
    for key, probe in probes.items():
        if (value := getattr(prober.sampling, key)) != getattr(NEUTRAL, key):
            companion = {"min_p": "temperature", "extra_args": "extra_body"}.get(key, key)
            own = {key: value, companion: getattr(prober.sampling, companion)}
            yield key, {"values": own}, partial(probe, prober, key)
    for adapter in adapters:
        yield f"adapter {adapter}", {"adapter": adapter}, partial(_probe_adapter, prober, adapter)
    if prober.engine.speculates:
        yield "speculation", None, partial(_probe_speculation, prober)


def _judge(prober: _Prober, own: dict[str, Any] | None, probe: Callable[[], Finding]) -> Finding:
    try:
        if own and (refusal := _refusal(prober, **own)):
            return "rejected", refusal
        return probe()
    except _ProbeError as error:
        return "not_shown", f"a probe failed: {error}"


def _refusal(prober: _Prober, **options: Any) -> str | None:
    errors = []
    for attempt in range(2):
        try:
            prober.ask(OPEN_PROMPTS[0], 1, attempt=attempt, **options)
            return None
        except _ProbeError as error:
            errors.append(error)
    if not all(each.refused for each in errors):
        raise errors[-1]
    prober.ask(OPEN_PROMPTS[0], 1)  # if this fails too, the setting is not to blame
    return str(errors[-1])


def _compare(
    prober: _Prober, variants: list[dict[str, Any]], base: dict[str, Any], rounds: int
) -> Finding | None:
    """Whether a variant changes the reply, on a server that repeats itself without it. None: nothing varied."""
    finding: Finding | None = None
    for text, max_tokens in ROUNDS[:rounds]:
        plain = prober.says(text, max_tokens, **base)
        if any(prober.says(text, max_tokens, **base | variant) != plain for variant in variants):
            if prober.says(text, max_tokens, attempt=1, **base) == plain:
                return "applied", "it changed the greedy reply"
            finding = "not_shown", "the server's greedy replies vary even without it"
    return finding


def _probe_penalty(prober: _Prober, key: str) -> Finding:
    low, high = PENALTY_EXTREMES[key]
    variants: list[dict[str, Any]] = [{"values": {key: value}} for value in (low, high)]
    if finding := _compare(prober, variants, {"exact": True}, len(ROUNDS)):
        return finding
    replies = [prober.ask(text, max_tokens, exact=True) for text, max_tokens in ROUNDS[1:]]
    tokens = sum(
        each.output_tokens or len(each.chunk_ends) for each in replies if each.text or each.reasoning
    )
    unchanged = f"{low} and {high} changed none of {tokens} greedy tokens"
    # The other two grow until any model gives way. Presence stays at 2, which a confident model withstands.
    if tokens >= MIN_PROOF_TOKENS and (key != "presence_penalty" or _has_close_choice(prober)):
        return "ignored", unchanged
    return "not_shown", f"{unchanged}, which a confident model could explain"


def _has_close_choice(prober: _Prober) -> bool:
    """Until a token repeats, the frequency penalty equals the presence penalty, so what it changes, both must."""
    for (text, max_tokens), value in itertools.product(ROUNDS[1:], PENALTY_EXTREMES["frequency_penalty"]):
        plain = prober.says(text, max_tokens, exact=True)
        penalized = prober.says(text, max_tokens, {"frequency_penalty": value}, exact=True)
        pairs = zip(TOKEN.findall(plain), TOKEN.findall(penalized), strict=False)
        shared = list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        if penalized != plain and len(set(shared)) == len(shared):
            return True
    return False


def _probe_bias(prober: _Prober, key: str) -> Finding:
    """+100 goes last in a bias of the user's size, so a server that reads only the first entries is caught."""
    text, max_tokens = ROUNDS[0]
    others = [token for token in prober.sampling.logit_bias if token not in BIAS_TOKENS][:-1]
    plain = prober.says(text, max_tokens)
    forced = [
        prober.says(text, max_tokens, {key: dict.fromkeys(others, 0) | {each: 100}}) for each in BIAS_TOKENS
    ]
    if plain and forced == [plain, plain]:
        return (
            "ignored",
            f"+100 on token {BIAS_TOKENS[0]}, then on {BIAS_TOKENS[1]}, left the reply as it was",
        )
    if forced[0] != forced[1] and all(
        re.fullmatch(r"(?s)\s?(.+?)(\s?\1){3,}\s?", each[:999]) for each in forced
    ):
        return "applied", "+100 on a token forced it"
    if forced != [plain, plain] and prober.says(text, max_tokens, attempt=1) == plain:
        return "applied", "it changed the greedy reply"
    return "not_shown", "+100 on a token had no clear effect"


def _probe_length(prober: _Prober, key: str) -> Finding:
    # A bare completion seldom ends by itself. A chat reply does.
    tries: list[tuple[Endpoint, int]] = [(prober.endpoint, 16), ("chat", 128)]
    for endpoint, max_tokens in tries:
        plain = prober.ask(SHORT_ANSWER, max_tokens, endpoint=endpoint)
        if plain.finish_reason != "stop":
            continue
        wanted = (plain.output_tokens or len(plain.chunk_ends)) + 4
        value = True if key == "ignore_eos" else wanted
        reply = prober.ask(SHORT_ANSWER, wanted, {key: value}, endpoint=endpoint)
        if reply.finish_reason == "length" or (reply.output_tokens or 0) >= wanted:
            return "applied", f"a reply that ends by itself went on to {wanted} tokens"
        if reply.finish_reason == "stop" and reply.output_tokens is not None:
            return "ignored", f"the reply stopped at {reply.output_tokens} of {wanted} tokens"
    return "not_shown", "no probe both ended by itself and had its tokens counted"


def _probe_truncation(prober: _Prober, key: str) -> Finding:
    whole = prober.ask(OPEN_PROMPTS[0], 1).prompt_tokens
    cut = prober.ask(OPEN_PROMPTS[0], 1, {key: TRUNCATED_TOKENS}).prompt_tokens
    if whole is None or cut is None or whole <= TRUNCATED_TOKENS:
        return "not_shown", "the server gave no usable count of prompt tokens"
    detail = f"a prompt of {whole} tokens, limited to {TRUNCATED_TOKENS}, was served with {cut}"
    return "applied" if cut < whole else "ignored", detail


def _probe_extra_args(prober: _Prober, key: str) -> Finding:
    base = {"extra_body": prober.sampling.extra_body}  # SGLang's processor travels there
    variant = {"values": base | {key: prober.sampling.extra_args}}
    if finding := _compare(prober, [variant], {"values": base}, 1):
        return finding
    repeat = partial(prober.says, COUNTING, 24, endpoint="completions")
    if repeat(variant["values"]) != repeat(base) == repeat(base, attempt=1):
        return "applied", "it changed the greedy reply"
    return "not_shown", "it changed no probe's reply. A server ignores arguments that no processor reads"


def _probe_adapter(prober: _Prober, adapter: str) -> Finding:
    if finding := _compare(prober, [{"adapter": adapter}], {}, 3):
        return finding
    if adapter not in prober.engine.adapters and not _refusal(prober, adapter="llmbench-no-such-adapter"):
        return "ignored", "the server does not list it, takes any name, and answers as the base model does"
    return "not_shown", "its replies equal the base model's: it is weak, or it is not applied"


def _probe_speculation(prober: _Prober) -> Finding:
    engine, before = prober.engine, prober.engine.read_acceptance()
    reply = prober.ask(COUNTING, 12, endpoint="completions", exact=True)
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
    # A model drafts at every step. A lookup must, once the reply repeats the prompt for long enough.
    method = engine.config.speculative
    repeats = len(reply.text.split()) > method.ngram_min + 2 and reply.text.strip() in COUNTING
    must_draft = method.method != "none" and (method.method != "ngram" or repeats)
    if counts and must_draft and engine.config.name != "llamacpp":  # it skips drafts that it doubts
        return "ignored", "the server's draft counters stood still while it generated"
    return "not_shown", "the server reported no draft for a repetitive prompt"
