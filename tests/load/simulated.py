"""Runs the real pacers on a simulated clock, against a server whose every reply takes a known time."""

import asyncio
import selectors
from dataclasses import dataclass
from functools import partial

from llmbench.load.coordinator import broker_for
from llmbench.load.pacing import Arrival, Pacer
from llmbench.load.shard import split, usable_workers
from llmbench.load.slots import BorrowedSlots, Slots
from tests.load.support import PlainBodies, shard_of

LEAD_S = 0.03
ORIGIN_S = 1000.0


class _Clock(selectors.DefaultSelector):
    now_s = ORIGIN_S - 10 * LEAD_S

    def select(self, timeout=None):
        assert timeout is not None, "every task waits, and no timer is left to wake one"
        self.now_s += timeout
        return []


class SimulatedLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.clock = _Clock()
        super().__init__(self.clock)

    def time(self):
        return self.clock.now_s


@dataclass
class Sent:
    due_s: float
    ready_s: float
    handed_over_s: float
    sent_s: float
    ended_s: float
    body: bytes


class Simulation:
    """It is the pacers' courier. `reply(request_id)` gives the seconds that a reply takes, or those and a status."""

    lead_s = LEAD_S

    def __init__(self, plan, reply=lambda _: 1.0, workers=1, drain_at_s=None, message_s=0.0):
        self.sent, self.skipped = {}, {}
        self._reply, self._drain_at_s, self._message_s = reply, drain_at_s, message_s
        self.encode = PlainBodies().request
        whole = shard_of(plan)
        with asyncio.Runner(loop_factory=SimulatedLoop) as runner:
            self._loop = runner.get_loop()
            runner.run(self._run(whole, split(whole, usable_workers(whole, workers))))
            self.lasted_s = self.now_s

    @property
    def now_s(self):
        return self._loop.time() - ORIGIN_S

    def times(self, name="sent_s"):
        return {key: round(getattr(each, name), 6) for key, each in self.sent.items()}

    def at_once(self, moment_s, prefix=""):
        chosen = (each for key, each in self.sent.items() if key.startswith(prefix))
        return sum(each.sent_s <= moment_s < each.ended_s for each in chosen)

    def most_at_once(self, prefix=""):
        return max(self.at_once(each.sent_s + 1e-6, prefix) for each in self.sent.values())

    async def send(self, departure, on_end):
        key = departure.conversation.request_id(departure.turn)
        reply = self._reply(key)
        takes_s, status = reply if isinstance(reply, tuple) else (reply, "ok")
        sent_s = max(self.now_s, departure.ready_s)
        assert key not in self.sent
        self.sent[key] = Sent(
            departure.due_s, departure.ready_s, self.now_s, sent_s, sent_s + takes_s, departure.request.body
        )
        await asyncio.sleep(sent_s + takes_s - self.now_s)
        if on_end is not None:
            on_end(sent_s + takes_s)
        return Arrival(status, sent_s + takes_s, {"role": "assistant", "content": f"to {key}"})

    def skip(self, conversation, turn, cause):
        self.skipped[conversation.request_id(turn)] = cause

    async def _run(self, whole, shards):
        later = partial(self._loop.call_later, self._message_s)
        broker = broker_for(
            whole, shards, lambda worker, lane, at_s: later(slots[worker][lane].receive, at_s)
        )
        slots = [
            [
                BorrowedSlots(index, lane.steps, partial(later, broker.hear, shard.worker))
                if len(shards) > 1
                else Slots(lane.steps)
                for index, lane in enumerate(shard.lanes)
            ]
            for shard in shards
        ]

        def follow_steps():
            if (next_s := broker.advance(self.now_s, LEAD_S)) is not None:
                self._loop.call_at(ORIGIN_S + next_s + 1e-9, follow_steps)

        self._loop.call_at(ORIGIN_S - LEAD_S, follow_steps)
        pacers = [
            self._pacer(lane, own)
            for shard in shards
            for lane, own in zip(shard.lanes, slots[shard.worker], strict=True)
        ]
        await asyncio.gather(*(pacer.run() for pacer in pacers))

    def _pacer(self, lane, slots):
        requests = (self.encode(each, 0, ()) for each in lane.conversations)
        pacer = Pacer(lane, slots, requests.__next__, self, ORIGIN_S, lambda: False)
        if self._drain_at_s is not None:
            self._loop.call_at(ORIGIN_S + self._drain_at_s, pacer.drain)
        return pacer
