"""Decides which of a config's values may be a secret.

A key of llmbench's own has a known meaning, so its value is shown, but for the private parts of a URL. Under a name
that the user chose, as in `extra_body` or `engine.args`, the rule is the other way round: text is hidden unless its
name or its form shows it to be a setting. A name that nobody has listed therefore leaks nothing.
"""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

MASK = "***"
MIN_SECRET_CHARS = 6  # masking a shorter value wherever it appears would mangle ordinary text
KeyPath = tuple[str, ...]
Hide = Callable[[str, bool], str]
"""Takes a private text and whether its name or place shows it to be a credential. Returns what stands in for it."""

BODY_PLACES = {"extra_body", "extra_args", "tools"}
OPEN_PLACES = {*BODY_PLACES, "env", "env_set", "args", "command", "callbacks", "scorer"}
ADDRESS_KEYS = {"url", "metrics_urls", "tracking_uri", "ray_address"}
COMMAND_LINES = (("engine", "args"), ("engine", "command"))
# Under these keys of llmbench's own, `password` is the name of a column or of an adapter.
NAMING_KEYS = {"columns", "adapters"}
SCHEMA_KEYS = {"json_schema", "input_schema", "response_format"}
SCHEMA_WORDS = ("type", "$ref", "anyOf", "oneOf", "allOf", "enum", "const")
SECRET_NAME = re.compile(
    r"(key|token|secret|pass(word|wd)?|pwd|credentials?|auth(orization)?|cookie|^hft)$", re.I
)
SETTING_NAME = re.compile(
    r"(^|[^a-z])(algorithm|alias|arch|backend|betas|choice|conf|devices?|dir|dtype|effort|file|format|home|host|impl"
    r"|include|label|level|m|method|mode|model|name|parser|path|policy|processors?|quantization|role|runner|strategy"
    r"|target_|task|tier|tokenizer|tools|type|version)$",
    re.I,
)
# Any text may stand under these names, since it is a part of the prompt, a commit or a seed.
FREE_TEXT_NAME = re.compile(
    r"(^|[^a-z])(content|description|documents|grammar|pattern|prompt|regex|revision|seed|sequences|stop|suffix"
    r"|system|template|text|title)$",
    re.I,
)
PLAIN_WORD = re.compile(
    r"[\w.:+-]{0,5}|[A-Z]?[a-z_]{1,10}|[A-Z_]{1,10}|-?(\d{1,12}|\d*\.[\d.]+)(e-?\d+|[A-Za-z]{1,3})?"
)
PATH_OR_MODEL = re.compile(r"(?!.*[A-Za-z\d]{13})[\w.~-]*(/[\w.:-]+)+/?")
GENERATED_ID = re.compile(r"(?=[A-Za-z]{0,15}\d)[A-Za-z\d]{16}|[\da-f]{8}(-[\da-f]{4}){3}")
ENV_EXPRESSION = re.compile(r"\$\{oc\.env:\s*(\w+)\s*(?:,([^}]*))?\}")

# In the jobs of a sweep, Hydra puts a backslash before each `:`, `=` and space, so the patterns allow one.
# The first alternative matches a password with a slash in it, but not a port and path as in `host:80/a@b`.
URL_CREDENTIALS = re.compile(r"(?<=://)(?:[\w.%+-]*\\?:(?!\d+\b)[^\s'\"@/]*/[^\s'\"@]*|[^/\s'\"]+)(?=@)")
CREDENTIALS_WITHOUT_SCHEME = re.compile(r"(?<![^=\[,'\"])[\w.%+-]+\\?:[^/\s@{}]+(?=@)")
URL_PATH = re.compile(r"(://[^/\s?'\"]*)(/[^\s?'\",\]]*)")
URL_QUERY = re.compile(r"(://[^\s?'\"]*\?)([^\s'\"]+)")
QUERY_VALUE = re.compile(r"(?<!api-version)(?<!api-version\\)=([^&]*)")  # Azure's api-version is no secret
SECRET_FLAG = re.compile(
    r"((?:--[\w-]*(?:key|token|secret|password)|-hft)['\"]?[\\=, ]+['\"]?)([^\s,'\"\]]+)", re.I
)
SECRET_ASSIGNMENT = re.compile(r"(\b[A-Z\d_]*(?:KEY|TOKEN|SECRET|PASSWORD)\\?=['\"]?)([^\s,'\"\]]+)")


def hide_private(value: Any, path: KeyPath, hide: Hide) -> Any:
    """A copy of a config, or of the part at `path`, with each private text passed through `hide`."""

    def hide_unless_expression(text: str, is_credential: bool) -> str:
        return text if _is_expression(text) else hide(text, is_credential)

    if isinstance(value, Mapping):
        if is_verbatim(value, path):
            return value
        return {key: hide_private(each, (*path, str(key)), hide) for key, each in value.items()}
    if isinstance(value, list):
        if path in COMMAND_LINES:
            return list(_hide_in_words(value, path, hide))
        return [hide_private(each, path, hide) for each in value]
    if value is None or isinstance(value, bool):
        return value
    shown = _hide_in_text(str(value), path, hide_unless_expression)
    return value if shown == str(value) else shown


