"""Reads and writes a run on disk. Records are saved as they finish; the rest is rebuilt from them."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import yaml

from llmbench.core.errors import UserError
from llmbench.core.records import Provenance, Record, Sample

FORMAT = 1
Row = TypeVar("Row")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def open(cls, path: Path) -> "RunFolder":
        folder = cls(path)
        if not folder.holds_run():
            raise UserError(f"{path} is not a run folder: it needs provenance.json and requests.jsonl")
        folder.read_summary()  # refuses a newer format
        return folder

    @property
    def requests_path(self) -> Path:
        return self.path / "requests.jsonl"

    @property
    def samples_path(self) -> Path:
        return self.path / "samples.jsonl"

    @property
    def questions_path(self) -> Path:
        return self.path / "questions.jsonl"

    @property
    def summary_path(self) -> Path:
        return self.path / "summary.json"

    @property
    def config_path(self) -> Path:
        return self.path / "config.yaml"

    @property
    def provenance_path(self) -> Path:
        return self.path / "provenance.json"

    @property
    def plan_path(self) -> Path:
        return self.path / "plan.jsonl"

    @property
    def engine_log_path(self) -> Path:
        return self.path / "engine.log"

    @property
    def report_path(self) -> Path:
        return self.path / "report.html"

    def holds_run(self) -> bool:
        return self.provenance_path.is_file() and self.requests_path.is_file()

    def read_config(self) -> dict[str, Any]:
        """The resolved config, with secrets masked."""
        try:
            config: dict[str, Any] = yaml.load(self.config_path.read_bytes(), yaml.CSafeLoader)
        except yaml.YAMLError as fault:
            raise UserError(f"{self.config_path} is damaged: {fault}") from None
        return config

    def write_config(self, config: dict[str, Any]) -> None:
        _replace(self.config_path, yaml.safe_dump(config, sort_keys=False, allow_unicode=True).encode())

    def read_provenance(self) -> Provenance:
        return read_json(self.provenance_path, Provenance)

    def write_provenance(self, provenance: Provenance) -> None:
        write_json(self.provenance_path, provenance)

    def read_summary(self) -> dict[str, Any] | None:
        """None for a run that was killed before it could write one."""
        if not self.summary_path.is_file():
            return None
        summary = read_json(self.summary_path, dict[str, Any])
        if summary.get("format") != FORMAT:
            raise UserError(
                f"{self.summary_path} has format {summary.get('format')}, and this llmbench reads {FORMAT}: "
                "upgrade llmbench"
            )
        return summary

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_json(self.summary_path, {"format": FORMAT} | summary)

    def read_records(self, rows: Collection[int] | None = None) -> Iterator[Record]:
        """With `rows`, only the records at those places are decoded."""
        return _read_lines(self.requests_path, Record, rows)

    def replace_records(self, records: Iterable[Record]) -> None:
        """`records` may be read from this folder. If making them fails, the saved ones stay as they are."""
        draft = self.path / f".{self.requests_path.name}.new"
        try:
            with line_writer(draft) as write:
                for record in records:
                    write(record)
            draft.replace(self.requests_path)
        finally:
            draft.unlink(missing_ok=True)

    def read_questions(self) -> list[Record]:
        """The answers to what a paired sweep asked between its blocks."""
        return list(_read_lines(self.questions_path, Record)) if self.questions_path.is_file() else []

    def read_samples(self) -> list[Sample]:
        return list(_read_lines(self.samples_path, Sample)) if self.samples_path.is_file() else []


@contextmanager
def line_writer(path: Path) -> Iterator[Callable[[Record | Sample], None]]:
    """Each row reaches the operating system at once, so a killed process loses at most the one in hand."""
    encode = msgspec.json.Encoder().encode
    with _naming(path), path.open("wb") as file:

        def write(row: Record | Sample) -> None:
            with _naming(path):
                file.write(encode(row) + b"\n")
                file.flush()

        yield write


def append_lines(path: Path, rows: Sequence[Record | Sample]) -> None:
    with _naming(path), path.open("ab") as file:
        file.write(msgspec.json.Encoder().encode_lines(rows))


def drop_torn_line(path: Path) -> None:
    """Removes the part of a row that a kill left at the end of a file, so that more rows can follow."""
    if path.is_file():
        with path.open("rb+") as file:
            file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """A failed write, as on a full disk, does not say which file it was."""
    try:
        yield
    except OSError as fault:
        fault.filename = fault.filename or str(path)
        raise


def read_json(path: Path, kind: type[Row]) -> Row:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except msgspec.DecodeError as fault:
        raise UserError(f"{path} is damaged: {fault}") from None


def write_json(path: Path, value: Any) -> None:
    _replace(path, msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def _replace(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.new")
    with _naming(path):
        draft.write_bytes(content)
    draft.replace(path)


def _read_lines(path: Path, kind: type[Row], rows: Collection[int] | None = None) -> Iterator[Row]:
    decode = msgspec.json.Decoder(kind).decode
    with path.open("rb") as file:
        lines: Iterator[tuple[int, bytes]] = enumerate(file, 1)
        if rows is not None:
            filled = islice((each for each in lines if not each[1].isspace()), max(rows, default=-1) + 1)
            lines = (each for row, each in enumerate(filled) if row in rows)
        for number, line in lines:
            try:
                yield decode(line)
            except ValueError as fault:
                is_torn = not line.endswith(b"\n")  # the write that a kill interrupted
                if line.strip() and not is_torn:
                    raise UserError(f"{path}, line {number}, is damaged: {fault}") from None
