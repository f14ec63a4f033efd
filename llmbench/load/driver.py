"""Sends one shard from this process. Each lane has a pacer, and a periodic tick looks for a reason to stop."""

import asyncio
import math
import socket
import time
from array import array
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from llmbench.core.records import Record, WorkerStats
from llmbench.load.courier import HttpCourier
from llmbench.load.event_loop import EventLoop
from llmbench.load.host import CpuMeter
from llmbench.load.http import Sender, open_sender
from llmbench.load.lookahead import Lookahead
from llmbench.load.pacing import Pacer
from llmbench.load.process_setup import make_room_for, require_files, undisturbed
from llmbench.load.shard import Shard
from llmbench.load.slots import BorrowedSlots, SlotMessage, Slots

TICK_S = 0.01
FEW_HANDSHAKES = 16
QUIET_S = 0.005  # bodies are encoded when the next write is at least this far off
ENCODE_SLICE_S = 0.0005  # the time that each tick may spend on encoding bodies
LONG_ENCODE_SLICE_S = 0.002  # the same, when few encoded bodies are left


@dataclass(frozen=True)
class LoadHooks:
    """The caller's callbacks. All but `origin` are called on the load's event loop, so they must be quick."""

    origin: Callable[[float], float]
    """Takes the seconds of notice that the load needs, and returns its start time on the monotonic clock."""
    on_record: Callable[[Record], None]
    stop_reason: Callable[[], str | None]
    """A reason ends the load at once, and cancels the requests in flight."""
    should_drain: Callable[[], bool] = lambda: False
    """Once true, no new conversation starts and those in flight finish. The load counts as complete."""
    max_lead_s: float = math.inf
    """Limits the notice that a load in this process takes for opening its first connections."""


class BrokerLink(Protocol):
    """A worker's connection to the main process, which holds the concurrency caps that several workers share."""

    on_grant: Callable[[int, float], None]
    """Set by the driver. Any thread may call it, with a lane's index and the time at which the slot became free."""

    def tell_broker(self, message: SlotMessage, /) -> None: ...


def drive(shard: Shard, hooks: LoadHooks, broker: BrokerLink | None = None) -> WorkerStats:
    async def run() -> WorkerStats:
        async with open_sender(shard.targets, shard.client, shard.awaits_ends) as sender:
            if shard.is_secure and len(replicas := shard.first_replicas()) > FEW_HANDSHAKES:
                await sender.open_spares(replicas)
            return await _Driver(shard, hooks, sender, broker).run()

    with undisturbed():
        closed_loops = [lane for lane in shard.lanes if not lane.is_open_loop]
        require_files(sum(max((users for _, users in lane.steps), default=0) for lane in closed_loops))
        make_room_for(sum(lane.most_at_once for lane in shard.lanes))
        with asyncio.Runner(loop_factory=EventLoop) as runner:
            return runner.run(run())


class _StoppedError(Exception):
    pass


class _Driver:
    def __init__(self, shard: Shard, hooks: LoadHooks, sender: Sender, broker: BrokerLink | None) -> None:
        self._hooks, self._sender = hooks, sender
        self._loop_delays_s = array("f", [0])
        self._stopped: str | None = None
        self._lookaheads = [Lookahead(lane, shard.bodies, len(shard.lanes)) for lane in shard.lanes]
        slots = [Slots(lane.steps) for lane in shard.lanes] if broker is None else self._borrow(shard, broker)
        self._origin_s = hooks.origin(min(sender.lead_s, hooks.max_lead_s))
        self._courier = HttpCourier(shard, sender, self._origin_s, hooks.on_record)
        self._pacers = [
            Pacer(lane, own_slots, lookahead.take, self._courier, self._origin_s, hooks.should_drain)
            for lane, own_slots, lookahead in zip(shard.lanes, slots, self._lookaheads, strict=True)
        ]

    async def run(self) -> WorkerStats:
        meter = CpuMeter()
        try:
            async with asyncio.TaskGroup() as everything:
                watch = everything.create_task(self._watch())
                async with asyncio.TaskGroup() as lanes:
                    for pacer in self._pacers:
                        lanes.create_task(pacer.run())
                watch.cancel()
        except ExceptionGroup as faults:
            if (unexpected := faults.split(_StoppedError)[1]) is not None:
                raise _first(unexpected) from None
        used = meter.read()
        return WorkerStats(
            host=socket.gethostname(),
            clock=self._sender.sockets.clock,
            cpu_s=used.cpu_s,
            wall_s=used.wall_s,
            p99_loop_delay_ms=1000 * float(np.percentile(self._loop_delays_s, 99)),
            max_loop_delay_ms=1000 * max(self._loop_delays_s),
            stopped=self._stopped,
            host_cores=used.host_cores,
            host_cpu_share=used.host_cpu_share,
            cpu_wait_s=used.cpu_wait_s,
        )

    def _borrow(self, shard: Shard, broker: BrokerLink) -> list[BorrowedSlots]:
        slots = [
            BorrowedSlots(index, lane.steps, broker.tell_broker) for index, lane in enumerate(shard.lanes)
        ]

        def on_grant(lane: int, free_s: float) -> None:
            with suppress(RuntimeError):  # the loop has closed, and the broker takes the slot back itself
                self._sender.loop.call_soon_threadsafe(slots[lane].receive, free_s)

        broker.on_grant = on_grant
        return slots

    async def _watch(self) -> None:
        ticked_s = time.monotonic()
        while (reason := self._courier.server_silence or self._hooks.stop_reason()) is None:
            due_s = ticked_s + TICK_S
            await asyncio.sleep(due_s - time.monotonic())
            ticked_s = time.monotonic()
            self._note_delay(max(ticked_s - due_s, 0))
            if self._hooks.should_drain():
                for pacer in self._pacers:
                    pacer.drain()
            self._encode_ahead()
        self._stopped = reason
        raise _StoppedError

    def _note_delay(self, late_s: float) -> None:
        self._loop_delays_s.append(max(late_s, self._sender.read_delay_s))
        # Add a sample for each tick that a stall skipped. Otherwise a long stall would weigh as little as a short one.
        self._loop_delays_s.extend(late_s - TICK_S * tick for tick in range(1, int(late_s / TICK_S) + 1))

    def _encode_ahead(self) -> None:
        for lookahead in self._lookaheads:
            if self._sender.loop.until_next_write_s() > QUIET_S:
                lookahead.fill(LONG_ENCODE_SLICE_S if lookahead.is_low else ENCODE_SLICE_S)


def _first(fault: BaseException) -> BaseException:
    return _first(fault.exceptions[0]) if isinstance(fault, BaseExceptionGroup) else fault
