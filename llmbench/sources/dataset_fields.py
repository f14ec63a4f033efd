"""What the fields of a data set's row say, other than its messages."""

from string import ascii_uppercase
from typing import Any

from msgspec.structs import replace

from llmbench.config.sampling import merge_fields
from llmbench.config.workload import DatasetConfig
from llmbench.core.plan import Turn
from llmbench.endpoints import ENDPOINTS
from llmbench.sources.columns import NamedRow
from llmbench.sources.files import FieldError, plain_name
from llmbench.sources.ledger import UnusableRowError
from llmbench.sources.logged import CAP_FIELDS
from llmbench.sources.messages import (
    read_messages,
)
from llmbench.sources.nested import Row, parse_cell
from llmbench.sources.opening import MMLU_FIELDS
from llmbench.sources.requests import (
    ROW_KEYS,
    checked_sampling,
    endpoint_named,
    sampling_of_body,
    sampling_of_cell,
    text_turn,
)

SAMPLING_FIELDS = {plain_name(key): key for key in ROW_KEYS}
BODY_FIELDS = {
    plain_name(name): name
    for name in ("response_format", "reasoning_effort", "parallel_tool_calls", "chat_template_kwargs")
}
FAILED_STATUSES = ("error", "failed", "failure", "timeout")
ONE_ANSWER = "must be 1: each request is measured as one answer"
CHOICE_INSTRUCTION = "Answer with the letter of the correct choice."


def row_endpoint(row: NamedRow, body: Row | None, workload: DatasetConfig) -> str | None:
    """The row's endpoint.

    A `url` may also be the source of the row's text, so it counts only if it is an API's path.
    """
    named = row.label("endpoint")
    if named and body is None and row.names["endpoint"] != "endpoint" and "/v1/" not in named:
        named = None
    if named and (endpoint := endpoint_named(named)):
        return endpoint
    if named and (body is not None or named.startswith("/v1/")):
        raise UnusableRowError(f"go to {named.partition('?')[0][:60]}, which llmbench doesn't send to")
    if body is None:
        is_ranking = {"query", "documents"} <= row.names.keys() and not {"prompt", "messages"} & {*row.names}
        return "rerank" if is_ranking and workload.endpoint in (None, "rerank") else None
    for name, endpoint in (("messages", "chat"), ("prompt", "completions"), ("documents", "rerank")):
        if name in body:
            return endpoint
    if workload.endpoint not in ("responses", "embeddings"):
        problem = (
            "doesn't show its API. Give the row a `url`, or set workload.endpoint to responses or embeddings"
        )
        raise FieldError(row.names["body"], problem)
    return workload.endpoint


def has_failed(row: NamedRow, generates: bool) -> bool:
    status = (row.label("status") or "").lower()
    is_refused = len(status) == 3 and status.isdecimal() and status >= "400"
    return is_refused or status in FAILED_STATUSES or (generates and row.get("output_len") == 0)


def body_turn(row: NamedRow, body: Row, endpoint: str) -> tuple[Turn, str | None]:
    """The turn and the model of a request body. Fields that llmbench doesn't know are sent unchanged."""
    caps = NamedRow(
        {name: parse_cell(body.get(name)) for name in CAP_FIELDS}, {name: name for name in CAP_FIELDS}
    )
    # llama.cpp takes -1 for no limit.
    body = body | {name: caps.number(name, -1, 2**63, whole=True) for name in CAP_FIELDS if name in body}
    try:
        asked = ENDPOINTS[endpoint].read_request(body)
        if isinstance(asked.prompt, list) and endpoint == "chat":
            asked.prompt = read_messages(row.names["body"], asked.prompt)
    except ValueError as error:
        raise FieldError(row.names["body"], str(error)) from None
    sampling, problems = sampling_of_body(asked.rest)
    for name, problem in (problems if str(body.get("n") or 1) == "1" else {"n": ONE_ANSWER}).items():
        raise FieldError(name, problem)
    if (turn := text_turn(endpoint, asked, sampling)) is None:
        raise UnusableRowError("don't hold their whole prompt as text")
    is_batch_file = "customid" in row.cells
    stream = False if body.get("stream") is False and not is_batch_file else None
    return replace(turn, stream=stream, verbatim=True), None if is_batch_file else asked.model


