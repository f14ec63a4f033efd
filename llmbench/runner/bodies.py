"""Joins a plan's prompts to each tenant's settings, an API and a server's dialect."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import msgspec

from llmbench.config.sampling import SamplingConfig
from llmbench.config.tenants import TenantSettings
from llmbench.core.plan import Conversation, Message, Plan, Recorded, Synthetic, Turn
from llmbench.core.records import Record
from llmbench.endpoints import ENDPOINTS, Batch, Prompt
from llmbench.endpoints.base import parts_of
from llmbench.endpoints.target import Request, Route, bearer_token
from llmbench.engines.engine import Engine
from llmbench.engines.request_format import RequestFormat
from llmbench.workloads.prompts import PromptBuilder
from llmbench.workloads.tokenizer import Tokenizer

TOKENS_PER_EMBEDDING = 128  # the reply's limit allows as many bytes for one vector as for this many tokens
NOTHING_RECORDED = Recorded()


@dataclass(frozen=True)
class _Channel:
    """How one tenant's requests to one API are made."""

    request_format: RequestFormat
    route: Route
    ignore_eos: bool
    truncate_prompt_tokens: int | None
    chosen_keys: frozenset[str]
    """The sampling keys that the user set. They alone are added to a file's own request bodies."""

    @classmethod
    def of(
        cls, engine: Engine, endpoint: str, settings: TenantSettings, named_keys: Collection[str]
    ) -> "_Channel":
        sampling, headers = settings.sampling, settings.headers
        request_format = engine.request_format(sampling, endpoint)
        if settings.model:
            request_format = request_format.for_model(settings.model)
        own = {name.lower() for name in (*engine.target.headers, *headers)}
        route = request_format.route(bearer_token(headers) or engine.target.api_key)
        added = [(name, value) for name, value in route.headers if name not in own]
        route = replace(route, headers=(*added, *headers.items()))
        chosen = frozenset([*sampling.in_use(), *named_keys])
        return cls(request_format, route, sampling.ignore_eos, sampling.truncate_prompt_tokens, chosen)

    def cut(self, turn: Turn) -> int | None:
        """The length that the server is asked to cut the prompt to."""
        cut_at: int | None = (turn.sampling or {}).get("truncate_prompt_tokens", self.truncate_prompt_tokens)
        return cut_at


