"""Explains a refused request, and suggests the override that would help."""

import re
from collections.abc import Iterable

from llmbench.endpoints import ENDPOINTS, error_message
from llmbench.endpoints.reply import MAX_MESSAGE_CHARS

REFUSAL_WORDS = re.compile(
    r"unsupported|n.t support|unknown|unrecogni|unexpected|not (permitted|allowed|enabled)|deprecated", re.I
)
KEY_HINT = "If the server needs a key, name the variable that holds it in engine.api_key_env"
KEY_WORDS = re.compile(r"api[ _-]?key|authentication", re.I)
CHAT_ONLY_WORDS = re.compile(r"chat[ /_](model|completion)", re.I)
# Gemini does not say which penalty it refuses.
ANY_PENALTY_WORDS = re.compile(r"(?<![\w ])penalty is not", re.I)
UNPARSED_ANSWER_WORDS = re.compile(r"Failed to parse input at pos|output that does not match the expected")


def explain_refusal(endpoint: str, status: int, body: bytes, optional_fields: Iterable[str]) -> str:
    """The server's own words, followed by the override that would help, if there is one."""
    text = body[: 2 * MAX_MESSAGE_CHARS].decode(errors="replace")
    advice = _advice(endpoint, status, text, optional_fields)
    return f"HTTP {status}: {error_message(body)}" + (f" ({advice})" if advice else "")


def _advice(endpoint: str, status: int, text: str, optional_fields: Iterable[str]) -> str | None:
    is_missing = status in (404, 405, 501) and not re.search(r"model\b.*(not exist|not found)", text, re.I)
    may_be_chat_only = is_missing or (status < 500 and CHAT_ONLY_WORDS.search(text))
    if ENDPOINTS[endpoint].takes == "text" and may_be_chat_only:
        return "If the server has only the chat API, set workload.endpoint=chat"
    if status == 500 and UNPARSED_ANSWER_WORDS.search(text):
        return (
            "llama.cpp could not parse its own answer, as happens when that is not valid UTF-8. If the prompts "
            "are random tokens, set workload.text=spec_bench"
        )
    if status in (401, 403) or KEY_WORDS.search(text):
        return KEY_HINT
    if not (named := refused_fields(endpoint, status, text, optional_fields)):
        return None
    return f"If the server does not take that field, add it to sampling.omit=[{','.join(named)}]"


def refused_fields(endpoint: str, status: int, text: str, optional_fields: Iterable[str]) -> list[str]:
    """The fields that a refusal names."""
    if status not in (400, 422):
        return []
    # FastAPI's errors repeat the request, which names every field.
    text = re.split(r"""["']input["']: ?\{""", text)[0]
    # An error about a prompt that is too long also names `max_tokens`, and omitting that field would not help.
    excluded = () if REFUSAL_WORDS.search(text) else ENDPOINTS[endpoint].cap_fields
    return [name for name in optional_fields if name not in excluded and _is_named(name, text)]


def _is_named(field: str, text: str) -> bool:
    is_any_penalty = field.endswith("_penalty") and ANY_PENALTY_WORDS.search(text)
    return bool(is_any_penalty or re.search(rf"\b{re.escape(field)}\b", text, re.I))
