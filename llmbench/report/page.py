"""What a result says, as finished text. The terminal, HTML and Markdown each lay a page out in their own way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from llmbench.core.checks import Check
from llmbench.report.charts import Chart
from llmbench.report.grid import Grid

Fact = tuple[str, str]
"""A label and its text. An empty label continues the fact above."""


class Headline(NamedTuple):
    label: str
    figure: str
    unit: str


class Excerpt(NamedTuple):
    """A text in three parts, of which the middle one is highlighted."""

    label: str
    before: str
    marked: str = ""
    after: str = ""


class Fold(NamedTuple):
    """Facts that stay folded away until the reader opens them."""

    title: str
    facts: Sequence[Fact]
    aside: str = ""
    excerpts: Sequence[Excerpt] = ()
    """They stand side by side, below the facts."""
    is_open: bool = False


@dataclass(frozen=True)
class Section:
    """A section that holds nothing is left out. Only HTML has charts and folds, so they are made on demand."""

    title: str
    grids: Sequence[Grid] = ()
    facts: Sequence[Fact] = ()
    charts: Callable[[], Sequence[Chart]] = list
    folds: Callable[[], Sequence[Fold]] = list
    note: str = ""
    """How to read the charts or the folds. A table has a note of its own."""
    is_private: bool = False
    """It holds prompts or a server's words, so Markdown leaves it out: a comment may be read by anyone."""


@dataclass(kw_only=True)
class Page:
    title: str
    answer: list[str]
    """Short paragraphs. The first is the answer itself."""
    checks: list[Check] = field(default_factory=list)
    setup: list[Fact] = field(default_factory=list)
    """What was run."""
    command: str = ""
    """The command that measures it again, or one on each line."""
    method: str = ""
    """What the answer rests on."""
    headlines: list[Headline] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)
    prompts: list[str] = field(default_factory=list)
    """Texts of the config that go into requests. A command or a variant's name may hold one, and Markdown cuts it."""