@dataclass(frozen=True)
class RequestBodies:
    prompts: PromptBuilder
    channels: dict[tuple[str | None, str], _Channel]
    """By tenant and endpoint."""
    tokenizer: Tokenizer | None
    keeps_positions: bool = False

    @classmethod
    def of(
        cls,
        plan: Plan,
        engine: Engine,
        sampling: SamplingConfig,
        tokenizer: Tokenizer | None,
        tenants: Mapping[str, TenantSettings] | None = None,
        named_keys: Collection[str] = (),
    ) -> "RequestBodies":
        channels = {}
        # A warm-up has one lane for the conversations of all tenants.
        in_use = {(each.tenant, turn.endpoint) for each in plan.conversations for turn in each.turns}
        adapters = {turn.endpoint for each in plan.conversations if each.adapter for turn in each.turns}
        for name, endpoint in in_use:
            engine.require_adapters(endpoint, endpoint in adapters)
            settings = (tenants or {}).get(name or "", TenantSettings(sampling))
            channels[name, endpoint] = _Channel.of(engine, endpoint, settings, named_keys)
        prompts = PromptBuilder(plan, tokenizer, engine.takes_token_ids)
        return cls(prompts, channels, tokenizer)

    def request(self, conversation: Conversation, turn: int, answers: Sequence[Message | None]) -> Request:
        """`answers` are the live answers to the earlier turns, by turn."""
        planned = conversation.turns[turn]
        channel = self._channel(conversation, planned)
        prompt = self.prompts.build(conversation, turn, answers)
        settings = channel.request_format.settings(
            planned.sampling, channel.chosen_keys if planned.verbatim else None
        )
        if settings.constraint:
            settings.constraint.prepare()
        body = channel.request_format.encode(
            prompt,
            planned.max_tokens,
            exact_output=planned.exact_output,
            adapter=conversation.adapter,
            overrides=settings,
            stream=bool(planned.stream),
        )
        request = Request(channel.route, body, planned.max_tokens, constraint=settings.constraint)
        request.optional_fields, request.keeps_positions = settings.names, self.keeps_positions
        request.prompt_digest = hashlib.sha256(msgspec.msgpack.encode(prompt)).hexdigest()[:16]
        request.least_prompt_tokens = least_tokens(prompt, channel.cut(planned))
        if isinstance(prompt, Batch):
            request.max_tokens = TOKENS_PER_EMBEDDING * len(prompt.inputs)
            request.results = min(len(prompt.inputs), settings.fields.get("top_n") or len(prompt.inputs))
        return request

    def blank_record(self, conversation: Conversation, turn: int) -> Record:
        """The record of a request, with only the fields that are known before it is sent."""
        planned = conversation.turns[turn]
        channel, recorded = self._channel(conversation, planned), planned.recorded or NOTHING_RECORDED
        if recorded.status not in ("ok", None):  # the recorded request failed or was cancelled
            recorded = NOTHING_RECORDED
        record = Record(
            id=conversation.request_id(turn),
            status="cancelled",
            conversation=conversation.id,
            turn=turn,
            category=conversation.category,
            adapter=conversation.adapter,
            endpoint=channel.request_format.endpoint,
            streamed=bool(planned.stream),
            tenant=conversation.tenant,
            timed=planned.at_s is not None,
            recorded_ttft_ms=recorded.ttft_ms,
            recorded_e2el_ms=recorded.e2el_ms,
            recorded_prompt_tokens=recorded.prompt_tokens,
            recorded_output_tokens=recorded.output_tokens,
            images=self.prompts.images(conversation, turn),
            asked_prompt_tokens=self.prompts.asked_tokens(conversation, turn),
            prompt=_own_text(planned),
            reference=planned.reference,
        )
        if ENDPOINTS[channel.request_format.endpoint].generates:
            record.max_tokens = planned.max_tokens if channel.request_format.cap_field else None
            if planned.exact_output or (planned.sampling or {}).get("ignore_eos", channel.ignore_eos):
                record.asked_output_tokens = record.max_tokens
        else:
            inputs = planned.inputs
            record.inputs = inputs.count if isinstance(inputs, Synthetic) else len(inputs or [planned.prompt])
        if record.asked_prompt_tokens and (cut_at := channel.cut(planned)):
            record.asked_prompt_tokens = min(record.asked_prompt_tokens, cut_at * (record.inputs or 1))
        return record

    def count_tokens(self, text: str) -> int | None:
        return None if self.tokenizer is None else self.tokenizer.count(text)

    def _channel(self, conversation: Conversation, turn: Turn) -> _Channel:
        return self.channels[conversation.tenant, turn.endpoint]


def least_tokens(prompt: Prompt, cut_at: int | None) -> int:
    """A lower bound on the prompt's tokens, for any tokenizer. Tokenizing it would cost more than sending it."""
    if isinstance(prompt, Batch):
        return sum(least_tokens(each, cut_at) for each in prompt.inputs)
    if isinstance(prompt, str):
        # A word is at least one token. Scripts without spaces have one for every few characters.
        unspaced = 0 if prompt.isascii() else (len(prompt.encode(errors="replace")) - len(prompt)) // 12
        count = max(len(prompt.split()), unspaced)
    elif prompt and isinstance(prompt[0], dict):
        # Chat templates drop the reasoning of earlier answers.
        texts = (_text_of(each).rpartition("</think>")[2] for each in prompt if isinstance(each, dict))
        count = sum(least_tokens(text, None) for text in texts)
    else:
        count = len(prompt)
    return min(count, cut_at or count)


def _text_of(message: Message) -> str:
    """Images stay out of the records."""
    return "\n".join(str(part["text"]) for part in parts_of(message.get("content")) if "text" in part)


def _own_text(turn: Turn) -> str | None:
    if isinstance(turn.prompt, list):
        return _text_of(turn.prompt[-1]) if turn.prompt else None
    return None if isinstance(turn.prompt, Synthetic) else turn.prompt
