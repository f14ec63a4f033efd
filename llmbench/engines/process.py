"""A launched server's process: started with its log, watched, and stopped with all its children."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from llmbench.core.errors import UserError

HOST = "127.0.0.1"
LOG_TAIL_BYTES = 6000
LOG_TAIL_LINES = 30
LOG_SEARCH_BYTES = 2**18
EXCEPTION_LINE = re.compile(r"\b[A-Z]\w*(Error|Exception): \S.*")
READY_POLL_S = 0.1
STOP_GRACE_S = 5.0  # between SIGTERM and SIGKILL
WATCHDOG = str(Path(__file__).with_name("watchdog.py"))


def free_port(wanted: int | None) -> int:
    """A taken port is refused here, or the server that holds it would be measured in the engine's place."""
    with socket.socket() as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            sock.bind((HOST, wanted or 0))
        except OSError as error:
            raise UserError(
                f"engine.port={wanted} can't be used ({error.strerror}). "
                "Choose another, or attach to the server there with engine.url"
            ) from None
        return int(sock.getsockname()[1])


class ServerProcess:
    def __init__(self, argv: list[str], env: dict[str, str], log_path: Path) -> None:
        self.argv, self._env, self._log_path = argv, env, log_path
        self._start()

    def _start(self) -> None:
        # The watchdog comes first, so the server is never without it. Ctrl-C does not reach its group.
        self._watchdog = subprocess.Popen(
            [sys.executable, "-P", WATCHDOG, str(os.getpid()), str(STOP_GRACE_S)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        try:
            self._log_path.parent.mkdir(parents=True, exist_ok=True)
            with self._log_path.open("ab") as log:
                self._server = subprocess.Popen(
                    self.argv,
                    env=os.environ | {"PYTHONUNBUFFERED": "1"} | self._env,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    process_group=self._watchdog.pid,
                )
        except (OSError, ValueError) as error:
            self._watchdog.communicate(b"stop")
            raise UserError(f"{self.argv[0]} could not be started: {error}") from None

    @property
    def pid(self) -> int:
        return self._server.pid

    def wait_until(self, is_ready: Callable[[], bool], timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while not is_ready():
            if report := self.exit_report():
                raise UserError(report)
            if time.monotonic() > deadline:
                raise UserError(
                    f"The engine was not ready within engine.startup_timeout_s={timeout_s:g}. {self._log_tail()}"
                )
            time.sleep(READY_POLL_S)

    def exit_report(self) -> str | None:
        status = self._server.poll()
        if status is None:
            return None
        cause = f"status {status}" if status >= 0 else f"signal {-status} ({signal.strsignal(-status)})"
        if status == -signal.SIGKILL:
            cause += ", which is how the kernel ends a process when memory runs out"
        return f"The engine ended with {cause}. {self._log_tail()}"

    def _log_tail(self) -> str:
        with self._log_path.open("rb") as log:
            start = log.seek(max(0, log.seek(0, os.SEEK_END) - LOG_SEARCH_BYTES))
            text = log.read(LOG_SEARCH_BYTES).decode(errors="replace")
        tail = text[-LOG_TAIL_BYTES:]
        if (start or tail != text) and tail.strip():
            # The first word may be the rest of a secret, which masking would miss.
            tail = tail.split(maxsplit=1)[-1]
        lines = ["The end of its log:", *tail.splitlines()[-LOG_TAIL_LINES:]]
        # When a worker fails, the log ends in its parent's long traceback, which does not name the cause.
        if (first := EXCEPTION_LINE.search(text)) and not any(first[0] in line for line in lines):
            lines.append(f"An earlier error in the log: {first[0][:LOG_TAIL_BYTES]}")
        return "\n".join(lines)

    def restart(self) -> None:
        self.stop()
        self._start()

    def stop(self) -> None:
        if self._watchdog.returncode is None:
            self._watchdog.communicate(b"stop")
        self._server.kill()  # it has ended by now, unless someone killed the watchdog
        self._server.wait()
