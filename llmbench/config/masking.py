"""Configs as they are saved: without their secrets, but still telling variants apart."""

import hashlib
import json
import shlex
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from llmbench.core.redaction import (
    Secrets,
    environment_secrets,
    leaves,
    mask_config,
    private_texts,
    takes_secrets,
)
from llmbench.core.secrecy import (
    COMMAND_LINES,
    ENV_EXPRESSION,
    MASK,
    KeyPath,
    hide_private,
    is_verbatim,
)

MASKED_KEY = "masked"
"""In a saved config, this maps the dotted key of each value that is not saved as it was used to its fingerprint."""


def config_to_save(config: Mapping[str, Any], written: Mapping[str, Any]) -> dict[str, Any]:
    """Masks what is private, and keeps a private value that came from the environment as its expression.

    `written` is the config before its `${...}` expressions were resolved.
    """
    from_environment, fingerprints = Secrets.of(environment_secrets(written)), {}

    def saved(value: Any, expression: Any, path: KeyPath) -> Any:
        if isinstance(value, Mapping) and not is_verbatim(value, path) and not isinstance(expression, str):
            own = expression if isinstance(expression, Mapping) else {}
            return {key: saved(each, own.get(key), (*path, str(key))) for key, each in value.items()}
        # The number of replicas must still be readable, so a list of addresses stays a list.
        changes_shape = isinstance(value, list) != isinstance(expression, list) and path[-1] == "url"
        if takes_secrets(path) and ENV_EXPRESSION.search(str(expression)) and not changes_shape:
            shown = mask_config(as_words(expression, path), path)
        else:
            shown = mask_config(value, path)
            shown = from_environment.mask_within(shown) if takes_secrets(path) else shown
        if shown != value and not isinstance(value, tuple):
            fingerprints[".".join(path)] = _fingerprint(value, path)
        return shown

    masked: dict[str, Any] = saved(config, written, ())
    return masked | ({MASKED_KEY: fingerprints} if fingerprints else {})


def environment_part(written: Mapping[Any, Any]) -> dict[str, Any]:
    """The keys of an unresolved config whose values read environment variables."""
    return {
        key: environment_part(value) if isinstance(value, Mapping) else value
        for key, value in written.items()
        if ENV_EXPRESSION.search(str(value))
    }


def _fingerprint(value: Any, path: KeyPath) -> str | None:
    """Tells two masked settings apart. A known credential is left out of it: a new key is no new setting, and a
    weak password could be guessed from its hash."""
    rest = hide_private(value, path, lambda text, is_credential: MASK if is_credential else text)
    return None if rest == MASK else _short_hash(json.dumps(rest, default=str))


@lru_cache(maxsize=1024)
def _short_hash(text: str) -> str:
    """It is slow to compute, and so short that many guesses fit it equally well."""
    return hashlib.pbkdf2_hmac("sha256", text.encode(errors="replace"), b"llmbench", 20_000).hex()[:5]


def comparable(saved: Mapping[str, Any], beside: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """A saved config in which each masked value ends in its fingerprint, as in `***#3fa9c`.

    A config that an earlier release saved is first masked by today's rule. It has no fingerprint of what it had masked
    itself, so with `beside`, only the fingerprints that both configs have are used.
    """
    saved, beside = (
        each if MASKED_KEY in each else config_to_save(each, {}) for each in (saved, beside or saved)
    )
    fingerprints = {
        key: each for key, each in saved.get(MASKED_KEY, {}).items() if key in beside.get(MASKED_KEY, {})
    }

    def marked(value: Any, path: KeyPath) -> Any:
        if fingerprint := fingerprints.get(".".join(path)):
            return f"{value}#{fingerprint}"
        if isinstance(value, Mapping):
            return {key: marked(each, (*path, str(key))) for key, each in value.items()}
        return value

    return {key: marked(value, (key,)) for key, value in saved.items() if key != MASKED_KEY}


def masked_keys(config: Mapping[str, Any]) -> list[str]:
    """The dotted keys of a saved config that have lost a secret to masking."""
    return [
        ".".join(path)
        for path, value in leaves(config)
        if any(MASK in each for each in private_texts(value, path))
    ]


def as_words(value: Any, path: KeyPath) -> Any:
    """A command line may be written as one text."""
    if isinstance(value, str) and path in COMMAND_LINES:
        with suppress(ValueError):
            words = shlex.split(value)
            return value if len(words) == 1 and ENV_EXPRESSION.search(value) else words
    return value
