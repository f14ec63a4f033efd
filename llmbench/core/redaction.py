"""Keeps secrets out of files, the terminal and MLflow. `secrecy` decides what may be one."""

import hashlib
import json
import os
import re
from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, unquote

from llmbench.core.secrecy import (
    ENV_EXPRESSION,
    MASK,
    MIN_SECRET_CHARS,
    SECRET_NAME,
    KeyPath,
    hide_in_patterns,
    hide_private,
    is_address,
    is_header,
    is_local_path,
    is_open,
    is_verbatim,
)

LEFT_OUT = "(see the saved run for the server's words)"
SECRET_VARIABLES = (
    "MLFLOW_TRACKING_PASSWORD",
    "MLFLOW_TRACKING_TOKEN",
    "HF_TOKEN",
    "VLLM_API_KEY",
    "LLAMA_API_KEY",
)
_SALT = os.urandom(16)  # never written, so nobody can test a guess against a stand-in


@dataclass(frozen=True)
class Secrets:
    """Masks known values in text that may echo them, such as a server's error or log."""

    values: tuple[str, ...] = field(default=(), repr=False)

    @classmethod
    def of_config(
        cls, config: Mapping[str, Any], written: Mapping[str, Any] | None = None, more: Iterable[str] = ()
    ) -> "Secrets":
        """`written` is the config before its `${...}` expressions were resolved."""
        variables = [config["engine"].get("api_key_env") or "", *SECRET_VARIABLES]
        found = [os.environ.get(name, "").strip() for name in variables]
        found += private_texts(os.environ.get("MLFLOW_TRACKING_URI", ""), ("tracking_uri",))
        found += [*more, *private_texts(config), *environment_secrets(written or {})]
        # A header may repeat the model's name, as a router's does, and that name is no secret.
        return cls.of({part for text in found for part in echoes_of(text)} - {config["engine"].get("model")})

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

    def mask_within(self, value: Any) -> Any:
        """Masks whole values in every text of a structure."""
        if isinstance(value, Mapping):
            return {self.mask_within(key): self.mask_within(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self.mask_within(each) for each in value]
        for secret in self.values if isinstance(value, str) else ():
            value = value.replace(secret, MASK)
        return value


# The messages that earlier releases saved have no marks, and a server's words follow one of these.
UNMARKED_WORDS = re.compile(
    r"(failed, mostly with: |stopped answering \(|baseline failed \(|The engine ended with .*?\. )([^«]+)\Z",
    re.DOTALL,
)


def quoted(text: object) -> str:
    """Marks a server's words in a message. They can repeat a prompt, so they are kept out of what is published."""
    return f"«{str(text).replace('«', '<').replace('»', '>')}»"


def without_quotes(text: str) -> str:
    """An HTTP status is kept. A message that was cut to length may end inside the quotation."""
    text = UNMARKED_WORDS.sub(lambda found: found[1] + quoted(found[2]), text)
    return re.sub(r"«(HTTP \d{3})?[^»]*»?", lambda found: f"{found[1] or ''} {LEFT_OUT}".lstrip(), text)


def echoes_of(text: str) -> set[str]:
    """The text, and what a server may echo of it: the token after `Bearer`, a cookie's value, a URL's password."""
    user, colon, password = text.partition(":")
    parts = {text, re.sub(r"^\w+ (?=\S+$)", "", text), password, *re.findall(r"=([^;=\s]+)", text)}
    parts.update(private_texts(text))
    basic = b64encode(unquote(f"{user}:{password}").encode(errors="replace")).decode()
    return parts | set(map(unquote, parts)) | ({basic} if colon or len(user) >= MIN_SECRET_CHARS else set())


def private_texts(value: Any, path: KeyPath = ()) -> list[str]:
    found: list[str] = []

    def note(text: str, _is_credential: bool) -> str:
        found.append(text)
        return MASK

    hide_private(value, path, note)
    return found


def mask_patterns(text: str) -> str:
    return hide_in_patterns(text, lambda *_: MASK)


def mask_config(value: Any, path: KeyPath = ()) -> Any:
    return hide_private(value, path, lambda *_: MASK)


def body_without_secrets(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A request's fields other than its prompt, fit to be saved and replayed.

    Credentials are removed. Any other private text, such as a user's id, is replaced by a stand-in that is the same
    for equal texts, so that a replay is routed and cached as the original was.
    """

    def stand_in(text: str, _is_credential: bool) -> str:
        digest = hashlib.blake2b(text.encode(errors="replace"), key=_SALT, digest_size=6).hexdigest()
        return text if re.fullmatch(rf"{re.escape(MASK)}[\da-f]{{12}}", text) else MASK + digest

    def without_credentials(value: Any, masked: Any) -> Any:
        if isinstance(value, list):
            return list(map(without_credentials, value, masked))
        if not isinstance(value, Mapping):
            return masked
        return {
            name: without_credentials(value[name], masked[name])
            for name in value
            if masked[name] == value[name]
            or not (is_header((name,)) or (isinstance(value[name], str) and SECRET_NAME.search(name)))
        }

    kept: dict[str, Any] = without_credentials(fields, hide_private(fields, ("extra_body",), stand_in))
    return kept


def takes_secrets(path: KeyPath) -> bool:
    """Elsewhere a value from the environment is a setting, such as a model's name, a tag or a rate."""
    return is_open(path) or is_address(path) or path[-1] == "stop" or bool(SECRET_NAME.search(path[-1]))


def environment_secrets(written: Mapping[str, Any]) -> Iterator[str]:
    """The values that a config takes from the environment where a secret can be.

    Of a whole address, only the parts that are private in any URL count. A host's or a folder's name is no secret.
    """
    for path, expression in leaves(written):
        for name, _ in ENV_EXPRESSION.findall(str(expression)) if takes_secrets(path) else ():
            value = os.environ.get(name, "").strip()
            is_host = re.search(rf"(//|@)\$\{{oc\.env:{name}\b[^}}]*\}}(?![^/]*@)", str(expression))
            if not (is_host or is_local_path(value) or ("://" in value and not is_open(path))):
                yield value


def leaves(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    if isinstance(value, Mapping) and not is_verbatim(value, path):
        for key, each in value.items():
            yield from leaves(each, (*path, str(key)))
    else:
        yield path, value
