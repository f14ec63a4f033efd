"""A launched server's process: started with its log, watched, and stopped with all its children."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

import psutil

from llmbench.core.checks import Check
from llmbench.core.errors import UserError
from llmbench.core.redaction import quoted

HOST = "127.0.0.1"
LOG_TAIL_BYTES = 6000
LOG_TAIL_LINES = 30
LOG_SEARCH_BYTES = 2**18
EXCEPTION_LINE = re.compile(r"\b[A-Z]\w*(Error|Exception): \S.*")
# A traceback's last line names its exception, which need not have a message. Each line may begin with a log's prefix.
TRACEBACK_END = re.compile(
    r'(?m)File ".*\n(?:.*\n){0,4}?(?:.*[\])] )?((?:\w+\.)*[A-Z]\w*(?:Error|Exception)\b.*)'
)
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


def _first_error(log: str) -> str | None:
    """When a worker fails, the log ends in its parent's long traceback, which does not name the cause."""
    if found := TRACEBACK_END.search(log):
        return found[1].strip()[:LOG_TAIL_BYTES]
    found = EXCEPTION_LINE.search(log)
    return found[0].strip()[:LOG_TAIL_BYTES] if found else None


def _is_loopback(address: str) -> bool:
    return ip_address(address.removeprefix("::ffff:")).is_loopback


class ServerProcess:
    def __init__(self, argv: list[str], env: Callable[[], dict[str, str]], log_path: Path) -> None:
        """`env` is called for each start."""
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
                self._log_start = log.tell()
                self._server = subprocess.Popen(
                    self.argv,
                    env=os.environ | {"PYTHONUNBUFFERED": "1"} | self._env(),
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
        self._log_start = self._log_path.stat().st_size  # it survived the errors so far

    def exit_report(self, wait_s: float = 0) -> str | None:
        """The server's own exception comes first, because its status says little: SGLang kills itself after one."""
        if wait_s:
            with suppress(subprocess.TimeoutExpired):
                self._server.wait(wait_s)
        status = self._server.poll()
        if status is None:
            return None
        ending = f"status {status}" if status >= 0 else f"signal {-status} ({signal.strsignal(-status)})"
        if error := _first_error(self._read_log(self._log_start)):
            return f"The engine failed with {quoted(error)}, and ended with {ending}. {self._log_tail()}"
        if status == -signal.SIGKILL:
            ending += ", which is how the kernel ends a process when memory runs out"
        return f"The engine ended with {ending}. {self._log_tail()}"

    def _read_log(self, start: int) -> str:
        with self._log_path.open("rb") as log:
            log.seek(max(start, log.seek(0, os.SEEK_END) - LOG_SEARCH_BYTES))
            return log.read(LOG_SEARCH_BYTES).decode(errors="replace")

    def _log_tail(self) -> str:
        text = self._read_log(0)
        tail = text[-LOG_TAIL_BYTES:]
        if tail != text and tail.strip():
            # The first word may be the rest of a secret, which masking would miss.
            tail = tail.split(maxsplit=1)[-1]
        return "The end of its log:\n" + quoted("\n".join(tail.splitlines()[-LOG_TAIL_LINES:]))

    def open_ports(self) -> list[Check]:
        """Warns of a port of the server, or of one of its children, that is not on loopback."""
        addresses = set()
        with suppress(psutil.Error):
            server = psutil.Process(self.pid)
            for process in [server, *server.children(recursive=True)]:
                with suppress(psutil.Error):
                    listening = [each for each in process.net_connections("tcp") if each.status == "LISTEN"]
                    addresses |= {each.laddr for each in listening if not _is_loopback(each.laddr.ip)}
        shown = ", ".join(f"{each.ip} port {each.port}" for each in sorted(addresses))
        message = (
            f"The launched server listens on {shown}, which other machines can reach. Check its own flags."
        )
        return [Check("open_port", message)] if addresses else []

    def restart(self) -> None:
        self.stop()
        self._start()

    def stop(self) -> None:
        if self._watchdog.returncode is None:
            self._watchdog.communicate(b"stop")
        self._server.kill()  # it has ended by now, unless someone killed the watchdog
        self._server.wait()
