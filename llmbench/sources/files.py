"""Reads the rows of a CSV, JSON or Parquet file, and names the place of a bad row."""

import bz2
import csv
import gzip
import hashlib
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import IO, Any, is_typeddict

import msgspec

from llmbench.core.errors import UserError
from llmbench.sources.nested import (
    NOT_OBJECTS,
    TOO_DEEP,
    Row,
    as_strict_json,
    dig,
    is_too_deep,
    only_fields,
    rows_under,
    split_path,
)

MAX_LINE_BYTES = 64 << 20
MAX_JSON_ARRAY_BYTES = 2 << 30
HEAD_CHARS = 1 << 16
FIELD_SAMPLE_ROWS = 1_000
BATCH_ROWS = 8192
TOTAL_LABEL = r"(?i)^\W*(grand |sub)?(totals?|sum)[ :(]*([\d,]+ ?(rows?|prompts?|requests?)?)?[)*: ]*$"
NOT_SPACE = re.compile(r"\S")
CODE_FENCE = "```"


@dataclass
class FieldError(Exception):
    """A mistake in one field of a row. The reader adds the file and the line."""

    field: str
    problem: str


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """`Request tokens`, `request_tokens` and `RequestTokens` are one name."""
    return re.sub(r"[\W_]", "", name.lower())


@dataclass
class RowFile:
    path: Path
    container: str
    """csv, jsonl, json or parquet."""
    fields: list[str]
    """The names of the columns, as the file spells them."""
    separator: str = ","
    header_line: int = 0
    spaced: bool = False
    """Whether a space follows each separator."""
    fenced: bool = False
    """Whether the table is inside a Markdown code fence."""
    wrapper: list[str] = field(default_factory=list)
    """The path to the rows, when each JSON object is a page of them."""
    paths: dict[str, list[str]] = field(default_factory=dict)
    """Further columns, by plain name, that are taken from nested JSON."""
    skipped: dict[int, str] = field(default_factory=dict)
    """A description of each line of a table that is not data, by line number. Reading the rows fills it."""
    array_items: list[msgspec.Raw] | None = None
    """The undecoded items of a JSON array, kept so that the file is read only once."""
    row_type: Any = Row
    """What a row of JSON is decoded as."""

    def rows(self) -> Iterator[Row]:
        """Every row that is not blank, keyed by plain names. Empty values are left out."""
        return (self.plain(row) for _, row in self.numbered_rows())

    def plain(self, row: Row) -> Row:
        if self.paths:
            row = row | {name: dig(row, *steps) for name, steps in self.paths.items()}
        return {
            plain_name(key): value for key, value in row.items() if key and value is not None and value != ""
        }

    def numbered_rows(self) -> Iterator[tuple[int, Row]]:
        rows = _READERS[self.container](self)
        if not self.wrapper:
            return rows
        return enumerate((row for _, page in rows for row in rows_under(page, self.wrapper)), 1)

    def keep_only(self, paths: Collection[str]) -> None:
        """Skips all other fields while decoding JSON, which is several times as fast for a gateway's large rows."""
        if self.wrapper or self.paths:
            return
        wanted = {name: inner for name, _, inner in (each.partition(".") for each in paths)}
        inner_of = {plain_name(name): inner for name, inner in wanted.items()}
        wanted |= {name: inner_of[plain_name(name)] for name in self.fields if plain_name(name) in inner_of}
        self.row_type = only_fields(
            {
                name: only_fields({inner: Any}) | NOT_OBJECTS if inner else Any
                for name, inner in wanted.items()
            }
        )

    def sample(self) -> Iterator[Row]:
        return (row for _, row in islice(self.numbered_rows(), FIELD_SAMPLE_ROWS))

    def add_path(self, path: str) -> bool:
        """Makes a column of a path into nested JSON, if one of the first rows has a value there."""
        steps = split_path(path)
        if len(steps) < 2 or all(dig(row, *steps) is None for row in self.sample()):
            return False
        self.paths[plain_name(path)] = steps
        self.fields.append(path)
        return True

    def place(self, number: int) -> str:
        """Turns a number from `numbered_rows` into "line 7", or into "row 7" where lines mean nothing."""
        return (
            f"line {number}" if self.container in ("csv", "jsonl") and not self.wrapper else f"row {number}"
        )

    def error(self, index: int, field: str | None, problem: str) -> UserError:
        """An error about the row at `index`.

        The file is read again to find its line, which keeps the fast path simple.
        """
        number = index + 1
        if self.container in ("csv", "jsonl"):
            number = next(islice(self.numbered_rows(), index, None))[0]
        spelling = next((each for each in self.fields if plain_name(each) == field), field)
        return UserError(
            f"{self.path}, {self.place(number)}{f', field {spelling}' if field else ''}: {problem}"
        )

    def describe(self) -> str:
        return f"{self.path} has only {', '.join(self.fields[:30])[:500]}"

    def notes(self) -> list[str]:
        listed = ", ".join(f"line {number} ({what})" for number, what in islice(self.skipped.items(), 5))
        more = f" and {len(self.skipped) - 5:,} more" if len(self.skipped) > 5 else ""
        return [f"Left out lines that are not data: {listed}{more}."] if listed else []


