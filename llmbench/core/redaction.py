"""Keeps secrets out of files, the terminal and MLflow."""

import json
import os
import re
from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any
from urllib.parse import quote, unquote

MASK = "***"
LEFT_OUT = "(see the saved run for the server's words)"
MIN_SECRET_CHARS = 6  # masking a shorter value wherever it appears would mangle ordinary text
SECRET_NAME = re.compile(r"(key|token|secret|password|passwd|credentials?|auth|authorization)$", re.I)
# In the other groups, names such as `bos_token` and `prompt_cache_key` are ordinary settings.
GROUPS_WITH_CREDENTIALS = ("engine", "client", "mlflow", "hydra")
CREDENTIAL_NAME = re.compile(r"(api[_-]?key|(access|auth|hf)[_-]?token|secret|password|authorization)$", re.I)
# Under these keys, `password` is the name of a column or of a schema's property.
NAMING_KEYS = {"columns", "json_schema", "tools", "response_format", "properties"}
# In the jobs of a sweep, Hydra puts a backslash before each `:`, `=` and space, so the patterns allow one.
# The first alternative matches a password with a slash in it, but not a port and path as in `host:80/a@b`.
URL_CREDENTIALS = re.compile(r"(?<=://)(?:[\w.%+-]*\\?:(?!\d+\b)[^\s'\"@/]*/[^\s'\"@]*|[^/\s'\"]+)(?=@)")
CREDENTIALS_WITHOUT_SCHEME = re.compile(r"(?<![^=\[,'\"])[\w.%+-]+\\?:[^/\s@]+(?=@)")
URL_QUERY = re.compile(r"(://[^\s?'\"]*\?)([^\s'\"]+)")
QUERY_VALUE = re.compile(r"(?<!api-version)(?<!api-version\\)=([^&]*)")  # Azure's api-version is no secret
SECRET_FLAG = re.compile(
    r"((?:--[\w-]*(?:key|token|secret|password)|-hft)['\"]?[\\=, ]+['\"]?)([^\s,'\"\]]+)", re.I
)
SECRET_ASSIGNMENT = re.compile(r"(\b[A-Z\d_]*(?:KEY|TOKEN|SECRET|PASSWORD)\\?=['\"]?)([^\s,'\"\]]+)")
SECRET_VARIABLES = (
    "MLFLOW_TRACKING_PASSWORD",
    "MLFLOW_TRACKING_TOKEN",
    "HF_TOKEN",
    "VLLM_API_KEY",
    "LLAMA_API_KEY",
)
KeyPath = tuple[str, ...]


@dataclass(frozen=True)
class Secrets:
    """Masks known values in text that may echo them, such as a server's error or log."""

    values: tuple[str, ...] = field(default=(), repr=False)

    @classmethod
    def of_config(cls, config: Mapping[str, Any]) -> "Secrets":
        variables = [config["engine"].get("api_key_env") or "", *SECRET_VARIABLES]
        found = {os.environ.get(name, "").strip() for name in variables}
        found.update(_secrets_in(os.environ.get("MLFLOW_TRACKING_URI", "")))
        for path, text in _texts(config):
            found.update(header_secrets(text) if _holds_secret(path) else _secrets_in(text))
        return cls.of(found)

    @classmethod
    def of(cls, values: Iterable[str]) -> "Secrets":
        """Each value is also masked in the forms that it takes inside JSON and inside a URL."""
        forms = set()
        for value in values:
            if len(value) >= MIN_SECRET_CHARS:
                in_json = json.dumps(value)[1:-1]
                forms |= {
                    value,
                    in_json,
                    in_json.replace("/", r"\/"),
                    quote(value, safe="", errors="replace"),
                }
        return cls(tuple(sorted(forms, key=len, reverse=True)))

    def mask(self, text: str) -> str:
        for value in self.values:
            text = text.replace(value, MASK)
        for value in self.values:  # a message that was cut to length can end in the middle of a secret
            start = text.find(value[:MIN_SECRET_CHARS], -len(value))
            if start >= 0 and value.startswith(text[start:].rstrip(".…")):
                text = text[:start] + MASK
        return text


