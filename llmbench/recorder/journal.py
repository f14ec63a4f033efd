"""Appends a row for each request to the trace, in a thread, so that the disk never holds up a stream."""

import asyncio
import contextlib
import os
import stat
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from llmbench.core.errors import UserError
from llmbench.recorder.relay import MAX_KEPT_BYTES, Capture
from llmbench.recorder.rows import RowMaker
from llmbench.sources.files import COMPRESSED_SUFFIXES

MAX_WAITING_BYTES = 256 << 20
ROW_OVERHEAD_BYTES = 4096
MAX_HOLD_S = 0.05
"""How long the end of a reply may wait for its row to be written."""
UNREADABLE = "the body could not be read as a request of its API"
TOO_LARGE = f"its body or its reply was over the limit of {MAX_KEPT_BYTES >> 20} MiB"


class Journal:
    def __init__(self, path: Path, rows: RowMaker) -> None:
        if path.suffix in COMPRESSED_SUFFIXES:
            raise UserError(
                f"--output can't be {path.name}, because a compressed file loses its last rows if the proxy is killed. "
                "Record to a .jsonl file, and compress it later"
            )
        if path.is_file() and path.stat().st_size:
            raise UserError(f"{path} exists already. Give --output another name, or remove the file")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600 if rows.text else 0o666)
            if rows.text and stat.S_ISREG(os.fstat(self._file).st_mode):  # an empty file may have been there
                os.fchmod(self._file, 0o600)
        except OSError as error:
            raise UserError(f"Cannot write {path}: {error.strerror}") from None
        self.path, self.written, self.lost = path, 0, Counter[str]()
        self._rows, self._size, self._waiting_bytes = rows, 0, 0
        self._thread = ThreadPoolExecutor(1)

    async def save(self, capture: Capture) -> None:
        if capture.is_too_large:
            self._lose(TOO_LARGE)
            return
        size = len(capture.request) + sum(len(data) for _, data in capture.reads) + ROW_OVERHEAD_BYTES
        if self._waiting_bytes + size > MAX_WAITING_BYTES:
            self._lose("rows came faster than they could be written")
            return
        self._waiting_bytes += size

        def release(_: object) -> None:
            self._waiting_bytes -= size

        done = asyncio.get_running_loop().run_in_executor(self._thread, self._write, capture)
        done.add_done_callback(release)
        await asyncio.wait([done], timeout=MAX_HOLD_S)

    def close(self) -> None:
        self._thread.shutdown()
        os.close(self._file)

    def _write(self, capture: Capture) -> None:
        try:
            row = self._rows.row(capture)
            # The header goes with the first row, so that a disk that is full at the start stops nothing.
            lines = msgspec.json.Encoder().encode_lines([row] if self._size else [self._rows.header, row])
        except Exception:  # a client can send anything, and only its row may suffer
            self._lose(UNREADABLE)
            return
        try:
            rest = memoryview(lines)
            while rest:
                rest = rest[os.write(self._file, rest) :]
        except OSError as error:
            with contextlib.suppress(OSError):
                os.ftruncate(self._file, self._size)  # half a row would spoil the next one
            self._lose(f"{self.path} could not be written ({error.strerror})")
            return
        self._size += len(lines)
        self.written += 1

    def _lose(self, reason: str) -> None:
        self.lost[reason] += 1
        if self.lost[reason] == 1:
            with contextlib.suppress(OSError):  # the log may be on the same full disk
                print(f"A request was passed on but not recorded: {reason}.", file=sys.stderr, flush=True)