def is_parquet(path: Path) -> bool:
    with _open_bytes(path) as stream:
        return stream.read(4) == b"PAR1"


@contextmanager
def open_text(path: Path, newline: str | None = "") -> Iterator[IO[str]]:
    try:
        with _open_bytes(path) as stream, io.TextIOWrapper(stream, "utf-8-sig", newline=newline) as text:
            yield text
    except UnicodeDecodeError:
        raise UserError(
            f'{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet, "CSV UTF-8")'
        ) from None


@contextmanager
def _open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Decompresses the file as its name says, and turns a failure while reading into a message."""
    if path.is_dir():
        raise UserError(f"{path} is a folder that holds no run. Name one file, or join its files with `cat`")
    try:
        with _OPENERS.get(path.suffix, open)(path, "rb") as stream:
            yield stream
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def open_to_write(path: Path) -> IO[bytes]:
    """Compresses the file as its name says, so that it can be read back."""
    path.parent.mkdir(parents=True, exist_ok=True)
    stream: IO[bytes] = _OPENERS.get(path.suffix, open)(path, "wb")
    return stream


def numbered_lines(path: Path, newline: str | None = None) -> Iterator[tuple[int, str]]:
    with open_text(path, newline) as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_BYTES + 1), ""), 1):
            if len(line) > MAX_LINE_BYTES:
                raise UserError(f"{path}, line {number}: longer than the limit of {MAX_LINE_BYTES >> 20} MiB")
            yield number, line


def decode_json(decoder: msgspec.json.Decoder[Any], text: Any, path: Path, line: int | None = None) -> Any:
    try:
        try:
            value = decoder.decode(text)
        except msgspec.DecodeError as error:
            try:
                value = decoder.decode(as_strict_json(text if isinstance(text, str) else bytes(text)))
            except json.JSONDecodeError:
                raise error from None
        if not is_too_deep(value, msgspec.json.encode(value) if is_typeddict(decoder.type) else text):
            return value
        problem = f"the JSON {TOO_DEEP}"
    except RecursionError:
        problem = f"the JSON {TOO_DEEP}"
    except ValueError as error:
        problem = str(error)
    raise UserError(f"{path}{f', line {line}' if line else ''}: {problem}")


def _csv_rows(file: RowFile) -> Iterator[tuple[int, Row]]:
    """Each row is held back by one, because only the last can be a spreadsheet's row of totals."""
    last = None
    for number, cells in _csv_records(file):
        if last:
            yield last[0], dict(zip(file.fields, last[1], strict=False))
        last = number, cells
    if last and re.match(TOTAL_LABEL, next(cell for cell in last[1] if cell.strip())):
        file.skipped[last[0]] = "a row of totals"
    elif last:
        yield last[0], dict(zip(file.fields, last[1], strict=False))