def hide_in_patterns(text: str, hide: Hide) -> str:
    """Hides what its position marks as secret: a URL's credentials and query, `--api-key X`, `HF_TOKEN=X`."""
    text = URL_CREDENTIALS.sub(lambda found: hide(found[0], True), text)
    text = URL_QUERY.sub(
        lambda url: url[1] + QUERY_VALUE.sub(lambda it: f"={hide(it[1], True)}", url[2]), text
    )
    for pattern in (SECRET_FLAG, SECRET_ASSIGNMENT):
        text = pattern.sub(lambda found: found[1] + hide(found[2], True), text)
    return text


def is_open(path: KeyPath) -> bool:
    """Whether the user chose the names at this place."""
    return is_header(path) or not OPEN_PLACES.isdisjoint(path)


def is_header(path: KeyPath) -> bool:
    return any(name.lower().endswith("headers") for name in path)


def is_address(path: KeyPath) -> bool:
    return not ADDRESS_KEYS.isdisjoint(path)


def is_local_path(text: str) -> bool:
    return text.startswith(("/", "./")) and os.access(text.replace("\0", ""), os.F_OK)


def is_verbatim(value: Mapping[Any, Any], path: KeyPath) -> bool:
    """A JSON schema is a part of the prompt, and a bias is only numbers."""
    fields = value.get("properties")
    is_schema = isinstance(fields, Mapping) and all(
        isinstance(each, Mapping) and any(map(each.__contains__, SCHEMA_WORDS)) for each in fields.values()
    )
    return path[-1:] == ("logit_bias",) or (is_schema and (bool(fields) or value.get("type") == "object"))


def _hide_in_text(text: str, path: KeyPath, hide: Hide) -> str:
    name = path[-1] if path else ""
    if not SCHEMA_KEYS.isdisjoint(path) or not (NAMING_KEYS.isdisjoint(path) or is_open(path)):
        return hide_in_patterns(text, hide)
    is_short_field = len(text) < MIN_SECRET_CHARS and text != MASK and not BODY_PLACES.isdisjoint(path)
    is_credential = bool(SECRET_NAME.search(name)) and not is_short_field
    if is_credential or is_header(path):
        return hide(text, is_credential)
    if not is_open(path):
        if is_address(path):
            text = CREDENTIALS_WITHOUT_SCHEME.sub(lambda found: hide(found[0], True), text)
            text = _hide_in_url_path(text, hide, lambda part: part == MASK or GENERATED_ID.search(part))
        return hide_in_patterns(text, hide)
    if re.fullmatch(r"\w[\w+.-]*\\?://\S+", text):
        return hide_in_patterns(_hide_in_url_path(text, hide, lambda part: not _is_plain(part)), hide)
    with suppress(ValueError, RecursionError):
        if text[:1] in "{[":  # a flag's value may be JSON
            inner = hide_private(parsed := json.loads(text), (*path, ""), hide)
            return text if inner == parsed else json.dumps(inner)
    return hide_in_patterns(text, hide) if text != MASK and _is_setting(name, text) else hide(text, False)


def _is_setting(name: str, text: str) -> bool:
    return bool(
        FREE_TEXT_NAME.search(name)
        or (SETTING_NAME.search(name) and ("/" in text or not GENERATED_ID.search(text)))
        or PATH_OR_MODEL.fullmatch(text)
        or is_local_path(text)
        or all(map(_is_plain, text.split(",")))
    )


def _hide_in_url_path(text: str, hide: Hide, is_private: Callable[[str], object]) -> str:
    def in_path(url: re.Match[str]) -> str:
        return url[1] + "/".join(
            hide(part, False) if is_private(part) else part for part in url[2].split("/")
        )

    return URL_PATH.sub(in_path, text)


def _hide_in_words(words: list[Any], path: KeyPath, hide: Hide) -> Iterator[Any]:
    """In a command line, a value's name is the flag before it, or what precedes its `=`."""
    flag = "" if path[-1] == "args" else "path"  # a command begins with its program
    for word in words:
        if named := re.fullmatch(r"(-{0,2}[A-Za-z_][\w.-]*)(\\?=)(?!=*$)(.*)", str(word), re.DOTALL):
            name, equals, value = named.groups()
            if name.startswith("-") or not SECRET_NAME.search(flag):
                yield name + equals + hide_private(value, (*path, name.lstrip("-")), hide)
                continue
        if re.fullmatch(r"--?[A-Za-z][\w.-]*", str(word)):
            flag = word.lstrip("-")
            yield word
        else:
            yield hide_private(word, (*path, flag), hide)
            flag = "" if flag == "path" else flag


def _is_plain(word: str) -> bool:
    """A number, or a word that is too short and too ordinary to be a credential."""
    return bool(PLAIN_WORD.fullmatch(word)) and not re.search("secret|passw", word, re.I)


def _is_expression(text: str) -> bool:
    """Whether all that is private in the text is still in the environment."""
    rest = ENV_EXPRESSION.sub(lambda found: f" {found[2] or ''} ", text)
    words = re.findall(r"[^\s:/'\"]+", rest.replace("${oc.decode:", "").rstrip("} "))
    return rest != text and all(map(_is_plain, words))
