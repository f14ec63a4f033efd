"""What the columns of a file mean, by their usual names or by `workload.columns`."""

import re
from dataclasses import dataclass
from typing import Any

from llmbench.config.rules import require_choice
from llmbench.config.workload import MAX_SPAN_S, RecordingConfig
from llmbench.core.errors import UserError
from llmbench.sources.files import FieldError, RowFile, plain_name
from llmbench.sources.nested import Row

Roles = dict[str, list[str]]
"""The plain names that a column may have for each role, with the preferred name first."""

_TIME_NAMES = (
    "timestamp arrivaltime arrivedat arrival requesttime starttime createdat datetime time offset ts at t"
)
_UNIT_SUFFIXES = {
    "s": "s sec secs seconds",
    "ms": "ms msec millis milliseconds",
    "us": "us µs μs usec micros microseconds",
    "ns": "ns nanos nanoseconds",
}
UNIT_IN_NAME = {
    name + suffix: unit
    for name in _TIME_NAMES.split()
    if name not in ("t", "ts")  # "ts" is no "t in seconds"
    for unit, suffixes in _UNIT_SUFFIXES.items()
    for suffix in suffixes.split()
} | {"tsms": "ms", "tsus": "us", "tsns": "ns", "tms": "ms"}

PROMPT_ROLES = {"prompt", "messages", "body"}
_ROLES = {
    "time": " ".join([*UNIT_IN_NAME, _TIME_NAMES, "date created"]),
    "input_len": "inputlength inputlen inputtokens contexttokens requesttokens prompttokens promptlen "
    "promptlength numprefilltokens numinputtokens numprompttokens inputtokenscount prompttokenscount isl",
    "output_len": "outputlength outputlen outputtokens generatedtokens responsetokens completiontokens "
    "numdecodetokens numoutputtokens outputtokenscount expectedoutputlen responselength osl",
    "max_tokens": "maxtokens maxcompletiontokens maxnewtokens",
    "hash_ids": "hashids",
    "category": "category",
    "adapter": "adapter lora loraname",
    "prompt": "prompt text textinput question instruction input",
    "messages": "messages conversations conversation turns traj",
    "answer": "answer response completion output",
    "system": "system systemprompt",
    "images": "images image imageurl imageurls imagepath imagepaths",
    "body": "body requestbody request payload",
    "endpoint": "endpoint url path route",
    "query": "query",
    "documents": "documents passages",
    "step": "step stepid id",
    "after": "after dependson",
    "status": "status statuscode httpstatus",
    "ttft_ms": "ttftms",
    "e2el_ms": "e2elms latencyms durationms",
    "session": "sessionid conversationid",
    "think_s": "thinks thinktimes pregap",
    "delay_ms": "delayms delay",
    "reference": "reference",
    "choices": "choices",
}
ROLES = {role: names.split() for role, names in _ROLES.items()}


@dataclass
class NamedRow:
    """A row whose cells are found by their roles. A bad cell raises FieldError."""

    cells: Row
    names: dict[str, str]
    """The name of the row's field for each role."""

    def get(self, role: str) -> Any:
        return self.cells.get(self.names[role]) if role in self.names else None

    def label(self, role: str) -> str | None:
        return label(self.get(role))

    def number(self, role: str, low: int, high: int, *, whole: bool = False) -> Any:
        if (number := self.get(role)) is None:
            return None
        if type(number) not in (int, float) or not low <= number <= high or (whole and number % 1):
            problem = f"{str(number)[:60]!r} is not a {'whole ' * whole}number in [{low}, {high:,}]"
            raise FieldError(self.names[role], problem)
        return int(number) if whole else float(number)

    def pause_s(self) -> float:
        return float(
            self.number("think_s", 0, MAX_SPAN_S)
            or (self.number("delay_ms", 0, MAX_SPAN_S * 1000) or 0) / 1e3
        )


def label(cell: Any) -> str | None:
    return None if cell is None else str(cell).strip() or None


def block_ids(name: str, cell: Any) -> list[Any]:
    if cell is None or isinstance(cell, str):
        return re.findall(r"[-\w]+", cell or "")
    if not isinstance(cell, list) or not {*map(type, cell)} <= {int, str, float}:
        raise FieldError(name, "must be a list of ids")
    return cell


def roles_for(workload: RecordingConfig, names: str) -> Roles:
    roles = {role: ROLES[role] for role in names.split()}
    for role, column in workload.columns.items():
        require_choice("workload.columns", role, roles)
        roles[role] = [plain_name(column)]
    # A user who names the prompts' column means that one, whatever other kinds of prompt the file has.
    others = PROMPT_ROLES - workload.columns.keys() if PROMPT_ROLES & workload.columns.keys() else ()
    return {role: names for role, names in roles.items() if role not in others}


def find_columns(file: RowFile, roles: Roles, workload: RecordingConfig) -> dict[str, str]:
    """The plain name of the column for each role that the file has."""
    for role, column in workload.columns.items():
        if plain_name(column) not in map(plain_name, file.fields) and not file.add_path(column):
            raise UserError(f"workload.columns.{role} is {column!r}, and {file.describe()}")
    present = [plain_name(field) for field in file.fields]
    columns = {role: name for role, names in roles.items() for name in reversed(names) if name in present}
    for name in columns.values():
        if file.container == "csv" and present.count(name) > 1:
            raise UserError(f"{file.path}, line {file.header_line}: two columns are named {name}. Rename one")
    if columns.get("time") == "time" and "date" in present and "time" not in workload.columns:
        columns["date"] = "date"
    return columns
