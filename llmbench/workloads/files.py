"""Opens a file of rows, whatever its container, and says where in it a bad row is."""

import bz2
import codecs
import csv
import gzip
import hashlib
import io
import lzma
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import IO, Any

import msgspec

from llmbench.errors import UserError

MAX_LINE_BYTES = 64 << 20
MAX_JSON_ARRAY_BYTES = 2 << 30
HEAD_BYTES = 1 << 16
FIELD_SAMPLE_ROWS = 1_000
MAX_HEADER_LINE = 100
SEPARATORS = ",;\t|"
# JSON under a comment is still JSON, and its reader then names the line that is not.
JSON_START = re.compile(rb"(?:(?://|#|```).*+\s++)*+(\{|\[\s*[{\]])")

Row = dict[str, Any]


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
    """As the file spells them."""
    separator: str = ","
    header_line: int = 0

    def rows(self) -> Iterator[Row]:
        """Every row that is not blank, keyed by plain names. Empty values are left out."""
        for _, row in self.numbered_rows():
            yield {plain_name(key): value for key, value in row.items() if value is not None and value != ""}

    def numbered_rows(self) -> Iterator[tuple[int, Row]]:
        return _READERS[self.container](self)

    def error(self, index: int, field: str | None, problem: str) -> UserError:
        """About the row at `index`. Its line is found by reading again, which keeps the fast path simple."""
        place = f"row {index + 1}"
        if self.container in ("csv", "jsonl"):
            place = f"line {next(islice(self.numbered_rows(), index, None))[0]}"
        spelling = next((each for each in self.fields if plain_name(each) == field), field)
        return UserError(f"{self.path}, {place}{f', field {spelling}' if field else ''}: {problem}")


def open_rows(path: Path, known_names: Collection[str] = ()) -> RowFile:
    """`known_names` are the plain names by which to recognise the header of a table."""
    with open_bytes(path) as stream:
        head = stream.read(HEAD_BYTES)
    start = head.lstrip()
    if not start:
        raise UserError(f"{path} is empty")
    if start.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer, not the data. Fetch the file with `git lfs pull`")
    if start.startswith(b"PAR1"):
        with open_parquet(path) as table:
            return RowFile(path, "parquet", table.schema_arrow.names)
    if b"\0" in head:
        raise UserError(f"{path} is not UTF-8 text (UTF-16, a workbook or an archive?). Save it as UTF-8 CSV")
    if not (opening := JSON_START.match(start)):
        return _find_header(path, head.decode(errors="replace"), known_names)
    file = RowFile(path, "jsonl" if opening[1] == b"{" else "json", [])
    file.fields = list(
        {key: None for _, row in islice(file.numbered_rows(), FIELD_SAMPLE_ROWS) for key in row}
    )
    if not file.fields:
        raise UserError(f"{path} is empty: it has no rows")
    return file


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Decompressed, and past any byte-order mark. A failure while reading becomes a message."""
    try:
        with _OPENERS.get(path.suffix, open)(path, "rb") as stream:
            if stream.peek(3).startswith(codecs.BOM_UTF8):
                stream.read(3)
            yield stream
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8") from None
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def open_to_write(path: Path) -> IO[bytes]:
    """Compressed as its name says, so that it reads back."""
    path.parent.mkdir(parents=True, exist_ok=True)
    stream: IO[bytes] = _OPENERS.get(path.suffix, open)(path, "wb")
    return stream


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    with open_bytes(path) as stream, io.TextIOWrapper(stream, "utf-8", newline="") as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_BYTES + 1), ""), 1):
            if len(line) > MAX_LINE_BYTES:
                raise UserError(f"{path}, line {number}: longer than the limit of {MAX_LINE_BYTES >> 20} MiB")
            yield number, line


def decode_json(decoder: msgspec.json.Decoder[Any], text: Any, path: Path, line: int | None = None) -> Any:
    try:
        return decoder.decode(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}{f', line {line}' if line else ''}: {error}") from None


def _find_header(path: Path, head: str, known_names: Collection[str]) -> RowFile:
    """The header is the line, and the separator the one, that give the most known names."""
    lines = re.split(r"\r\n|\r|\n", head)[:MAX_HEADER_LINE]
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
    return best


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True))


def _csv_rows(file: RowFile) -> Iterator[tuple[int, Row]]:
    csv.field_size_limit(MAX_LINE_BYTES)
    lines = (line for _, line in islice(numbered_lines(file.path), file.header_line, None))
    reader = csv.reader(lines, delimiter=file.separator, strict=True)
    number = file.header_line + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                if any(cell.strip() for cell in cells[len(file.fields) :]):
                    raise csv.Error(f"{len(cells)} values under {len(file.fields)} column names")
                yield number, dict(zip(file.fields, cells, strict=False))
            number = file.header_line + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{file.path}, line {number}: {error}. Check its quotes and separators") from None


def _jsonl_rows(file: RowFile) -> Iterator[tuple[int, Row]]:
    decoder = msgspec.json.Decoder(Row)
    for number, line in numbered_lines(file.path):
        if not line.isspace():
            yield number, decode_json(decoder, line, file.path, number)


def _json_rows(file: RowFile) -> Iterator[tuple[int, Row]]:
    with open_bytes(file.path) as stream:
        text = bytearray()
        while chunk := stream.read(1 << 24):
            text += chunk
            if len(text) > MAX_JSON_ARRAY_BYTES:
                raise UserError(f"{file.path} is past the limit of 2 GiB for one JSON array. Use JSON Lines")
    items = decode_json(msgspec.json.Decoder(list[msgspec.Raw]), text, file.path)
    decoder = msgspec.json.Decoder(Row)
    return enumerate((decode_json(decoder, item, file.path) for item in items), 1)


def _parquet_rows(file: RowFile) -> Iterator[tuple[int, Row]]:
    with open_parquet(file.path) as table:
        yield from enumerate((row for batch in table.iter_batches(4096) for row in batch.to_pylist()), 1)


@contextmanager
def open_parquet(path: Path) -> Iterator[Any]:
    import pyarrow.parquet

    with open_bytes(path) as stream:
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
_READERS = {"csv": _csv_rows, "jsonl": _jsonl_rows, "json": _json_rows, "parquet": _parquet_rows}
