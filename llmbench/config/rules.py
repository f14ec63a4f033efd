"""Constraints on config values. A key states its own on its field, and each error names the key and what is allowed.

@dataclass
class SearchConfig(Section):
    section = "search"
    precision: Annotated[float, Positive(1)] = 0.1
"""

import difflib
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, get_type_hints

from llmbench.core.errors import UserError


class Rule:
    """`str(rule)` says what is allowed, for errors and for the reference page. None passes every rule."""

    def allows(self, value: Any) -> bool:
        raise NotImplementedError

    def require(self, key: str, value: Any) -> None:
        if value is not None and not self.allows(value):
            raise UserError(f"{key} must be {self}, not {value!r}")


@dataclass(frozen=True)
class Between(Rule):
    """NaN and infinity never pass."""

    low: float
    high: float = math.inf

    def allows(self, value: float) -> bool:
        return self.low <= value <= self.high and value != math.inf

    def __str__(self) -> str:
        if self.high == math.inf:
            return f"a finite number of at least {self.low:.10g}"
        return f"in [{self.low:.10g}, {self.high:.10g}]"


@dataclass(frozen=True)
class Positive(Rule):
    high: float = math.inf

    def allows(self, value: float) -> bool:
        return 0 < value <= self.high and value != math.inf

    def __str__(self) -> str:
        return "a finite number above 0" if self.high == math.inf else f"in (0, {self.high:.10g}]"


@dataclass(frozen=True)
class Count(Rule):
    """For a field that Hydra leaves untyped. `words` may stand in place of the number."""

    high: int
    words: tuple[str, ...] = ()

    def allows(self, value: Any) -> bool:
        return value in self.words or (type(value) is int and 1 <= value <= self.high)

    def __str__(self) -> str:
        return " or ".join([f"a whole number in [1, {self.high}]", *self.words])


@dataclass(frozen=True)
class CountOrRange(Rule):
    high: int

    def allows(self, value: Any) -> bool:
        ends = value if isinstance(value, list) else [value, value]
        return len(ends) == 2 and all(map(Count(self.high).allows, ends)) and ends[0] <= ends[1]

    def require(self, key: str, value: Any) -> None:
        if not self.allows(value):
            raise UserError(f"{key} must be {self}, not {value!r}")

    def __str__(self) -> str:
        return f"{Count(self.high)}, or [low,high]"


@dataclass(frozen=True, eq=False)
class OneOf(Rule):
    choices: Collection[str]

    def require(self, key: str, value: str | None) -> None:
        if value is not None and value not in self.choices:
            hint = suggest(value, self.choices)
            raise UserError(f"{key} cannot be {value!r}.{hint} Valid: {', '.join(self.choices)}")

    def __str__(self) -> str:
        return f"one of {', '.join(self.choices)}"


@dataclass(frozen=True)
class Needs:
    """Marks a key that has an effect only with `option`. `is_chosen` takes the key's section."""

    option: str
    is_chosen: Callable[[Any], bool]

    def __str__(self) -> str:
        return f"needs {self.option}"


class Section:
    """The base of a config dataclass. A subclass extends `__post_init__` for rules that involve several keys."""

    section: ClassVar[str] = ""
    """The dotted key of the section, such as `engine.gpu`."""

    def __post_init__(self) -> None:
        for name, marks in constraints_of(type(self)).items():  # type: ignore[arg-type]
            for rule in marks:
                if isinstance(rule, Rule):
                    rule.require(f"{self.section}.{name}".lstrip("."), getattr(self, name))


@cache
def constraints_of(schema: type) -> dict[str, tuple[Any, ...]]:
    """What stands in the `Annotated` of each field that has one."""
    hints = get_type_hints(schema, include_extras=True)
    return {name: hint.__metadata__ for name, hint in hints.items() if hasattr(hint, "__metadata__")}


def require_range(key: str, value: float | None, low: float, high: float = math.inf) -> None:
    """For a value that is no field, or whose limit is another key's value."""
    Between(low, high).require(key, value)


def require_choice(key: str, value: str | None, choices: Collection[str]) -> None:
    OneOf(choices).require(key, value)


def suggest(word: str, choices: Collection[str], prefix: str = "") -> str:
    close = difflib.get_close_matches(word, choices, n=1)
    return f" Did you mean {prefix}{close[0]}?" if close else ""
