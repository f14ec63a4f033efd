"""Request bodies in a server's dialect."""

from typing import Any

import msgspec

from llmbench.config.sampling import SamplingConfig
from llmbench.engines.dialects.base import Dialect, Fields, Server
from llmbench.plan import Endpoint, Prompt

PATHS = {"chat": "/v1/chat/completions", "completions": "/v1/completions"}
STANDARD_KEYS = (
    "temperature",
    "top_p",
    "frequency_penalty",
    "presence_penalty",
    "seed",
    "stop",
    "logit_bias",
)


class RequestFormat:
    """Picklable. The bias, which can have tens of thousands of entries, is encoded once."""

    def __init__(
        self, dialect: Dialect, server: Server, sampling: SamplingConfig, endpoint: Endpoint, salt: str | None
    ) -> None:
        self.path = PATHS[endpoint]
        self.forces_length = "ignore_eos" in dialect.fields
        self._dialect, self._server, self._salt = dialect, server, salt
        self._prompt_field = "messages" if endpoint == "chat" else "prompt"
        self._cap_field = dialect.chat_cap_field if endpoint == "chat" else "max_tokens"
        self._values = dict(vars(sampling))
        if sampling.logit_bias:
            self._values["logit_bias"] = msgspec.Raw(msgspec.json.encode(sampling.logit_bias))
        self._fields = self._translate(self._values)

    def encode(
        self,
        prompt: Prompt,
        max_tokens: int,
        *,
        exact_output: bool = False,
        adapter: str | None = None,
        overrides: dict[str, Any] | None = None,
    ) -> bytes:
        """Each of `overrides`, under the `sampling` group's names, replaces the run's value."""
        body = {
            **self._dialect.select_adapter(self._server, adapter),
            self._cap_field: max_tokens,
            **(self._translate(self._values | overrides) if overrides else self._fields),
            self._prompt_field: prompt,
        }
        if exact_output and self.forces_length:
            body[self._dialect.fields["ignore_eos"]] = True
        if body.get("min_tokens", 0) > max_tokens:
            body["min_tokens"] = max_tokens  # the same reply, and servers refuse a minimum above the cap
        return msgspec.json.encode(body)

    def _translate(self, values: dict[str, Any]) -> Fields:
        """A value that is off is sent too, so that the server's own default never applies."""
        dialect = self._dialect
        values = values | {"top_k": values["top_k"] if values["top_k"] > 0 else dialect.top_k_off}
        named = {key: values[key] for key in STANDARD_KEYS}
        named |= {wire_name: values[key] for key, wire_name in dialect.fields.items()}
        named["cache_salt"] = self._salt
        return {
            "stream": True,
            "stream_options": {"include_usage": True},
            **dialect.constants,
            **{name: value for name, value in named.items() if value not in (None, [], {})},
            **values["extra_body"],
        }
