"""Masks the secrets in an override, which is read with Hydra's own parser."""

import json
import re
from dataclasses import fields
from functools import lru_cache
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from llmbench.config.masking import as_words
from llmbench.config.workload import WORKLOADS
from llmbench.core.redaction import mask_config, mask_patterns, private_texts
from llmbench.core.secrecy import CREDENTIALS_WITHOUT_SCHEME, MASK, KeyPath, is_header

WORKLOAD_KEYS = {each.name for schema in WORKLOADS.values() for each in fields(schema)}
BARE_TEXT = re.compile(r"(?!(true|false|null|inf|nan|[-+]?[\d_.e-]+)$)[\w*./:@?+-]+", re.I | re.ASCII)


@lru_cache(maxsize=1024)  # the jobs of a sweep repeat their overrides, and parsing is slow
def mask_override(override: str) -> str:
    """Masks one `key=value` of the command line, so that it still parses and only its secrets are lost."""
    key, equals, text = override.partition("=")
    path = tuple(key.lstrip("+~").split("."))
    if key.startswith("+") and path[0] == "workload" and not WORKLOAD_KEYS.issuperset(path[1:2]):
        path = ("workload", "args", *path[1:])  # a new key there is an argument of a Python workload
    try:
        (parsed,) = OverridesParser.create().parse_overrides([override])
        values = list(parsed.sweep_iterator()) if parsed.is_choice_sweep() else [parsed.value()]
    except HydraException:
        if equals and ("{" in text or is_header(path) or private_texts(text, path)):
            return f"{key}={MASK}"
        return CREDENTIALS_WITHOUT_SCHEME.sub(MASK, mask_patterns(override))
    if parsed.is_sweep_override() and not parsed.is_choice_sweep():
        return override  # a range of numbers
    values = [_plain(each, path) for each in values]
    masked = [mask_config(each, path) for each in values]
    return override if masked == values else f"{key}={','.join(map(_as_text, masked))}"


def _plain(value: Any, path: KeyPath) -> Any:
    """Hydra's parser gives quoted text as an object."""
    if isinstance(value, dict):
        return {key: _plain(each, (*path, str(key))) for key, each in value.items()}
    if isinstance(value, list):
        return [_plain(each, ()) for each in value]
    return as_words(getattr(value, "text", value), path)


def _as_text(value: Any) -> str:

    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_as_text(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_as_text, value))}]"
    if not isinstance(value, str):
        return json.dumps(value)
    return value if BARE_TEXT.fullmatch(value) else QuotedString(value, Quote.single).with_quotes()
