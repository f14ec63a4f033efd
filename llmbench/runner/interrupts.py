"""Handles Ctrl-C, SIGTERM and SIGHUP. During a load they ask it to stop. At other times they raise at once."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import FrameType

from llmbench.runner.deadline import Deadline

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Interrupts:
    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self.deadline: Deadline | None = None
        self._deferring = self._has_raised = False

    @property
    def is_late(self) -> bool:
        """The command's deadline has passed, which stops it as a signal does."""
        return self.received == signal.SIGALRM

    @property
    def reason(self) -> str | None:
        if self.is_late:
            return "verdict.deadline_s ran out"
        return None if self.received is None else f"it was stopped by {self.received.name}"

    @contextmanager
    def caught(self) -> Iterator[None]:
        # An ignored signal stays ignored, as SIGHUP is under nohup. SIGINT is the exception, because a shell's `&`
        # ignores it without the user asking.
        wanted = [
            each for each in SIGNALS if each == signal.SIGINT or signal.getsignal(each) != signal.SIG_IGN
        ]
        if threading.current_thread() is not threading.main_thread():
            wanted = []  # Python lets only the main thread handle signals
        before = {each: signal.signal(each, self._handle) for each in wanted}
        try:
            yield
        finally:
            for each, handler in before.items():
                signal.signal(each, handler)

    @contextmanager
    def until(self, deadline: Deadline | None) -> Iterator[None]:
        def ring() -> None:
            if self.deadline and threading.current_thread() is not threading.main_thread():
                self.received = self.received or signal.SIGALRM
            elif self.deadline and not self._has_raised and (self.received is None or self.is_late):
                self._handle(signal.SIGALRM, None)

        self.deadline = deadline
        with deadline.alarm(ring) if deadline else nullcontext():
            yield

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Inside the block, the first signal only sets `received`. A second signal still raises."""
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False

    def raise_if_received(self) -> None:
        if self.received is not None:
            self._has_raised = True
            raise KeyboardInterrupt(self.received)

    def _handle(self, number: int, _frame: FrameType | None) -> None:
        is_first, self.received = self.received is None, signal.Signals(number)
        if not (self._deferring and is_first):
            self.raise_if_received()
