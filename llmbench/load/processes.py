"""Workers as local processes, each at the end of a pipe."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

from llmbench.errors import UserError
from llmbench.load.shard import Shard
from llmbench.load.worker import Report, Worker, WorkerLostError
from llmbench.records import WorkerStats


class WorkerProcess:
    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")  # a fork would copy this process's threads' locks
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
        self._process.start()
        self._sending = threading.Lock()
        theirs.close()

    def clock(self) -> float:
        self._send("clock")
        return float(self._receive())

    def prepare(self, shard: Shard) -> None:
        self._send("prepare", shard)
        self._receive()

    def run(self, origin_s: float) -> Iterator[Report]:
        self._send("run", origin_s)
        report = None
        while not isinstance(report, WorkerStats):
            yield (report := self._receive())

    def stop(self, reason: str) -> None:
        self._send("stop", reason)

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def _send(self, *call: Any) -> None:
        with self._sending, suppress(OSError):  # the next receive reports a dead worker
            self._pipe.send(call)

    def _receive(self) -> Any:
        try:
            answer = self._pipe.recv()
        except (EOFError, OSError):
            self._process.join(1)
            raise WorkerLostError(f"its process ended with status {self._process.exitcode}") from None
        if isinstance(answer, Exception):
            raise answer
        return answer


@contextmanager
def open_processes(count: int) -> Iterator[list[WorkerProcess]]:
    workers = [WorkerProcess() for _ in range(count)]
    try:
        yield workers
    finally:
        for worker in workers:
            worker.close()


def _serve(pipe: Connection) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)  # the parent hears it too, and stops us in good order
    worker = Worker()

    def send_reports(origin_s: float) -> None:
        try:
            for report in worker.run(origin_s):
                pipe.send(report)
        except Exception as fault:
            pipe.send(WorkerLostError(repr(fault)))

    while True:
        try:
            name, *arguments = pipe.recv()
        except (EOFError, OSError):
            os._exit(1)  # the parent is gone, so no more load may be sent
        if name == "run":
            threading.Thread(target=send_reports, args=arguments, daemon=True).start()
        elif name == "stop":
            worker.stop(*arguments)
        else:
            try:
                pipe.send(getattr(worker, name)(*arguments))
            except UserError as fault:
                pipe.send(fault)
