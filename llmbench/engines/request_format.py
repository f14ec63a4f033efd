"""Request bodies: an API's own shape, with the fields that a server's dialect adds."""

from collections.abc import Collection
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from llmbench.config.sampling import CONSTRAINT_KEYS, SamplingConfig, merge_fields, overlay
from llmbench.endpoints import ENDPOINTS, Endpoint, Prompt
from llmbench.endpoints.base import Constraints, Fields, without
from llmbench.endpoints.constraint import Constraint, output_schema
from llmbench.endpoints.target import Route
from llmbench.engines.dialects.base import Dialect, ServerInfo

CHAT = ENDPOINTS["chat"]
DEFAULTS = vars(SamplingConfig())
TOOL_KEYS = ("tools", "tool_choice")
STORED_STATE_FIELDS = ("conversation", "previous_response_id")
"""A logged request with one of these would read, or add to, a real user's conversation on the server."""


def wire_names(dialect: Dialect, endpoint: str) -> dict[str, str]:
    """The sampling keys that this server reads on this API, and the field that each is sent as."""
    api = ENDPOINTS[endpoint]
    usual = dialect.fields if api.generates else dialect.fields.keys() & {"truncate_prompt_tokens"}
    added = dialect.keys_by_api.get(endpoint, usual)
    return {**{key: dialect.fields.get(key, key) for key in added}, **api.sampling_fields}


def sent_keys(dialect: Dialect, endpoint: str) -> set[str]:
    """Every sampling key that reaches this server on this API, including a schema and tools."""
    return {*wire_names(dialect, endpoint), *(CONSTRAINT_KEYS if ENDPOINTS[endpoint].constraints else ())}


@dataclass(frozen=True)
class Settings:
    """The fields that a run's sampling, or a row's, adds to a request body."""

    fields: Fields
    constraint: Constraint | None
    names: tuple[str, ...]
    """The names of all the body's fields that `sampling.omit` could leave out."""


