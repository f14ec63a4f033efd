"""What the columns of a file mean, by their usual names or by `workload.columns`."""

from llmbench.config.rules import require_choice
from llmbench.config.workload import RecordingConfig
from llmbench.core.errors import UserError
from llmbench.workloads.files import RowFile, plain_name
from llmbench.workloads.nested import split_path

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
    "messages": "messages conversations conversation turns",
    "answer": "answer response completion output",
    "system": "system systemprompt",
    "images": "images image imageurl imageurls imagepath imagepaths",
    "body": "body requestbody request",
    "endpoint": "endpoint url path route",
    "query": "query",
    "documents": "documents passages",
    "step": "step stepid id",
    "after": "after dependson",
    "status": "status statuscode httpstatus",
    "ttft_ms": "ttftms",
    "e2el_ms": "e2elms latencyms durationms",
    "session": "sessionid conversationid",
    "think_s": "thinks thinktimes",
}


def roles_for(workload: RecordingConfig, names: str) -> Roles:
    roles = {role: _ROLES[role].split() for role in names.split()}
    for role, column in workload.columns.items():
        require_choice("workload.columns", role, roles)
        roles[role] = [plain_name(column)]
    return roles


def known_names(roles: Roles, workload: RecordingConfig) -> set[str]:
    """The plain names of the fields that are read. A path into nested JSON counts by its first step."""
    outer = {plain_name(step) for column in workload.columns.values() for step in split_path(column)[:1]}
    return {name for names in roles.values() for name in names} | outer


def find_columns(file: RowFile, roles: Roles, workload: RecordingConfig) -> dict[str, str]:
    """The plain name of the column for each role that the file has."""
    for role, column in workload.columns.items():
        if plain_name(column) not in map(plain_name, file.fields) and not file.add_path(column):
            raise UserError(f"workload.columns.{role} is {column!r}, and {describe_fields(file)}")
    present = [plain_name(field) for field in file.fields]
    columns = {role: name for role, names in roles.items() for name in reversed(names) if name in present}
    for name in columns.values():
        if file.container == "csv" and present.count(name) > 1:
            raise UserError(f"{file.path}, line {file.header_line}: two columns are named {name}. Rename one")
    if columns.get("time") == "time" and "date" in present and "time" not in workload.columns:
        columns["date"] = "date"
    return columns


def describe_fields(file: RowFile) -> str:
    return f"{file.path} has only {', '.join(file.fields[:30])[:500]}"
