"""One worker's part of a plan, with all that it needs to send it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import msgspec

from llmbench.config.client import ClientConfig
from llmbench.core.plan import Conversation, Message, Plan
from llmbench.core.plan import Lane as PlannedLane
from llmbench.core.records import Record
from llmbench.core.redaction import Secrets
from llmbench.endpoints.target import Request, Target
from llmbench.load.slots import Steps

STREAM_TOKENS_PER_S = 100  # assumed of a server before it has been measured
RAMP_MARGIN = 1.5
MAX_RAMP_S = 4.0


class Bodies(Protocol):
    """Makes each turn's request. It is pickled for other processes."""

    def request(self, conversation: Conversation, turn: int, answers: Sequence[Message | None]) -> Request:
        """`answers` has the live answer of each turn, or None if that turn has not ended."""

    def blank_record(self, conversation: Conversation, turn: int) -> Record: ...

    def count_tokens(self, text: str) -> int | None: ...


@dataclass(frozen=True)
class Lane:
    """The conversations of one tenant, or of a whole plan without tenants. They share one concurrency cap."""

    conversations: Sequence[Conversation]
    positions: Sequence[int]
    """Each conversation's place in the lane before it was split among workers."""
    is_open_loop: bool
    cap: int | None
    """The most slots at any time, over all workers. None for an open loop without a cap."""
    steps: Steps
    """The slots that this process owns over time. It must ask the main process for any others."""
    duration_s: float | None

    @classmethod
    def of(cls, plan: PlannedLane) -> "Lane":
        size = len(plan.conversations)
        if not plan.is_open_loop:
            steps = [(at_s, min(users, size)) for at_s, users in plan.user_steps()]
        else:
            steps = [] if plan.concurrency is None else [(0.0, min(plan.concurrency, plan.num_requests))]
        cap = max((slots for _, slots in steps), default=None)
        duration_s = None if plan.is_open_loop else plan.duration_s
        return cls(plan.conversations, range(size), plan.is_open_loop, cap, steps, duration_s)

    @property
    def has_fixed_users(self) -> bool:
        return not self.is_open_loop and len(self.steps) == 1

    @property
    def most_at_once(self) -> int:
        return len(self.conversations) if self.cap is None else min(self.cap, len(self.conversations))


@dataclass(frozen=True)
class Shard:
    lanes: Sequence[Lane]
    outline: Plan
    """The plan without its conversations, for its stages."""
    targets: Sequence[Target]
    sticky: bool
    bodies: Bodies
    client: ClientConfig
    secrets: Secrets
    worker: int = 0

    @classmethod
    def of(
        cls,
        plan: Plan,
        targets: Sequence[Target],
        bodies: Bodies,
        client: ClientConfig,
        secrets: Secrets,
        *,
        sticky: bool = False,
    ) -> "Shard":
        """Makes one shard of a whole plan. `sticky` keeps each conversation on one of the targets."""
        lanes = [Lane.of(part) for part in plan.lanes]
        outline = plan.map_lanes(lambda lane: msgspec.structs.replace(lane, conversations=(), corpus=None))
        return cls(lanes, outline, targets, sticky, bodies, client, secrets)

    @property
    def awaits_ends(self) -> bool:
        """Whether a request may have to wait for a reply to end, or a reply be cancelled at one of its tokens."""
        conversations = (each for lane in self.lanes for each in lane.conversations)
        return any(lane.cap is not None for lane in self.lanes) or any(
            len(each.turns) > 1 or each.turns[0].cancel_after_tokens is not None for each in conversations
        )

    @property
    def is_secure(self) -> bool:
        return any(each.url.startswith("https:") for each in self.targets)

    def first_replicas(self) -> list[int]:
        """The target of each request that is likely to be sent before any reply has ended."""
        found = []
        for lane in self.lanes:
            at_start = lane.steps[0][1] if lane.steps else lane.most_at_once
            for conversation, position in zip(lane.conversations[:at_start], lane.positions, strict=False):
                turn = conversation.turns[0]
                if (turn.at_s or 0) < min(RAMP_MARGIN * turn.max_tokens / STREAM_TOKENS_PER_S, MAX_RAMP_S):
                    found.append(self.replica(position, 0))
        return found

    def replica(self, position: int, turn: int) -> int:
        """The index of a request's target. It follows from the plan alone, whatever the number of workers."""
        return (position + (0 if self.sticky else turn)) % len(self.targets)


def usable_workers(whole: Shard, workers: int) -> int:
    """Limits the workers to the number of conversations that can be in flight at once."""
    return max(1, min(workers, sum(lane.most_at_once for lane in whole.lanes)))


def split(whole: Shard, workers: int) -> list[Shard]:
    """Deals out whole conversations in turn."""
    if workers == 1:
        return [whole]
    lanes: list[list[Lane]] = [[] for _ in range(workers)]
    first = 0
    for lane in whole.lanes:
        for seat, part in enumerate(_split_lane(lane, workers)):
            lanes[(first + seat) % workers].append(part)
        first += lane.most_at_once  # so that small tenants don't all land on worker 0
    return [replace(whole, lanes=own, worker=worker) for worker, own in enumerate(lanes)]


def _split_lane(lane: Lane, workers: int) -> list[Lane]:
    """A closed loop's users are divided, and each worker's conversations follow its share of them."""
    seats = lane.most_at_once if lane.has_fixed_users else workers
    dealt: list[list[int]] = [[] for _ in range(workers)]
    for position in range(len(lane.conversations)):
        dealt[position % seats % workers].append(position)
    return [
        replace(
            lane,
            conversations=[lane.conversations[position] for position in positions],
            positions=positions,
            steps=[(0.0, len(range(worker, seats, workers)))] if lane.has_fixed_users else [],
        )
        for worker, positions in enumerate(dealt)
    ]
