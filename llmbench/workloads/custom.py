"""Conversations that a user's Python code makes. They are written to a file, so that the file readers check them."""

import hashlib
import pkgutil
import re
import sys
from collections.abc import Iterable
from dataclasses import fields
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
from msgspec.structs import replace

from llmbench.config.workload import MAX_REQUESTS, DatasetConfig, PythonConfig, TraceConfig
from llmbench.core.errors import UserError
from llmbench.core.plan import Conversation, Lane, Plan, Source
from llmbench.sources.saved import write_trace
from llmbench.workloads.arrivals import AUTO_CONCURRENCY
from llmbench.workloads.replay import load_file

NAME = "conversations from Python"


def save_conversations(items: Iterable[Any], folder: Path) -> list[str]:
    """Saves conversations in a file that is named by its content, and returns the overrides that replay it.

    An item is a text, a list of chat messages, a data set's row as a dict, or a `Conversation`.
    """
    with TemporaryDirectory() as scratch:
        draft = Path(scratch) / "conversations.jsonl"
        workload = _write(items, draft)
        content = draft.read_bytes()
    path = folder.resolve() / f"{hashlib.sha256(content).hexdigest()[:16]}.jsonl"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}") from None
    quoted = str(path).replace("'", r"\'")
    return [f"workload={workload}", f"workload.path='{quoted}'"]


def load_custom(workload: PythonConfig, seed: int) -> Plan:
    target = str(workload._target_)
    with TemporaryDirectory() as scratch:
        path = Path(scratch) / "conversations.jsonl"
        is_trace = _write(_call(target, workload.args), path) == TraceConfig.name
        try:
            loaded = load_file(_reading(TraceConfig if is_trace else DatasetConfig, workload, path), seed)
        except UserError as error:
            line = re.compile(rf"{re.escape(str(path))}, line (\d+)")
            message = line.sub(lambda found: f"{target}, item {int(found[1]) - 1 - is_trace}", str(error))
            raise UserError(message.replace(str(path), target)) from None
    assert isinstance(loaded, Plan | Lane)
    plan = loaded if isinstance(loaded, Plan) else Plan.of(loaded)
    notes = tuple(note for note in plan.source.notes if NAME not in note)
    source = replace(plan.source, name=target, format="python", location=None, notes=notes)
    return plan.map_lanes(lambda lane: replace(lane, source=source))


def _call(target: str, arguments: dict[str, Any]) -> list[Any]:
    here = str(Path.cwd())
    sys.path.insert(0, here)  # an installed command does not look there by itself
    try:
        return list(islice(_iterable(pkgutil.resolve_name(target)(**arguments)), MAX_REQUESTS + 1))
    except UserError:
        raise
    except Exception as error:  # the user's code can raise anything
        raise UserError(f"workload._target_={target} failed with {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(here)


def _iterable(items: Any) -> Iterable[Any]:
    if hasattr(items, "to_dict") and hasattr(items, "columns"):  # a data frame yields only its column names
        return list(items.to_dict("records"))
    if isinstance(items, str | dict) or not isinstance(items, Iterable):
        raise UserError(
            f"Conversations must come in a list or from a generator, not as one {type(items).__name__}"
        )
    return items


def _write(items: Iterable[Any], path: Path) -> str:
    """Writes the items, and returns the name of the workload that can read the file."""
    listed = list(islice(_iterable(items), MAX_REQUESTS + 1))
    if not 0 < len(listed) <= MAX_REQUESTS:
        raise UserError(f"There must be 1 to {MAX_REQUESTS:,} conversations")
    if not all(isinstance(each, Conversation) for each in listed):
        path.write_bytes(b"".join(_row(index, each) for index, each in enumerate(listed)))
        return DatasetConfig.name
    has_times = bool(listed[0].turns) and listed[0].turns[0].at_s is not None
    try:
        write_trace(
            Plan.of(Lane(tuple(listed), Source(NAME, "python"), 0, None if has_times else AUTO_CONCURRENCY)),
            path,
        )
    except TypeError as error:
        raise UserError(f"A Conversation holds a value that JSON can't: {error}") from None
    return TraceConfig.name


def _row(index: int, item: Any) -> bytes:
    if not item or not isinstance(item, str | list | tuple | dict):
        raise UserError(
            f"Conversation {index} is {str(item)[:60]!r}. Each must be a text, a list of messages or a dict, "
            "or else all must be Conversation objects"
        )
    row = item if isinstance(item, dict) else {"prompt" if isinstance(item, str) else "messages": item}
    try:
        return msgspec.json.encode(row, enc_hook=lambda number: number.tolist()) + b"\n"  # NumPy's values
    except (TypeError, AttributeError) as error:
        raise UserError(f"Conversation {index} holds a value that JSON can't: {error}") from None


def _reading(
    schema: type[TraceConfig | DatasetConfig], workload: PythonConfig, path: Path
) -> TraceConfig | DatasetConfig:
    """The config of the workload that reads the file, with the keys that the user gave `workload=python`."""
    values = {
        each.name: getattr(workload, each.name) for each in fields(DatasetConfig) if each.name != "name"
    }
    known = {each.name for each in fields(schema)}
    for key in values.keys() - known:
        if values[key] != getattr(DatasetConfig, key):
            raise UserError(f"workload.{key} has no effect on Conversation objects, which set their own")
    if schema is TraceConfig and workload.concurrency == "auto":
        values["concurrency"] = None
    values["path"] = str(path)
    return schema(**{key: value for key, value in values.items() if key in known})