def _csv_records(file: RowFile) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(MAX_LINE_BYTES)
    lines = (line for _, line in islice(numbered_lines(file.path, newline=""), file.header_line, None))
    reader = csv.reader(lines, delimiter=file.separator, skipinitialspace=file.spaced, strict=True)
    number, header = file.header_line + 1, [name.strip() for name in file.fields]
    try:
        for cells in reader:
            stripped = [cell.strip() for cell in cells]
            if file.fenced and stripped[:1] == [CODE_FENCE]:
                file.skipped[number] = "the end of a code fence, and all that follows it"
                return
            if stripped == header:
                file.skipped[number] = "the header again"
            elif number == file.header_line + 1 and re.fullmatch(r"[-:+]*---[-:+]*", "".join(stripped)):
                file.skipped[number] = "a rule under the header"
            elif any(stripped[len(header) :]):
                raise csv.Error(f"{len(cells)} values under {len(header)} column names")
            elif any(stripped):
                yield number, cells
            number = file.header_line + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{file.path}, line {number}: {error}. Check its quotes and separators") from None


def _jsonl_rows(file: RowFile) -> Iterator[tuple[int, Row]]:
    decoder = msgspec.json.Decoder(file.row_type)
    for number, line in numbered_lines(file.path):
        if not line.isspace():
            yield number, decode_json(decoder, line, file.path, number)


def _json_rows(file: RowFile) -> Iterator[tuple[int, Row]]:
    """An array's items are decoded one at a time, which holds far less in memory than decoding it whole."""
    if file.array_items is None:
        data = bytearray()
        with open_text(file.path) as text:
            while chunk := text.read(1 << 20):
                data += chunk.encode()  # as one string, a single emoji would make every character 4 bytes
                if len(data) > MAX_JSON_ARRAY_BYTES:
                    raise UserError(
                        f"{file.path} is past the limit of 2 GiB for one JSON document. Use JSON Lines"
                    )
        if re.match(rb"\s*\{", data):
            return enumerate(_indented_objects(data.decode(), file.path), 1)
        file.array_items = decode_json(msgspec.json.Decoder(list[msgspec.Raw]), data, file.path)
    decoder = msgspec.json.Decoder(file.row_type)
    return enumerate((decode_json(decoder, item, file.path) for item in file.array_items), 1)


def _indented_objects(text: str, path: Path) -> Iterator[Row]:
    """Reads JSON objects that follow one another, as `jq` and OpenTelemetry's console exporter print them."""
    decoder, end = json.JSONDecoder(), 0
    while start := NOT_SPACE.search(text, end):
        try:
            end = decoder.raw_decode(text, start.start())[1]
            row = json.loads(as_strict_json(text[start.start() : end]))
            if is_too_deep(row):
                raise RecursionError
            if not isinstance(row, dict):
                raise json.JSONDecodeError("Expected an object", text, start.start())
        except json.JSONDecodeError as error:
            raise UserError(f"{path}, line {error.lineno}: JSON is malformed: {error.msg}") from None
        except RecursionError:
            raise UserError(f"{path}: the JSON {TOO_DEEP}") from None
        yield row


def _parquet_rows(file: RowFile) -> Iterator[tuple[int, Row]]:
    with open_parquet(file.path) as table:
        yield from enumerate((row for batch in table.iter_batches(4096) for row in batch.to_pylist()), 1)


@contextmanager
def open_parquet(path: Path) -> Iterator[Any]:
    import pyarrow.parquet

    with _open_bytes(path) as stream:
        try:
            source = pyarrow.BufferReader(stream.read()) if path.suffix in _OPENERS else path
            yield pyarrow.parquet.ParquetFile(source)
        except pyarrow.ArrowException as error:
            raise UserError(f"Cannot read {path}: {error}") from None


def _open_with_arrow(path: Path, mode: str) -> Any:
    import pyarrow

    return io.BufferedReader(pyarrow.input_stream(path)) if mode == "rb" else pyarrow.output_stream(path)


_OPENERS: dict[str, Callable[[Path, str], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_with_arrow,
    ".lz4": _open_with_arrow,
}
COMPRESSED_SUFFIXES = tuple(_OPENERS)
_READERS = {"csv": _csv_rows, "jsonl": _jsonl_rows, "json": _json_rows, "parquet": _parquet_rows}
