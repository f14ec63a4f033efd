"""The loop that a sweep, a paired comparison and a capacity search share."""

from collections.abc import Callable
from typing import Protocol, TypeVar

Choice = TypeVar("Choice")
Result = TypeVar("Result", contravariant=True)


class Study(Protocol[Choice, Result]):
    def choose(self) -> Choice | None:
        """The next measurement to take, or None when the study has its answer or has spent its budget."""

    def learn(self, choice: Choice, result: Result) -> None: ...


def conduct(study: Study[Choice, Result], take: Callable[[Choice], Result]) -> None:
    while (choice := study.choose()) is not None:
        study.learn(choice, take(choice))
