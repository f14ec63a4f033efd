"""Refuses, before anything is launched, what an engine would not honour."""

from collections.abc import Iterable, Iterator, Sequence
from difflib import get_close_matches
from itertools import chain
from typing import Any

from llmbench.config.engine import EXTENSIONS, EngineConfig
from llmbench.config.sampling import SamplingConfig
from llmbench.core.errors import UserError
from llmbench.endpoints import ENDPOINTS
from llmbench.engines.dialects import DIALECTS, dialect_of
from llmbench.engines.dialects.base import Dialect, overridden_keys
from llmbench.engines.request_format import STORED_STATE_FIELDS, sent_keys, wire_names

NEUTRAL = SamplingConfig()
BIAS_SOURCES = {"logit_bias_file": "logit_bias", "random_bias_count": "logit_bias"}
NEVER_REFUSED = ("extra_body", "omit", "random_bias_value")
REQUIRED_FIELDS = ("model", "messages", "prompt", "input", "query", "documents", "stream")


def check_support(engine: EngineConfig, sampling: SamplingConfig, *endpoints: str) -> None:
    """`endpoints` are those that this sampling is sent to. Without them, chat is assumed."""
    if engine.is_predicted:  # its profile says what it can honour
        return
    dialect = dialect_of(engine)
    for name in endpoints:
        if dialect.endpoints is not None and name not in dialect.endpoints:
            raise UserError(
                f"engine={engine.name} has no {name} API, only {' and '.join(dialect.endpoints)}. "
                "Use engine=llamacpp or engine=vllm"
            )
    # In a log that mixes endpoints, sampling is meant for the rows that generate.
    addressed = [name for name in endpoints if ENDPOINTS[name].generates] or endpoints or ["chat"]
    objections = [
        *(each for name in addressed for each in _missing_fields(engine, dialect, sampling, name)),
        *_exceeded_limits(engine, dialect, sampling),
        *overridden_keys(engine, dialect),
        *_unknown_omissions(dialect, sampling),
        *_harmful_omissions(dialect, sampling, addressed),
        *_conflicts(sampling, endpoints),
    ]
    if dialect.objections:
        objections += dialect.objections(engine, sampling)
    if objections:
        raise UserError("\n".join(f"engine={engine.name}: {objection}" for objection in objections))


def check_tool_choice(sampling: SamplingConfig, rows: Iterable[dict[str, Any]]) -> None:
    """Refuses `sampling.tool_choice` if neither the run nor any of its rows has tools."""
    everyone = chain([vars(sampling)], rows)
    if sampling.tool_choice and not any(
        each.get("tools") or "tools" in each.get("extra_body", ()) for each in everyone
    ):
        raise UserError("sampling.tool_choice does nothing without sampling.tools, and no row has tools")


def _missing_fields(
    engine: EngineConfig, dialect: Dialect, sampling: SamplingConfig, endpoint: str
) -> Iterator[str]:
    for key in sampling.in_use():
        apis = [name for name in ENDPOINTS if BIAS_SOURCES.get(key, key) in sent_keys(dialect, name)]
        if endpoint in apis or key in NEVER_REFUSED:
            continue
        others = ", ".join(name for name, other in DIALECTS.items() if key in other.fields)
        is_extension = engine.name == "openai" and others and ENDPOINTS[endpoint].generates
        if "chat" in apis or (apis and not is_extension):
            yield (
                f"the {endpoint} API has no sampling.{key}. Leave it out (for a file's own values, with "
                f"sampling.omit=[{key}]), or set workload.endpoint to one of: {', '.join(apis)}"
            )
        elif engine.name != "openai":
            yield f"the server would ignore sampling.{key}. Leave it out, or use one of: {others}"
        else:
            way_in = f"engine.extensions=[{key}]" if key in EXTENSIONS else "sampling.extra_body instead"
            yield (
                f"sampling.{key} is not in OpenAI's API. If the server takes it, set {way_in}, "
                f"or name the server's dialect as the engine: {others}"
            )


def _unknown_omissions(dialect: Dialect, sampling: SamplingConfig) -> Iterator[str]:
    """An unknown name may be a field of a file's rows, so only likely typos are refused."""
    known = {*vars(NEUTRAL), *dialect.fields.values(), *dialect.constants, "cache_salt"}
    for endpoint in ENDPOINTS.values():
        known |= {
            *endpoint.cap_fields,
            *endpoint.constants,
            *endpoint.stream_fields,
            *endpoint.sampling_fields.values(),
        }
    for name in sampling.omit:
        if name in REQUIRED_FIELDS:
            yield f"sampling.omit cannot leave out {name}, which every request needs"
        elif name not in known and (meant := get_close_matches(name, known, 1, cutoff=0.8)):
            yield f"sampling.omit names {name}, which is not a field. Did you mean {meant[0]}?"


def _harmful_omissions(dialect: Dialect, sampling: SamplingConfig, endpoints: Sequence[str]) -> Iterator[str]:
    if "cache_salt" in sampling.omit and dialect.cache == "salt":
        yield (
            "sampling.omit cannot leave out cache_salt, which keeps a run from hitting the prefix cache of "
            "earlier runs. For a server that refuses it, use engine=openai without the cache_salt extension"
        )
    # `SamplingConfig` refuses a key that is omitted by its own name. Here it is omitted by its field's name.
    fields = {(key, name) for each in endpoints for key, name in wire_names(dialect, each).items()}
    for constraints in filter(None, (ENDPOINTS[each].constraints for each in endpoints)):
        fields.update(("json_schema", name) for name in constraints.write_schema({}))
    in_use = sampling.in_use()
    for key, name in sorted(fields):
        if name in sampling.omit and key in in_use:
            yield f"sampling.omit leaves out {name}, so the value of sampling.{key} would do nothing"


def _conflicts(sampling: SamplingConfig, endpoints: Sequence[str]) -> Iterator[str]:
    for name in {name for each in endpoints for name in ENDPOINTS[each].cap_fields} & {*sampling.extra_body}:
        yield f"sampling.extra_body.{name} collides with a field that llmbench sets: set workload.output_len"
    for name in sampling.extra_body.keys() & STORED_STATE_FIELDS:
        yield f"sampling.extra_body.{name} is never sent, since each request carries its whole history"
    if sampling.json_schema is not None and (sampling.ignore_eos or sampling.min_tokens):
        yield (
            "an answer that follows sampling.json_schema ends where its JSON does, so sampling.ignore_eos and "
            "sampling.min_tokens cannot lengthen it. Leave them out"
        )


def _exceeded_limits(engine: EngineConfig, dialect: Dialect, sampling: SamplingConfig) -> Iterator[str]:
    bias_entries = max(len(sampling.logit_bias), sampling.random_bias_count)
    for name, what, value in (
        ("logit_bias_entries", "the number of entries in sampling.logit_bias", bias_entries),
        ("stop_strings", "the number of strings in sampling.stop", len(sampling.stop)),
        ("temperature", "sampling.temperature", sampling.temperature),
        ("repetition_penalty", "sampling.repetition_penalty", sampling.repetition_penalty),
    ):
        own = getattr(engine.limits, name)
        limit = getattr(dialect.limits, name) if own is None else own
        if limit is not None and value > limit:
            yield (
                f"{what} may be at most {limit:.10g}, not {value:.10g}. "
                f"If your version takes more, raise engine.limits.{name}"
            )
