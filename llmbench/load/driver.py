"""Paces one shard. Every deadline counts from one origin, so that lateness never adds up."""

import asyncio
import socket
import time
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from llmbench.load.event_loop import EventLoop
from llmbench.load.http import Exchange, Sender, open_sender
from llmbench.load.lookahead import Lookahead
from llmbench.load.process_setup import raise_file_limit, undisturbed
from llmbench.load.recording import blank_record, note_reply, note_times
from llmbench.load.shard import Shard
from llmbench.plan import Conversation, Synthetic
from llmbench.records import Record, WorkerStats

LEAD_S = 0.01
TICK_S = 0.01
QUIET_S = 0.01  # this long before and after a send, nothing else should run
STARTS_AT_ONCE = 16  # of a burst, so that its first requests leave before its last are set up
UNANSWERED_IN_A_ROW = {"timeout": 2, "error": 3}


@dataclass(frozen=True)
class Hooks:
    """How a driver meets whoever runs it. All but `origin` are called on its event loop, and must be quick."""

    origin: Callable[[float], float]
    """Called once all is ready, with the notice needed in seconds. Gives the origin on the monotonic clock."""
    on_record: Callable[[Record], None]
    stop_reason: Callable[[], str | None]
    """A reason ends the load at once, and cancels the requests in flight."""
    should_drain: Callable[[], bool] = lambda: False
    """Once true, no new conversation starts and those in flight finish. The load counts as complete."""


def drive(shard: Shard, hooks: Hooks) -> WorkerStats:
    is_open_loop = bool(shard.conversations) and shard.conversations[0].turns[0].at_s is not None
    users = min(shard.concurrency or len(shard.conversations), len(shard.conversations))
    raise_file_limit(None if is_open_loop else users)
    lookahead = Lookahead(shard)

    async def run() -> WorkerStats:
        async with open_sender(shard.target, shard.bodies.path, shard.client) as sender:
            return await _Driver(shard, hooks, sender).run(lookahead, None if is_open_loop else users)

    with undisturbed(), asyncio.Runner(loop_factory=EventLoop) as runner:
        return runner.run(run())


class _StoppedError(Exception):
    pass