class RequestFormat:
    """Encodes request bodies for one API of one server. It can be pickled, so that workers get a copy.

    The logit bias, which can have tens of thousands of entries, is encoded only once.
    """

    def __init__(
        self,
        dialect: Dialect,
        server: ServerInfo,
        sampling: SamplingConfig,
        endpoint: str,
        salt: str | None,
        refused_defaults: Collection[str] = (),
    ) -> None:
        self.endpoint = endpoint
        self._defaults = {name: DEFAULTS[key] for key, name in wire_names(dialect, endpoint).items()} | dict(
            self._api.constants
        )
        self._refused_defaults = self._defaults.keys() & refused_defaults
        self._dialect, self._server, self._salt = dialect, server, salt
        self._omitted = set(sampling.omit)
        self._names = {
            key: name
            for key, name in wire_names(dialect, endpoint).items()
            if not {key, name} & self._omitted
        }
        self.forces_length = "ignore_eos" in self._names
        # A provider that refuses one name for the limit takes the other.
        caps = sorted(self._api.cap_fields, key=lambda name: name != dialect.chat_cap_field)
        self.cap_field = next((name for name in caps if name not in self._omitted), None)
        self._stream_fields = {"stream": True} | without(dict(self._api.stream_fields), *self._omitted)
        self._values = self._with_tools_as_keys(vars(sampling))
        if sampling.logit_bias:
            self._values["logit_bias"] = msgspec.Raw(msgspec.json.encode(sampling.logit_bias))
        self._settings = self._translate(self._values)

    @property
    def _api(self) -> Endpoint:
        return ENDPOINTS[self.endpoint]

    @property
    def unasked_fields(self) -> set[str]:
        """The fields that are sent only so that no default of the server's applies."""
        return self._defaults.keys() & self._settings.fields.keys()

    def for_model(self, model: str) -> "RequestFormat":
        """The same format, for another of the server's models."""
        other = copy(self)
        other._server = replace(self._server, model=model)
        return other

    def route(self, api_key: str | None) -> Route:
        return Route(self._api.path, tuple(self._api.headers(api_key).items()))

    def settings(
        self, overrides: dict[str, Any] | None = None, only: Collection[str] | None = None
    ) -> Settings:
        """`overrides` are a row's own values, under the `sampling` group's names. `only` limits the run's keys."""
        if not overrides and only is None:
            return self._settings
        own = self._with_schema_as_key(self._with_tools_as_keys(overrides or {}))
        return self._translate(overlay(self._values, own), None if only is None else {*only, *own})

    def constraint(self, overrides: dict[str, Any] | None = None) -> Constraint | None:
        return self.settings(overrides).constraint

    def encode(
        self,
        prompt: Prompt,
        max_tokens: int,
        *,
        exact_output: bool = False,
        adapter: str | None = None,
        overrides: dict[str, Any] | Settings | None = None,
        stream: bool = True,
    ) -> bytes:
        api = self._api
        settings = overrides if isinstance(overrides, Settings) else self.settings(overrides)
        body = self._dialect.select_adapter(self._server, adapter)
        if self.cap_field:
            body[self.cap_field] = max_tokens
        if api.generates:
            body |= self._stream_fields if stream else {"stream": False}
        body |= settings.fields
        body |= api.write_prompt(prompt)
        must_end_by_itself = settings.constraint and settings.constraint.ends_the_answer
        if exact_output and self.forces_length and not must_end_by_itself:
            body[self._names["ignore_eos"]] = True
        if body.get("min_tokens", 0) > max_tokens:
            body["min_tokens"] = max_tokens  # servers refuse a minimum above the limit
        return msgspec.json.encode(body)

    def _with_tools_as_keys(self, values: dict[str, Any]) -> dict[str, Any]:
        """Tools in `extra_body` become the `tools` key, so that they too are translated for the API."""
        extra = values.get("extra_body")
        if not extra or self._api.constraints is None:
            return dict(values)
        moved = {key: extra[key] for key in TOOL_KEYS if key in extra}
        return values | moved | {"extra_body": without(extra, *TOOL_KEYS)}

    def _with_schema_as_key(self, own: dict[str, Any]) -> dict[str, Any]:
        """A row that was logged on the chat API keeps its schema when it is replayed on another."""
        extra = own.get("extra_body", {})
        if "response_format" not in extra or self._api.constraints in (None, CHAT.constraints):
            return own
        schema = output_schema(CHAT, extra)
        return own | {"json_schema": schema, "extra_body": without(extra, "response_format")}

    def _translate(self, values: dict[str, Any], only: Collection[str] | None = None) -> Settings:
        """Turns sampling keys into fields. Neutral values are sent too, so that no server's default applies."""
        api, dialect = self._api, self._dialect
        named: Fields = {
            name: values[key] for key, name in self._names.items() if only is None or key in only
        }
        named["cache_salt"] = self._salt
        # Servers disagree on the value that turns top_k off, so a greedy request to an unknown server omits it.
        omits_top_k = dialect.owner is None and values["temperature"] == 0
        if "top_k" in named and named["top_k"] <= 0:
            named["top_k"] = dialect.top_k_off if "top_k" in dialect.fields and not omits_top_k else None
        if api.skips_greedy_top_p and values["temperature"] == 0 and values["top_p"] == 1:
            named["top_p"] = None
        fields: Fields = {
            **api.constants,
            **(dialect.constants if api.generates else {}),
            **{name: value for name, value in named.items() if value not in (None, [], {})},
            **(_constraint_fields(api.constraints, values) if api.constraints else {}),
        }
        fields = without(merge_fields(fields, values["extra_body"]), *self._omitted, *STORED_STATE_FIELDS)
        for name in self._refused_defaults & fields.keys():
            if fields[name] == self._defaults[name]:
                del fields[name]
        names = (*fields, *without(self._stream_fields, "stream"), *filter(None, [self.cap_field]))
        return Settings(fields, Constraint.of(api, fields), names)


def _constraint_fields(constraints: Constraints, values: dict[str, Any]) -> Fields:
    fields = {} if values["json_schema"] is None else constraints.write_schema(values["json_schema"])
    if values["tools"]:
        fields["tools"] = [constraints.write_tool(tool) for tool in values["tools"]]
        if values["tool_choice"]:
            fields["tool_choice"] = constraints.write_tool_choice(values["tool_choice"])
    return fields