def quoted(text: str) -> str:
    """Marks a server's words in a message. They can repeat a prompt, so they are kept out of what is published."""
    return f"«{text.replace('«', '<').replace('»', '>')}»"


def without_quotes(text: str) -> str:
    """A message that was cut to length may end inside the quotation."""
    return re.sub(r"«[^»]*»?", LEFT_OUT, text)


def header_secrets(value: str) -> list[str]:
    """The value, and the parts that a server may echo alone: the token after `Bearer`, or a cookie's value."""
    return [value, value.rpartition(" ")[2], *re.findall(r"=([^;=\s]+)", value)]


def mask_patterns(text: str) -> str:
    """Masks values that their position marks as secret: a URL's credentials and query, `--api-key X`, `HF_TOKEN=X`."""
    text = URL_CREDENTIALS.sub(MASK, text)
    text = URL_QUERY.sub(lambda url: url[1] + QUERY_VALUE.sub(f"={MASK}", url[2]), text)
    return SECRET_ASSIGNMENT.sub(rf"\1{MASK}", SECRET_FLAG.sub(rf"\1{MASK}", text))


def mask_config(value: Any, path: KeyPath = ()) -> Any:
    if isinstance(value, Mapping):
        return {key: mask_config(each, (*path, str(key))) for key, each in value.items()}
    if isinstance(value, list):
        pairs = pairwise(["", *value])
        return [MASK if _is_secret_flag(str(before)) else mask_config(each, path) for before, each in pairs]
    if isinstance(value, str):
        return MASK if _holds_secret(path) else mask_patterns(value)
    return MASK if value is not None and _is_header(path) else value


def masked_keys(config: Mapping[str, Any]) -> list[str]:
    """The dotted keys of a saved config that have lost a secret to masking."""
    return [
        ".".join(path)
        for path, text in _texts(config)
        if (text == MASK and _holds_secret(path)) or MASK in _secrets_in(text)
    ]


def mask_override(override: str) -> str:
    """Masks one `key=value` of the command line. It also works on an override that does not parse."""
    key, equals, value = override.partition("=")
    path = tuple(key.lstrip("+~").split("."))
    # A mapping, as in `client={headers:{X-Key:abc}}`, is hidden whole if one of its keys could hold a secret.
    inner_keys = re.findall(r"[{,]\s*['\"]?([\w.-]+)['\"]?\s*:", value) if "{" in value else []
    inner_paths = [(*path, each) for each in inner_keys]
    holds_headers = "headers" in inner_keys or path[-1] == "headers"
    if equals and (holds_headers or any(map(_holds_secret, [path, *inner_paths]))):
        return f"{key}={MASK}"
    return CREDENTIALS_WITHOUT_SCHEME.sub(MASK, mask_patterns(override))


def _is_header(path: KeyPath) -> bool:
    return path[:1] in (("client",), ("workload",)) and "headers" in path[:-1]


def _holds_secret(path: KeyPath) -> bool:
    if _is_header(path):
        return True
    if not path or not NAMING_KEYS.isdisjoint(path):
        return False
    return bool((SECRET_NAME if path[0] in GROUPS_WITH_CREDENTIALS else CREDENTIAL_NAME).search(path[-1]))


def _is_secret_flag(argument: str) -> bool:
    return argument.startswith("-") and "=" not in argument and bool(SECRET_FLAG.fullmatch(f"{argument} x"))


def _texts(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, str]]:
    if isinstance(value, Mapping):
        for key, each in value.items():
            yield from _texts(each, (*path, str(key)))
    elif isinstance(value, list):
        yield path, " ".join(map(str, value))
    elif isinstance(value, str) or (value is not None and _is_header(path)):
        yield path, str(value)


def _secrets_in(text: str) -> Iterator[str]:
    for credentials in URL_CREDENTIALS.findall(text):
        user, _, password = credentials.partition(":")
        header_form = b64encode(unquote(f"{user}:{password}").encode()).decode()
        yield from (password or user, unquote(password or user), header_form)
    for _, query in URL_QUERY.findall(text):
        for value in QUERY_VALUE.findall(query):
            yield from (value, unquote(value))
    for _, value in [*SECRET_FLAG.findall(text), *SECRET_ASSIGNMENT.findall(text)]:
        yield value