def batch_inputs(row: NamedRow, endpoint: str | None) -> tuple[str, ...] | None:
    """The documents to rank, or several texts to embed."""
    role = {"rerank": "documents", "embeddings": "prompt"}.get(endpoint or "")
    texts = parse_cell(row.get(role or ""))
    if isinstance(texts, list) and texts and all(isinstance(each, str) for each in texts):
        return tuple(texts)
    if role == "documents" and {"documents", "endpoint"} & {*row.names}:
        raise FieldError(row.names.get(role, role), "must be a list of texts to rank")
    return None


def prompt_text(row: NamedRow) -> str:
    name = row.names.get("prompt") or row.names.get("query", "prompt")
    prompt = row.cells.get(name)
    if not isinstance(prompt, str) or not prompt.strip():
        raise FieldError(name, "must be a text" if prompt else "has no value")
    parts = [str(row.cells[part]) for part in ("input", "context") if part in row.cells]
    return (
        "\n\n".join([prompt, *parts]) if name == "instruction" else prompt
    )  # Alpaca's and Dolly's two parts


def add_choices(row: NamedRow) -> str | None:
    """Puts the choices of a multiple-choice question, as MMLU has them, into its prompt. Returns the right letter."""
    lettered = [row.cells.get(letter.lower()) for letter in MMLU_FIELDS[1:-1]]
    choices = lettered if any(lettered) and lettered.count(None) < 2 else parse_cell(row.get("choices"))
    if row.names.get("prompt") != "question" or not isinstance(choices, list) or not 1 < len(choices) <= 26:
        return None
    if any(isinstance(each, dict | list) for each in choices):  # a logged reply's choices
        return None
    lines = (
        f"{letter}. {'' if each is None else each}"
        for letter, each in zip(ascii_uppercase, choices, strict=False)
    )
    row.cells["question"] = "\n".join([prompt_text(row), *lines, CHOICE_INSTRUCTION])
    row.names.setdefault("category", "subject")
    right = row.label("reference") or row.label("answer")
    row.names.pop("answer", None)
    return ascii_uppercase[int(right)] if right and right in map(str, range(len(choices))) else right


def final_answer(row: NamedRow) -> str | None:
    """GSM8K's worked answers end in a line such as `#### 72`."""
    last_line = (recorded_answer(row) or "").rstrip().rpartition("\n")[2]
    return last_line if last_line.startswith("#### ") and last_line[-1].isdigit() else None


def recorded_answer(row: NamedRow) -> str | None:
    return answer if isinstance(answer := row.get("answer"), str) else None


def earlier_steps(row: NamedRow) -> list[str] | None:
    if (given := row.get("after")) is None:
        return None
    names = (
        parsed if isinstance(parsed := parse_cell(given), list) else str(given).replace(";", ",").split(",")
    )
    return [str(each).strip() for each in names]


def row_sampling(row: NamedRow) -> dict[str, Any]:
    if str(row.cells.get("n", 1)) != "1":
        raise FieldError("n", ONE_ANSWER)
    nested = parse_cell(row.cells.get("sampling", {}))
    if not isinstance(nested, dict):
        raise FieldError("sampling", "must be an object")
    values: dict[str, Any] = {}
    given = [
        (name, SAMPLING_FIELDS[name], cell) for name, cell in row.cells.items() if name in SAMPLING_FIELDS
    ]
    given += [("sampling", key, value) for key, value in nested.items() if value is not None]
    for name, key, cell in given:
        try:
            values |= checked_sampling({key: sampling_of_cell(key, cell)})
        except ValueError as error:
            raise FieldError(name, str(error)) from None
    extras = {BODY_FIELDS[name]: parse_cell(cell) for name, cell in row.cells.items() if name in BODY_FIELDS}
    return merge_fields(values, {"extra_body": extras}) if extras else values
