"""Workers as local processes, each at the end of a pipe."""

import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

from llmbench.core.errors import UserError
from llmbench.load.shard import Shard
from llmbench.load.worker import Command, News, Worker, WorkerLostError

# multiprocessing would run the user's script again in each worker, and a fork would copy held locks.
# The parent hears Ctrl-C too, and stops the workers in good order.
PROGRAM = """
import signal, sys
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, signal.SIG_IGN)
sys.path[:] = sys.argv[2:]
from llmbench.load.processes import serve
serve(int(sys.argv[1]))
"""


class WorkerProcess:
    def __init__(self) -> None:
        self._pipe, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", PROGRAM, str(theirs.fileno()), *sys.path],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
            )

    def clock(self) -> float:
        self._send("clock")
        return float(self._receive())

    def prepare(self, shard: Shard, shares_caps: bool) -> None:
        self._send("prepare", shard, shares_caps)
        self._receive()

    def run(self, origin_s: float) -> Iterator[list[News]]:
        self._send("run", origin_s)  # here and not in the generator, so that only one thread sends
        return self._reports()

    def tell(self, command: Command, *arguments: object) -> None:
        self._send(command, *arguments)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._pipe.close()

    def _reports(self) -> Iterator[list[News]]:
        while True:
            yield self._receive()

    def _send(self, *call: object) -> None:
        with suppress(OSError):  # the next receive reports a dead worker
            self._pipe.send(call)

    def _receive(self) -> Any:
        try:
            answer = self._pipe.recv()
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
            raise WorkerLostError(f"its process ended with status {self._process.returncode}") from None
        if isinstance(answer, Exception):
            raise answer
        return answer


@contextmanager
def open_processes(count: int) -> Iterator[list[WorkerProcess]]:
    with ExitStack() as stack:
        yield [stack.enter_context(closing(WorkerProcess())) for _ in range(count)]


def serve(descriptor: int) -> None:
    pipe, worker = Connection(descriptor), Worker()

    def send_reports(origin_s: float) -> None:
        try:
            for news in worker.run(origin_s):
                pipe.send(news)
        except Exception as fault:
            pipe.send(WorkerLostError(repr(fault)))

    while True:
        try:
            name, *arguments = pipe.recv()
        except (EOFError, OSError):
            os._exit(1)  # the parent is gone, so no more load may be sent
        if name == "run":
            threading.Thread(target=send_reports, args=arguments, daemon=True).start()
        elif name in ("clock", "prepare"):
            try:
                pipe.send(getattr(worker, name)(*arguments))
            except UserError as fault:
                pipe.send(fault)
        else:
            getattr(worker, name)(*arguments)
