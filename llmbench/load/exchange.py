"""The times and the fate of one HTTP request, and the timeouts that end it early."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from llmbench.config.client import ClientConfig
from llmbench.core.records import Status
from llmbench.load.stream_sample import Ticket
from llmbench.load.tape import Tape

CLOSE_GRACE_S = 0.1
CUT_MESSAGE = "the connection was cut in the middle of the reply"


@dataclass(frozen=True, slots=True)
class Patience:
    """When a simulated user gives up on a reply."""

    seconds: float | None = None
    tokens: int | None = None
    count_tokens: Callable[[bytes], int] | None = None
    """Takes the next part of the body, and returns the output tokens so far."""


@dataclass(slots=True, eq=False)
class Exchange:
    """Times are on the monotonic clock."""

    started_s: float
    """When the client took the request up, or its deadline if it was prepared ahead of that."""
    tape: Tape
    sent_s: float | None = None
    uploaded_s: float | None = None
    """When the last byte of a large request left this host."""
    ended_s: float = 0.0
    http_status: int | None = None
    retry_after: str | None = None
    location: str | None = None
    served_by: str | None = None
    """The replica that a router named in the reply."""
    fault: tuple[Status, str] | None = None
    unanswered: bool = False
    """The server refused the connection, dropped it or fell silent."""
    resends: int = 0
    ticket: Ticket | None = None


class Watchdog:
    """Ends an exchange at its timeouts. The timer is set again only when it fires, so a chunk costs no timer call."""

    def __init__(self, exchange: Exchange, limits: ClientConfig, cut_off: asyncio.Timeout) -> None:
        self._exchange, self._limits, self._cut_off = exchange, limits, cut_off
        self._loop = asyncio.get_running_loop()
        self._patience_timer: asyncio.TimerHandle | None = None
        self._is_cancelled = False
        self._timer: asyncio.TimerHandle
        self._look()

    def cancel(self) -> None:
        self._is_cancelled = True
        self._timer.cancel()
        if self._patience_timer is not None:
            self._patience_timer.cancel()

    def give_up_after_s(self, seconds: float) -> None:
        self._patience_timer = self._loop.call_later(
            seconds, self._cut, "gave_up", f"the user gave up after {seconds:g} s"
        )

    def give_up_after_tokens(self, tokens: int, count_tokens: Callable[[bytes], int]) -> None:
        tape, counted_bytes = self._exchange.tape, 0

        def count() -> None:
            nonlocal counted_bytes
            tape.collect()
            part, counted_bytes = bytes(tape.data[counted_bytes:]), len(tape.data)
            if count_tokens(part) >= tokens:
                self._cut("gave_up", f"the user gave up after {tokens} tokens")

        def on_read() -> None:
            self._loop.call_soon(count)  # aiohttp has yet to parse this read

        tape.on_read = on_read
        count()

    def closed(self) -> None:
        """aiohttp reports most closes itself, but leaves the reader waiting after bad chunk framing."""
        self._timer.cancel()
        self._timer = self._loop.call_later(CLOSE_GRACE_S, self._cut, "error", CUT_MESSAGE)

    def overflowed(self) -> None:
        self._cut("error", f"the reply was cut off past {self._exchange.tape.max_bytes:,} bytes")

    def _look(self) -> None:
        exchange, limits, loop = self._exchange, self._limits, self._loop
        idle_at_s = exchange.tape.heard_s + limits.idle_timeout_s
        total_at_s = exchange.started_s + limits.total_timeout_s
        self._timer = loop.call_at(min(idle_at_s, total_at_s), self._look)
        if exchange.fault is not None:
            return  # the user gave up a moment ago, which says nothing about the server
        if loop.time() >= total_at_s:
            exchange.tape.collect()
            exchange.unanswered = not exchange.tape.data
            self._cut("timeout", f"the reply outlasted client.total_timeout_s={limits.total_timeout_s:g}")
        elif loop.time() >= idle_at_s:
            exchange.unanswered = True
            self._cut("timeout", f"nothing arrived for client.idle_timeout_s={limits.idle_timeout_s:g}")

    def _cut(self, status: Status, message: str) -> None:
        if self._exchange.fault is None and not self._is_cancelled:
            self._exchange.fault = (status, message)
            self._cut_off.reschedule(0)
