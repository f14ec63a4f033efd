"""Keeps secrets out of files, the terminal and MLflow."""

import os
import re
from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any
from urllib.parse import unquote

MASK = "***"
MIN_SECRET_CHARS = 6  # masking a shorter value wherever it appears would mangle ordinary text
SECRET_NAME = re.compile(r"(key|token|secret|password|passwd|credentials?|auth|authorization)$", re.I)
URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s'\"]+(?=@)")
URL_QUERY = re.compile(r"(://[^\s?'\"]*\?)([^\s'\"]+)")
SECRET_FLAG = re.compile(r"(--[\w-]*(?:key|token|secret|password)['\"]?[=, ]+['\"]?)([^\s,'\"\]]+)", re.I)
SECRET_VARIABLES = ("MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN", "HF_TOKEN")


@dataclass(frozen=True)
class Secrets:
    """Masks known values in text that may echo them, such as a server's error or log."""

    values: tuple[str, ...] = ()

    @classmethod
    def of_config(cls, config: Mapping[str, Any]) -> "Secrets":
        variables = [config["engine"].get("api_key_env") or "", *SECRET_VARIABLES]
        found = {os.environ.get(name, "").strip() for name in variables}
        found.update(_in_text(os.environ.get("MLFLOW_TRACKING_URI", "")))
        for path, text in _texts(config):
            found.update([text, text.rpartition(" ")[2]] if _holds_secret(path) else _in_text(text))
        return cls.of(found)

    @classmethod
    def of(cls, values: Iterable[str]) -> "Secrets":
        long_enough = {value for value in values if len(value) >= MIN_SECRET_CHARS}
        return cls(tuple(sorted(long_enough, key=len, reverse=True)))

    def mask(self, text: str) -> str:
        for value in self.values:
            text = text.replace(value, MASK)
        return text


def mask_patterns(text: str) -> str:
    """Masks what is secret by its place: a URL's credentials and query values, and a key flag's value."""
    text = URL_CREDENTIALS.sub(MASK, text)
    text = URL_QUERY.sub(lambda url: url[1] + re.sub(r"=[^&]*", f"={MASK}", url[2]), text)
    return SECRET_FLAG.sub(rf"\1{MASK}", text)


def mask_config(value: Any, path: tuple[str, ...] = ()) -> Any:
    if isinstance(value, Mapping):
        return {key: mask_config(each, (*path, str(key))) for key, each in value.items()}
    if isinstance(value, list):
        pairs = pairwise(["", *value])
        return [MASK if _is_secret_flag(str(before)) else mask_config(each, path) for before, each in pairs]
    if isinstance(value, str):
        return MASK if _holds_secret(path) else mask_patterns(value)
    return value


def mask_override(override: str) -> str:
    """One `key=value` of the command line, which may not even parse."""
    key, equals, value = override.partition("=")
    path = tuple(key.lstrip("+~").split("."))
    hides_more = path[-1] in ("client", "headers", "env") and value.lstrip("'\"").startswith("{")
    return f"{key}={MASK}" if equals and (_holds_secret(path) or hides_more) else mask_patterns(override)


def _holds_secret(path: tuple[str, ...]) -> bool:
    if path[:2] == ("client", "headers"):
        return len(path) > 2
    return bool(path) and path[0] in ("engine", "client", "mlflow") and bool(SECRET_NAME.search(path[-1]))


def _is_secret_flag(argument: str) -> bool:
    return argument.startswith("--") and "=" not in argument and bool(SECRET_FLAG.fullmatch(f"{argument} x"))


def _texts(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], str]]:
    if isinstance(value, Mapping):
        for key, each in value.items():
            yield from _texts(each, (*path, str(key)))
    elif isinstance(value, list):
        yield path, " ".join(map(str, value))
    elif isinstance(value, str):
        yield path, value


def _in_text(text: str) -> Iterator[str]:
    for credentials in URL_CREDENTIALS.findall(text):
        user, _, password = credentials.partition(":")
        header_form = b64encode(unquote(f"{user}:{password}").encode()).decode()
        yield from (password or user, unquote(password or user), header_form)
    for _, query in URL_QUERY.findall(text):
        for value in re.findall(r"=([^&]*)", query):
            yield from (value, unquote(value))
    for _, value in SECRET_FLAG.findall(text):
        yield value
