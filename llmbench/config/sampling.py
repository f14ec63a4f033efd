"""The `sampling` group."""

import json
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Any

from llmbench.config.rules import (
    Between,
    Needs,
    Positive,
    Section,
    require_range,
)
from llmbench.core.errors import UserError
from llmbench.core.redaction import mask_config
from llmbench.endpoints.constraint import schema_mistake

MAX_BIAS_ENTRIES = 1_000_000
MAX_JSON_FILE_BYTES = 16 << 20
SERVER_DEFAULTED_KEYS = (
    *("temperature", "top_p", "top_k", "min_p"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
)
TOOL_CHOICES = ("auto", "none", "required")
# Servers have request fields of these names, so `extra_body` may hold them too.
CONSTRAINT_KEYS = ("json_schema", "tools", "tool_choice")

# Request fields that the client sets, or that another key sets under a different name.
RESERVED_FIELDS = {
    "max_tokens": "set workload.output_len",
    "max_completion_tokens": "set workload.output_len",
    "n_predict": "set workload.output_len",
    "model": "set engine.model or workload.adapter_mix",
    "lora": "set workload.adapter_mix",
    "lora_path": "set workload.adapter_mix",
    "prompt": "set workload.path to a file of prompts",
    "messages": "set workload.path to a file of prompts",
    "stream": "set workload.stream",
    "stream_options": "a streamed request always asks for its usage, unless sampling.omit names this field",
    "n": "each request is measured as one answer",
    "cache_salt": "each run salts the prefix cache itself",
    "repeat_penalty": "set sampling.repetition_penalty",
    "vllm_xargs": "set sampling.extra_args",
    "custom_params": "set sampling.extra_args",
}


@dataclass
class SamplingConfig(Section):
    """Once it is validated, ids are numbers, files are read, and tools have the shape of OpenAI's chat API."""

    section = "sampling"

    temperature: Annotated[float, Between(0)] = 0.0
    """0 is greedy."""
    top_p: Annotated[float, Positive(1)] = 1.0
    """Only the likeliest tokens whose probabilities add up to this are sampled."""
    top_k: Annotated[int, Between(-1)] = 0
    """Only this many of the likeliest tokens are sampled. 0 and -1 turn that off."""
    min_p: Annotated[float, Between(0, 1)] = 0.0
    """Tokens below this share of the likeliest one's probability are not sampled."""
    seed: Annotated[int | None, Between(0, 2**63 - 1)] = None
    """The seed of the server's sampler."""
    frequency_penalty: Annotated[float, Between(-2, 2)] = 0.0
    """Lowers a token's logit by this much for each time that it has appeared."""
    presence_penalty: Annotated[float, Between(-2, 2)] = 0.0
    """Lowers a token's logit by this much once it has appeared."""
    repetition_penalty: Annotated[float, Positive()] = 1.0
    """Scales the logits of tokens that have appeared. 1 turns that off."""
    logit_bias: dict[Any, float] = field(default_factory=dict)
    """Maps token ids to biases from -100 to 100, as in `+sampling.logit_bias.ID=VALUE`."""
    logit_bias_file: str | None = None
    """A JSON file with such a mapping, of up to a million entries. An entry in `logit_bias` wins."""
    random_bias_count: Annotated[int, Between(0, MAX_BIAS_ENTRIES)] = 0
    """How many seeded random tokens get a bias. Special tokens are never chosen."""
    random_bias_value: Annotated[
        float, Between(-100, 100), Needs("sampling.random_bias_count=N", lambda it: it.random_bias_count > 0)
    ] = -100.0
    """The bias of those tokens."""
    stop: Any = field(default_factory=list)
    """One stop string, or a list of them."""
    ignore_eos: bool = False
    """Whether every answer goes on to `workload.output_len` tokens."""
    min_tokens: Annotated[int, Between(0)] = 0
    """The model may not stop before this many tokens."""
    truncate_prompt_tokens: Annotated[int | None, Positive()] = None
    """The server keeps only this many tokens from the end of the prompt."""
    extra_args: dict[str, Any] = field(default_factory=dict)
    """Arguments for the engine's logits processors."""
    extra_body: dict[str, Any] = field(default_factory=dict)
    """More top-level fields of the request. Text in them is masked unless it looks like a setting."""
    json_schema: Any = None
    """A JSON schema that every answer must fit, or the path of a file that holds one. A `$ref` must point inside it."""
    tools: Any = None
    """A list of functions in the shape of any of the APIs, or the path of a JSON file that holds one."""
    tool_choice: Any = None
    """`auto`, `none`, `required` or one tool's name."""
    omit: Any = field(default_factory=list)
    """The fields to leave out of every request, by their `sampling` key or their name in the request."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.top_k = max(self.top_k, 0)
        self.logit_bias = validated_bias("sampling.logit_bias", self.logit_bias)
        self.stop = _strings("sampling.stop", self.stop)
        _refuse_collisions("extra_args", self.extra_args)
        _refuse_collisions("extra_body", self.extra_body)
        self.json_schema = _validated_schema(self.json_schema)
        self.tools = _validated_tools(self.tools)
        self.tool_choice = _validated_tool_choice(self.tool_choice, self.tools)
        self.omit = _strings("sampling.omit", self.omit)
        for name in self.omit:
            if name in self.extra_body or name in self.in_use():
                raise UserError(f"sampling.omit leaves out {name}, so the value set for it would do nothing")

    def in_use(self) -> list[str]:
        """The keys whose values are not their defaults."""
        defaults = {
            each.name: each.default_factory() if callable(each.default_factory) else each.default
            for each in fields(self)
        }
        return [key for key, default in defaults.items() if getattr(self, key) != default]

    def overridden(self, own: dict[str, Any]) -> "SamplingConfig":
        """Returns a validated copy with a row's own values."""
        return replace(self, **overlay(vars(self), own))


def named_in(command: list[str]) -> list[str]:
    """The keys that a command sets, even to their defaults, among those that servers have defaults for."""
    named = {each.lstrip("+").partition("=")[0] for each in command}
    named |= {"sampling.temperature", "sampling.top_p"} if "sampling" in named else set()
    return [key for key in SERVER_DEFAULTED_KEYS if f"sampling.{key}" in named]


def overlay(values: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """A row's values replace the run's, but its extra fields join the run's, and omitted ones stay out."""
    omitted = values["omit"]
    joined = values | {key: value for key, value in own.items() if key not in omitted}
    for key in ("extra_args", "extra_body"):
        if key in own:
            added = {name: value for name, value in own[key].items() if name not in omitted}
            joined[key] = merge_fields(values[key], added)
    return joined


def merge_fields(base: dict[str, Any], added: dict[str, Any]) -> dict[str, Any]:
    """Merges `added` into `base`, and also merges the mappings that both hold under one name.

    A mapping that has a `type`, as a schema has, replaces the other mapping whole.
    """
    joined = base | added
    for name, value in added.items():
        if isinstance(value, dict) and isinstance(base.get(name), dict) and "type" not in value:
            joined[name] = base[name] | value
    return joined


def validated_bias(key: str, bias: dict[Any, Any]) -> dict[int, float]:
    """Token ids become integers. If an id is given both as text and as a number, the last entry wins."""
    for token, value in bias.items():
        if not str(token).isdecimal():
            raise UserError(f"{key} maps token ids (whole numbers from 0) to biases, and {token!r} is no id")
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise UserError(f"{key}.{token} must be a number in [-100, 100], not {value!r}")
        require_range(f"{key}.{token}", value, -100, 100)
    return {int(token): float(value) for token, value in bias.items()}


def _strings(key: str, value: Any) -> list[str]:
    strings = [] if value is None else value if isinstance(value, list) else [value]
    if not all(isinstance(each, str) and each for each in strings):
        raise UserError(f"{key} must be a non-empty string or a list of them (quote it), not {value!r}")
    return strings


def _read_json(key: str, value: Any) -> Any:
    """A string is the path of a JSON file, which is read. Any other value is returned as it is."""
    if not isinstance(value, str):
        return value
    try:
        with Path(value).expanduser().open("rb") as file:
            data = file.read(MAX_JSON_FILE_BYTES + 1)
        if len(data) > MAX_JSON_FILE_BYTES:
            raise UserError(f"{key}: {value} is over the limit of {MAX_JSON_FILE_BYTES >> 20} MiB")
        return json.loads(data)
    except OSError as fault:
        raise UserError(f"{key}: cannot read the file {value} ({fault.strerror})") from None
    except (ValueError, RecursionError) as fault:
        raise UserError(f"{key}: {value} is not JSON ({fault})") from None


def _validated_schema(value: Any) -> dict[str, Any] | None:
    if value is None:
        return None
    schema = _read_json("sampling.json_schema", value)
    # OpenAI's examples wrap a schema in these keys. Taken as the schema, a wrapper would allow any answer.
    for wrapper in ("json_schema", "schema"):
        if isinstance(schema, dict) and "properties" not in schema:
            schema = schema.get(wrapper, schema)
    if not isinstance(schema, dict):
        raise UserError("sampling.json_schema must be a JSON schema, or the path of a file that holds one")
    if mistake := schema_mistake(schema):
        raise UserError(f"sampling.json_schema is not a valid JSON schema: {mistake}")
    return schema


def _validated_tools(value: Any) -> list[dict[str, Any]] | None:
    """Accepts functions in the shape of any API, and returns them in the shape of OpenAI's chat API."""
    if value is None:
        return None
    tools = _read_json("sampling.tools", value)
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise UserError("sampling.tools must be a list of tools, or the path of a JSON file that holds one")
    return [_as_chat_tool(tool) for tool in tools] or None


def _as_chat_tool(tool: dict[str, Any]) -> dict[str, Any]:
    if tool.get("type", "function") != "function":
        return tool  # a provider's own tool, such as a web search
    function = tool.get("function", tool)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        shown = mask_config(tool, ("tools",))
        raise UserError(f"Each function in sampling.tools needs a name, and this has none: {shown!r:.200}")
    renamed = {"parameters" if key == "input_schema" else key: value for key, value in function.items()}
    return {"type": "function", "function": {key: renamed[key] for key in renamed if key != "type"}}


def _validated_tool_choice(choice: Any, tools: list[dict[str, Any]] | None) -> Any:
    if not isinstance(choice, str | dict | None):
        raise UserError(f"sampling.tool_choice must be {', '.join(TOOL_CHOICES)} or a tool's name")
    if not isinstance(choice, str) or choice in TOOL_CHOICES:
        return choice
    names = [tool["function"]["name"] for tool in tools or () if "function" in tool]
    if names and choice not in names:
        raise UserError(
            f"sampling.tool_choice cannot be {choice!r}. Valid: {', '.join([*TOOL_CHOICES, *names])}"
        )
    return {"type": "function", "function": {"name": choice}}


def _refuse_collisions(mapping: str, extras: dict[str, Any]) -> None:
    ways_out = {each.name: f"set sampling.{each.name}" for each in fields(SamplingConfig)} | RESERVED_FIELDS
    for name in extras:
        if name in ways_out and name not in (*CONSTRAINT_KEYS, "omit"):
            raise UserError(
                f"sampling.{mapping}.{name} collides with a field that llmbench sets: {ways_out[name]}"
            )
