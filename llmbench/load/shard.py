"""One worker's part of a plan, with all that it needs to send it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Protocol

from llmbench.config.client import ClientConfig
from llmbench.plan import Conversation, Plan, Turn
from llmbench.redaction import Secrets
from llmbench.target import Target


class Bodies(Protocol):
    """Turns turns into request bodies. It is pickled for other processes."""

    @property
    def path(self) -> str: ...

    def encode(self, conversation: Conversation, turn: int, answers: Sequence[str]) -> bytes: ...

    def asked_tokens(self, turn: Turn) -> tuple[int | None, int | None]:
        """The exact lengths of prompt and output that were wanted, if any."""

    def count_tokens(self, text: str) -> int | None: ...


@dataclass(frozen=True)
class Shard:
    conversations: Sequence[Conversation]
    concurrency: int | None
    duration_s: float | None
    target: Target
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
        """A whole plan. `sticky` keeps each conversation on one of the targets."""
        return cls(plan.conversations, plan.concurrency, plan.duration_s, targets[0], bodies, client, secrets)


def split(whole: Shard, workers: int) -> list[Shard]:
    """Deals out whole conversations in turn. The cap is divided, and each worker's load follows its share."""
    slots = whole.concurrency or workers
    workers = max(1, min(workers, slots, len(whole.conversations)))
    dealt: list[list[Conversation]] = [[] for _ in range(workers)]
    for conversation, slot in zip(whole.conversations, cycle(range(slots)), strict=False):
        dealt[slot % workers].append(conversation)
    return [
        replace(
            whole,
            conversations=conversations,
            concurrency=whole.concurrency and len(range(worker, slots, workers)),
            worker=worker,
        )
        for worker, conversations in enumerate(dealt)
    ]
