"""The loop that a paired comparison and a capacity search share. Tests drive it in simulated time."""

from collections.abc import Callable
from typing import Protocol, TypeVar

Step = TypeVar("Step")
Result = TypeVar("Result", contravariant=True)


class Chooser(Protocol[Step, Result]):
    def choose(self) -> Step | None:
        """The next measurement to take, or None when the study has its answer or has spent its budget."""

    def learn(self, step: Step, result: Result) -> None: ...


def conduct(study: Chooser[Step, Result], take: Callable[[Step], Result]) -> None:
    """Takes the measurements that the study chooses, until it chooses none."""
    while (step := study.choose()) is not None:
        study.learn(step, take(step))
