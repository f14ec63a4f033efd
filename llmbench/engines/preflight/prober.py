"""Sends the preflight's small requests, and tells a setting's effect from a server's noise."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from llmbench.config.sampling import SamplingConfig
from llmbench.core.errors import UserError
from llmbench.core.redaction import quoted
from llmbench.endpoints import ENDPOINTS, Batch, Prompt, Reply
from llmbench.endpoints.advice import explain_refusal, refused_fields
from llmbench.endpoints.reply import MAX_MESSAGE_CHARS
from llmbench.endpoints.target import bearer_token
from llmbench.engines.control import NoReplyError, Response
from llmbench.engines.engine import Engine
from llmbench.engines.request_format import RequestFormat

DYING_S = 1.0  # a server closes its connections before its exit shows
SHORT_QUERY = "Who saw the dog?"
REFUSALS = (200, 400, 404, 413, 422)  # a refusal can be an event inside a 200
# Whether each repeat of a probe has the setting. If the setting does nothing, and a reply looks "changed" with
# probability p, all eight fall the right way with probability (p(1 - p))^4, which is at most 1 in 256. The order
# has no short period, so servers that take turns behind a load balancer cannot imitate it.
REPEATS = (True, False, False, True, True, False, True, False)


class ProbeError(Exception):
    """A probe got no usable reply."""

    def __init__(self, message: str, refused: bool = False, fields: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.refused, self.fields = refused, fields


@dataclass
class Prober:
    """Sends probes to one endpoint of the first replica, with one tenant's model and headers."""

    engine: Engine
    sampling: SamplingConfig
    endpoint: str
    stream: bool = True
    model: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    _no_reply_reason: str | None = None

    def request_format(self, endpoint: str | None = None) -> RequestFormat:
        """The format of a probe, in which every sampling key has its default value."""
        neutral = SamplingConfig(omit=self.sampling.omit)
        request_format = self.engine.request_format(neutral, endpoint or self.endpoint)
        return request_format.for_model(self.model) if self.model else request_format

    def ask(
        self,
        text: str,
        max_tokens: int,
        values: dict[str, Any] | None = None,
        attempt: int = 0,
        **options: Any,
    ) -> Reply:
        """Like `send`, but each `attempt` is sent once in the engine's life, so a sweep's jobs share their probes."""
        speaker = (self.stream, self.model, self.headers, self.sampling.omit)
        key = repr((speaker, text, max_tokens, values, attempt, {"endpoint": self.endpoint} | options))
        if key not in self.engine.probe_replies:
            self.engine.probe_replies[key] = self.send(text, max_tokens, values, **options)
        return self.engine.probe_replies[key]

    def says(self, text: str, max_tokens: int, values: dict[str, Any] | None = None, **options: Any) -> str:
        return self.ask(text, max_tokens, values, **options).output

    def send(
        self,
        text: str,
        max_tokens: int,
        values: dict[str, Any] | None = None,
        *,
        adapter: str | None = None,
        endpoint: str | None = None,
        exact: bool = False,
        padding_bytes: int = 0,
    ) -> Reply:
        """Sends one request. Sampling keys have their defaults, except those in `values`.

        The `text` of an embeddings or rerank reply is its numbers, so that replies can be compared.
        """
        request_format = self.request_format(endpoint)
        api = ENDPOINTS[request_format.endpoint]
        prompts: dict[str, Prompt] = {
            "messages": [{"role": "user", "content": text}],
            "text": text,
            "batch": Batch([text], SHORT_QUERY if api.takes_query else None),
        }
        settings, max_tokens = request_format.settings(values), max(max_tokens, api.least_cap)
        body = request_format.encode(
            prompts[api.takes],
            max_tokens,
            exact_output=exact,
            adapter=adapter,
            overrides=settings,
            stream=self.stream,
        )
        status, data, _ = self._post(request_format, body + b" " * padding_bytes)
        if status == 200:
            reply = api.decode(data)
        else:
            reply = Reply("error", explain_refusal(request_format.endpoint, status, data, settings.names))
        if reply.status == "error":
            refused = status in REFUSALS and not reply.chunk_ends
            self._stop_if_engine_died(is_suspect=status >= 500 or not refused)
            words = data[:MAX_MESSAGE_CHARS].decode(errors="replace")
            fields = refused_fields(request_format.endpoint, status, words, settings.names)
            raise ProbeError(quoted(self.engine.control.secrets.mask(str(reply.error))), refused, fields)
        # llama.cpp's Responses API calls a reply complete even when it reached its limit.
        if api.generates and (reply.output_tokens or 0) >= max_tokens and reply.finish_reason == "stop":
            reply.finish_reason = "length"
        if not api.generates:
            reply.text = _numbers_in(data)
        return reply

    def _post(self, request_format: RequestFormat, body: bytes) -> Response:
        target, timeout_s = self.engine.target, self.engine.client.idle_timeout_s
        route = request_format.route(bearer_token(self.headers) or target.api_key)
        own = {name.lower() for name in target.headers}
        headers = {name: value for name, value in route.headers if name not in own} | dict(self.headers)
        if self._no_reply_reason is None:  # a server that hangs is waited for only once
            try:
                return self.engine.control.request(target.api_prefix + route.path, body, timeout_s, headers)
            except NoReplyError as error:
                self._no_reply_reason = str(error)
                self._stop_if_engine_died(is_suspect=True)
        raise ProbeError(self._no_reply_reason)

    def _stop_if_engine_died(self, is_suspect: bool) -> None:
        if report := self.engine.exit_report(DYING_S if is_suspect else 0):
            raise UserError(f"The engine did not survive the preflight. {report}")


def repeats_itself(looks_changed: Callable[[bool, int], bool]) -> bool:
    """Whether a change that was seen once comes back with the setting every time, and never without it.

    `looks_changed(has_setting, attempt)` sends one request.
    """
    return all(
        looks_changed(has_setting, REPEATS[: index + 1].count(has_setting)) == has_setting
        for index, has_setting in enumerate(REPEATS)
    )


def _numbers_in(body: bytes) -> str:
    try:
        reply = msgspec.json.decode(body)
    except (ValueError, RecursionError):
        return ""
    return str(reply.get("data") or reply.get("results") if isinstance(reply, dict) else reply)
