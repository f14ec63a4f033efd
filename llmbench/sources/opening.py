"""Finds what kind of container a file is, and where its header or its rows are."""

import csv
import re
from collections.abc import Callable, Collection
from itertools import islice
from pathlib import Path

from llmbench.core.errors import UserError
from llmbench.sources.files import (
    CODE_FENCE,
    FIELD_SAMPLE_ROWS,
    HEAD_CHARS,
    RowFile,
    is_parquet,
    open_parquet,
    open_text,
    plain_name,
)
from llmbench.sources.nested import Row, lists_within, rows_under, split_path

MAX_PAGES_SEARCHED = 100
MAX_HEADER_LINE = 100
SEPARATORS = ",;\t|"
# It also matches JSON under a comment or in a code fence, which must not be taken for a table.
JSON_START = re.compile(r"(?:(?://|#|```).*+\s++)*+(\{|\[\s*[{\]])")
# JSON Lines has a whole object on its first line. Indented JSON has only the opening of one.
INDENTED_OBJECT = re.compile(r"\{\s*\n|\{.*[,\[{]\s*\n\s+[\"{]")
MMLU_FIELDS = ["question", "A", "B", "C", "D", "answer"]  # its CSV files have no header


def open_rows(
    path: Path,
    known_names: Collection[str],
    wrapper: str | None = None,
    likeness: Callable[[Collection[str]], int] = lambda _fields: 0,
) -> RowFile:
    """Opens a file, and finds its header or its rows.

    `known_names` are the plain names by which to recognise a table's header. `wrapper` is the user's path to the
    rows of a JSON file. Without one, `likeness` rates how much an object with the given fields is like a row.
    """
    file = _open_rows(path, known_names)
    if file.container in ("csv", "parquet"):
        if wrapper:
            raise UserError(f"workload.rows is a path into JSON, and {path} is a table")
        return file
    page = next(file.sample(), {})
    if wrapper is not None:
        file.wrapper = split_path(wrapper)
    else:  # the first page may be empty, or hold only rows of another kind
        file.wrapper = _find_wrapper(path, [page], likeness)
        if not file.wrapper and not likeness(page):
            file.wrapper = _find_wrapper(path, [*islice(file.sample(), MAX_PAGES_SEARCHED)], likeness)
    file.fields = list({key: None for row in file.sample() for key in row})
    if not file.fields:
        found = ", ".join(map(".".join, islice(lists_within(page), 10))) or "none"
        under = f" under {wrapper}. Its lists of objects are: {found}" if wrapper else ""
        raise UserError(f"{path} is empty: it has no rows{under}")
    return file


def _find_wrapper(path: Path, pages: list[Row], likeness: Callable[[Collection[str]], int]) -> list[str]:
    """The list whose items are most like rows. It is empty if a page itself is as much like one."""
    paths = sorted({steps: None for page in pages for steps in lists_within(page)}, key=len)
    rows = {steps: [row for page in pages for row in rows_under(page, [*steps])] for steps in paths}
    rated = {
        steps: likeness({key for row in rows[steps][:FIELD_SAMPLE_ROWS] for key in row}) for steps in paths
    }
    if (best := max(rated.values(), default=0)) <= likeness({key for page in pages for key in page}):
        return []
    found: list[tuple[str, ...]] = []
    for steps in (each for each in paths if rated[each] == best):
        if not any(steps[: len(each)] == each or rows[steps] == rows[each] for each in found):
            found.append(steps)
    if len(found) > 1:
        names = ", ".join(map(".".join, found[:10]))
        raise UserError(f"{path} has several lists of rows: {names}. Choose one with workload.rows=NAME")
    return [*found[0]]


def _open_rows(path: Path, known_names: Collection[str]) -> RowFile:
    if is_parquet(path):
        with open_parquet(path) as table:
            return RowFile(path, "parquet", table.schema_arrow.names)
    with open_text(path) as text:
        head = text.read(HEAD_CHARS)
    start = head.lstrip()
    if not start:
        raise UserError(f"{path} is empty")
    if start.startswith("version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer, not the data. Fetch the file with `git lfs pull`")
    if not (opening := JSON_START.match(start)):
        return _find_header(path, head, known_names)
    if opening.start(1):
        raise UserError(f"{path}, line 1: JSON is malformed. Remove the comment or the code fence around it")
    is_lines = opening[1] == "{" and not INDENTED_OBJECT.match(start)
    return RowFile(path, "jsonl" if is_lines else "json", [])


def _find_header(path: Path, head: str, known_names: Collection[str]) -> RowFile:
    """Tries each line with each separator, and takes the pair that gives the most known column names."""
    lines = re.split(r"\r\n|\r|\n", head)[:MAX_HEADER_LINE]
    first_rows = list(islice(csv.reader(lines), 3))
    if all(
        len(cells) == len(MMLU_FIELDS) and cells[-1] in MMLU_FIELDS[1:-1] for cells in first_rows if cells
    ):
        return RowFile(path, "csv", [*MMLU_FIELDS])
    tables = [
        RowFile(path, "csv", _cells(line, separator), separator, number)
        for number, line in enumerate(lines, 1)
        for separator in SEPARATORS
    ]
    best = max(tables, key=lambda table: len({*map(plain_name, table.fields)}.intersection(known_names)))
    if not any(plain_name(field) in known_names for field in best.fields):
        raise UserError(
            f"{path} has no header with a known column name; it starts with {head.strip()[:80]!r}. "
            "Add a header, or name its columns in workload.columns"
        )
    best.spaced = lines[best.header_line - 1].count(f"{best.separator} ") >= len(best.fields) - 1 > 0
    best.fenced = sum(line.lstrip().startswith(CODE_FENCE) for line in lines[: best.header_line - 1]) % 2 == 1
    return best


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True))
