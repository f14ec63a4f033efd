"""Tunes the garbage collector, thread switching and the file limit during a load, and restores them afterwards."""

import fcntl
import gc
import os
import resource
import sys
import threading
from asyncio.sslproto import SSLProtocol
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from llmbench.core.errors import UserError

SPARE_FILES = 64
WANTED_FILES = 1 << 20
MAX_ROOM_FILES = 1 << 15
FALLBACK_FILES = 10_240  # macOS refuses more than this, whatever its hard limit says
GARBAGE_THRESHOLD = 1_000_000  # objects; a healthy run makes few reference cycles, so it never gets there
GIL_SWITCH_S = 0.0002  # the longest that the progress and telemetry threads can hold up a send
TLS_BUFFER_BYTES = 20 << 10  # one record fits; asyncio would take 256 KiB for each connection

_lock = threading.Lock()
_loads: list[None] = []  # threads may run loads side by side, and the last to end restores the settings
_restore = ExitStack()


@contextmanager
def undisturbed() -> Iterator[None]:
    with _lock:
        if not _loads:
            _change_settings()
        _loads.append(None)
    try:
        yield
    finally:
        with _lock:
            _loads.pop()
            if not _loads:
                _restore.close()


def require_files(connections: int) -> None:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if connections + SPARE_FILES > limit:
        raise UserError(
            f"The client may open {limit} files, too few for {connections} connections: raise `ulimit -Hn`, "
            "lower workload.concurrency, or raise client.workers"
        )


def make_room_for(connections: int) -> None:
    """Linux stops a process that has threads for many milliseconds whenever its table of files must double."""
    highest = min(
        connections + SPARE_FILES, MAX_ROOM_FILES, resource.getrlimit(resource.RLIMIT_NOFILE)[0] - 1
    )
    if connections > SPARE_FILES / 2:
        with suppress(OSError), Path(os.devnull).open() as file:
            os.close(fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, highest))


def _change_settings() -> None:
    _restore.callback(gc.set_threshold, *gc.get_threshold())
    gc.set_threshold(GARBAGE_THRESHOLD)
    _restore.callback(sys.setswitchinterval, sys.getswitchinterval())
    sys.setswitchinterval(GIL_SWITCH_S)
    _restore.callback(setattr, SSLProtocol, "max_size", SSLProtocol.max_size)
    SSLProtocol.max_size = TLS_BUFFER_BYTES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = WANTED_FILES if sys.platform == "linux" else FALLBACK_FILES
    limit = max(soft, wanted if hard == resource.RLIM_INFINITY else min(hard, wanted))
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    _restore.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