class _Driver:
    def __init__(self, shard: Shard, hooks: Hooks, sender: Sender) -> None:
        self._shard, self._hooks, self._sender = shard, hooks, sender
        self._slots: asyncio.Semaphore | None = None
        self._live: set[Exchange] = set()
        self._loop_delays_s = array("f", [0])
        self._stopped: str | None = None
        self._next_send_s = self._last_send_s = self._heard_s = self._last_strike_s = 0.0
        self._strikes = 0
        self._origin_s = hooks.origin(LEAD_S)

    async def run(self, lookahead: Lookahead, users: int | None) -> WorkerStats:
        cpu_s, wall_s = time.process_time(), time.monotonic()
        try:
            async with asyncio.TaskGroup() as everything:
                helpers = [
                    everything.create_task(job) for job in (self._watch(), lookahead.refill(self._is_quiet))
                ]
                async with asyncio.TaskGroup() as conversations:
                    if users is None:
                        await self._open_loop(iter(lookahead), conversations)
                    else:
                        await self._closed_loop(iter(lookahead), conversations, users)
                for helper in helpers:
                    helper.cancel()
        except ExceptionGroup as faults:
            if (unexpected := faults.split(_StoppedError)[1]) is not None:
                raise _first(unexpected) from None
        return WorkerStats(
            host=socket.gethostname(),
            clock=self._sender.sockets.clock,
            cpu_s=time.process_time() - cpu_s,
            wall_s=time.monotonic() - wall_s,
            p99_loop_delay_ms=1000 * float(np.percentile(self._loop_delays_s, 99)),
            max_loop_delay_ms=1000 * max(self._loop_delays_s),
            stopped=self._stopped,
        )

    async def _open_loop(self, queue: Iterator[tuple[Conversation, bytes]], tasks: asyncio.TaskGroup) -> None:
        if self._shard.concurrency is not None:
            self._slots = asyncio.Semaphore(self._shard.concurrency)
        unblocked_s = 0.0
        for count, (conversation, body) in enumerate(queue, 1):
            self._next_send_s = due_s = self._origin_s + (conversation.turns[0].at_s or 0)
            await _sleep_until(due_s)
            # Waiting here, not in a task each, keeps a long queue's bodies unbuilt.
            unblocked_s = max(unblocked_s, await self._take_slot())
            if self._hooks.should_drain():
                return
            tasks.create_task(self._converse(conversation, [body], due_s, max(due_s, unblocked_s)))
            if count % STARTS_AT_ONCE == 0:
                await asyncio.sleep(0)

    async def _closed_loop(
        self, queue: Iterator[tuple[Conversation, bytes]], tasks: asyncio.TaskGroup, users: int
    ) -> None:
        """Each user keeps a slot through a whole conversation, think time included."""
        end_s = self._origin_s + (self._shard.duration_s or np.inf)
        self._next_send_s = np.inf

        async def user() -> None:
            free_s = self._origin_s
            while free_s < end_s and not self._hooks.should_drain() and (item := next(queue, None)):
                free_s = await self._converse(item[0], [item[1]], free_s, free_s)

        await _sleep_until(self._origin_s)
        for count in range(1, users + 1):
            tasks.create_task(user())
            if count % STARTS_AT_ONCE == 0:
                await asyncio.sleep(0)

    async def _converse(
        self, conversation: Conversation, bodies: list[bytes], due_s: float, ready_s: float
    ) -> float:
        """Returns when it ended. The first turn has its slot already, and `bodies` lets go of its body."""
        answers: list[str] = []
        ended_s = 0.0
        for index, turn in enumerate(conversation.turns):
            if index:
                due_s = ended_s + turn.think_s if turn.at_s is None else self._origin_s + turn.at_s
                bodies.append(self._shard.bodies.encode(conversation, index, answers))
                await _sleep_until(due_s)
                ready_s = max(due_s, ended_s, await self._take_slot())
            record = blank_record(self._shard, conversation, index)
            record.scheduled_s = round(due_s - self._origin_s, 6)
            record.ready_s = round(ready_s - self._origin_s, 6)
            ended_s, answer = await self._request(record, bodies, turn.max_tokens)
            answers.append(answer)
            if record.status != "ok" and turn.answer is None and not isinstance(turn.prompt, Synthetic):
                self._abandon(conversation, index)
                break
        return ended_s

    async def _request(self, record: Record, bodies: list[bytes], max_tokens: int) -> tuple[float, str]:
        exchange = Exchange()
        self._last_send_s = exchange.started_s
        self._live.add(exchange)
        try:
            try:
                await self._sender.send(exchange, bodies.pop(), max_tokens)
            finally:
                self._live.remove(exchange)
                if self._slots is not None:
                    self._slots.release()
            self._judge_server(exchange)
            return exchange.ended_s, await note_reply(record, exchange, self._shard)
        except asyncio.CancelledError:
            record.error, exchange.ended_s = "the run was stopped", time.monotonic()
            raise
        finally:
            note_times(record, exchange, self._origin_s)
            self._hooks.on_record(record)

    async def _take_slot(self) -> float:
        """Returns when a wait for it ended, or 0 if there was none."""
        if self._slots is None:
            return 0.0
        must_wait = self._slots.locked()
        await self._slots.acquire()
        return time.monotonic() if must_wait else 0.0

    def _abandon(self, conversation: Conversation, failed: int) -> None:
        for index in range(failed + 1, len(conversation.turns)):
            record = blank_record(self._shard, conversation, index)
            record.error = "not sent, since an earlier turn failed"
            self._hooks.on_record(record)

    def _judge_server(self, exchange: Exchange) -> None:
        """Gives up when requests go unanswered one after another, with no byte on any stream meanwhile."""
        if not exchange.unanswered or exchange.fault is None:
            self._heard_s = max(self._heard_s, exchange.ended_s)
            return
        if exchange.started_s < self._last_strike_s:
            return  # it was in flight during the last strike, so it is no news
        heard_s = max(
            [self._heard_s, *(each.tape.heard_s for each in self._live if each.tape.content.total_bytes)]
        )
        self._strikes = 1 if heard_s > self._last_strike_s else self._strikes + 1
        self._last_strike_s = time.monotonic()
        if self._strikes >= UNANSWERED_IN_A_ROW[exchange.fault[0]]:
            self._stopped = self._shard.secrets.mask(f"the server stopped answering ({exchange.fault[1]})")

    def _is_quiet(self) -> bool:
        return self._last_send_s + QUIET_S < time.monotonic() < self._next_send_s - QUIET_S

    async def _watch(self) -> None:
        ticked_s = time.monotonic()
        while (reason := self._stopped or self._hooks.stop_reason()) is None:
            due_s = ticked_s + TICK_S
            await asyncio.sleep(due_s - time.monotonic())
            ticked_s = time.monotonic()
            late_s = max(ticked_s - due_s, 0)
            self._loop_delays_s.append(max(late_s, self._sender.read_delay_s))
            # One more for each tick that a stall swallowed, or a long stall would count as little as a short one.
            self._loop_delays_s.extend(late_s - TICK_S * tick for tick in range(1, int(late_s / TICK_S) + 1))
        self._stopped = reason
        raise _StoppedError


async def _sleep_until(moment_s: float) -> None:
    if (wait_s := moment_s - time.monotonic()) > 0:
        await asyncio.sleep(wait_s)


def _first(fault: BaseException) -> BaseException:
    return _first(fault.exceptions[0]) if isinstance(fault, BaseExceptionGroup) else fault
