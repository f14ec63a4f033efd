"""Checks an answer against the JSON schema or the tools that its request named."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import msgspec

from llmbench.endpoints.base import Endpoint, Fields
from llmbench.endpoints.reply import Reply

MAX_REASON_CHARS = 200


@dataclass(frozen=True)
class Constraint:
    """The schema and the tools of one request. Schemas are kept as JSON text, so that equal ones share a validator."""

    schema: bytes | None
    tools: dict[str, bytes | None]
    """The schema of each tool's arguments. It is None for a tool that takes free text."""
    must_call: bool
    chosen_tool: str | None

    @classmethod
    def of(cls, endpoint: Endpoint, body: Fields) -> "Constraint | None":
        """Reads the constraint from the request body, so that a schema or tools in `extra_body` count too."""
        if endpoint.constraints is None:
            return None
        schema = _encode(output_schema(endpoint, body))
        functions = [_function(tool) for tool in body.get("tools") or () if isinstance(tool, dict)]
        tools = {
            each["name"]: _encode(each.get("parameters", each.get("input_schema")))
            for each in functions
            if "name" in each
        }
        if schema is None and not tools:
            return None
        tools |= {each["type"]: None for each in functions if "name" not in each and "type" in each}
        choice = body.get("tool_choice")
        choice = _function(choice) if isinstance(choice, dict) else {"type": choice}
        must_call = bool(tools) and ("name" in choice or choice.get("type") in ("required", "any"))
        return cls(schema, tools, must_call, choice.get("name"))

    @property
    def ends_the_answer(self) -> bool:
        """Whether the answer has to stop where the JSON does, so that no length can be forced."""
        return self.schema is not None or self.must_call

    def prepare(self) -> None:
        """Builds the validators now, so that the first answer does not hold up the requests behind it."""
        for schema in filter(None, (self.schema, *self.tools.values())):
            _validator(schema)

    def covers(self, reply: Reply) -> bool:
        """Whether the reply should be checked. A model that need not call a tool may answer in prose."""
        return self.ends_the_answer or bool(reply.tool_calls)

    def fault(self, reply: Reply) -> str | None:
        """Why the answer is not valid, or None if it is."""
        fault = next(self._faults(reply), None)
        is_prose = not reply.tool_calls and reply.text.lstrip()[:1] not in ("", "{", "[", '"')
        if fault and reply.finish_reason == "length" and not is_prose:
            return "the answer reached its limit of output tokens before it was complete"
        return fault and fault[:MAX_REASON_CHARS]

    def _faults(self, reply: Reply) -> Iterator[str]:
        for call in reply.tool_calls:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            if name not in self.tools or self.chosen_tool not in (None, name):
                yield f"the answer called {name!r}, which the request did not allow"
            elif schema := self.tools[name]:
                yield from _json_faults(f"the call of {name!r}", arguments, schema)
        if not reply.tool_calls and self.must_call:
            yield "the answer called no tool, although one was required"
        elif not reply.tool_calls and self.schema:
            yield from _json_faults("the answer", reply.text, self.schema)


def output_schema(endpoint: Endpoint, body: Fields) -> Any:
    """The schema that a body asks its answer to fit, or None. JSON mode asks for any object."""
    with suppress(LookupError, TypeError, AttributeError):
        output_format: Any = endpoint.constraints and endpoint.constraints.read_format(body)
        any_object = {"type": "object"} if output_format.get("type") == "json_object" else None
        return output_format.get("schema", any_object)
    return None


def schema_mistake(schema: Any) -> str | None:
    """Says why a JSON schema is not valid, or returns None if it is."""
    found = _validator(msgspec.json.encode(schema))
    return found if isinstance(found, str) else None


def _function(value: Fields) -> Fields:
    return value["function"] if isinstance(value.get("function"), dict) else value


def _encode(schema: Any) -> bytes | None:
    return None if schema is None else msgspec.json.encode(schema)


def _json_faults(subject: str, text: str, schema: bytes) -> Iterator[str]:
    try:
        value = msgspec.json.decode(text)
        # Logged traffic has schemas that are not quite valid. Answers to those are only checked to be JSON.
        if not isinstance(validator := _validator(schema), str):
            for error in validator.iter_errors(value):
                yield f"{subject} breaks the schema's {error.validator!r} at {error.json_path}"
    except (ValueError, RecursionError):
        yield f"{subject} is not JSON"


@lru_cache(maxsize=1024)
def _validator(text: bytes) -> Any:
    """The schema's validator, or the reason why it has none. A reference is never fetched."""
    import jsonschema
    import referencing.exceptions
    import referencing.jsonschema

    schema = msgspec.json.decode(text)
    try:
        kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
        kind.check_schema(schema)
        registry: referencing.Registry[Any] = referencing.Registry()
        root = referencing.Resource.from_contents(schema, referencing.jsonschema.DRAFT202012)
        _resolve_references(root, registry.resolver_with_root(root))
    except jsonschema.SchemaError as error:
        return f"{error.message} (at {error.json_path})"
    except referencing.exceptions.Unresolvable as error:
        return f"its $ref {error.ref!r} is not in the schema itself"
    except (TypeError, RecursionError) as error:
        return str(error)
    return kind(schema, registry=registry)


def _resolve_references(resource: Any, resolver: Any) -> None:
    if isinstance(resource.contents, dict) and "$ref" in resource.contents:
        resolver.lookup(resource.contents["$ref"])
    for inner in resource.subresources():
        _resolve_references(inner, resolver.in_subresource(inner))
