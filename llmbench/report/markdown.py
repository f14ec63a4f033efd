"""A page as Markdown, for a pull request's comment or MLflow's description. Text is never read as markup."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from llmbench.core.redaction import without_quotes
from llmbench.report.grid import Grid, one_line, plain
from llmbench.report.page import Fact, Page

SYNTAX = re.compile(r"[\\`*\[\]<>|&~$#!@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
CUT_SHORT = "report.html has the rest."


def write_markdown(page: Page, path: Path) -> None:
    path.write_text(markdown_of(page), encoding="utf-8")


def markdown_of(page: Page, max_chars: int = 65_000) -> str:
    """Holds no prompt and none of a server's words. The default limit is that of a comment on GitHub."""
    text = ""
    for block in filter(None, _Writer(page.prompts).blocks(page)):
        if len(text) + len(block) + len(CUT_SHORT) + 3 > max_chars:
            return f"{text}{CUT_SHORT}\n"
        text += f"{block}\n\n"
    return text[:-1]


def markdown_text(text: str) -> str:
    return SYNTAX.sub(r"\\\g<0>", one_line(text))


class _Writer:
    def __init__(self, prompts: Sequence[str]) -> None:
        # A prompt is found by its words, since a command line and a list's text each escape it in their own way.
        worded = [
            words for each in sorted(prompts, key=len, reverse=True) if (words := re.findall(r"\w+", each))
        ]
        self._prompts = [re.compile(r"(?:\\[nrt]|\W)+".join(words)) for words in worded]

    def blocks(self, page: Page) -> Iterator[str]:
        yield page.title and f"## {self._text(page.title)}"
        yield from map(self._text, page.answer)
        yield from (f"> **Warning** {self._text(f'({each.name}) {each.message}')}" for each in page.checks)
        yield self._text(page.method)
        for section in page.sections:
            if not section.is_private:
                yield self._facts(section.title, section.facts)
                yield from map(self._table, section.grids)
        yield self._facts("What was run", page.setup)
        yield "\n".join(f"    {plain(line)}" for line in self._public(page.command).splitlines())

    def _facts(self, title: str, facts: Sequence[Fact]) -> str:
        """As a table, since Markdown would read a list that is followed by the command as one item."""
        rows = [["", ""], [":--", ":--"], *([*map(self._text, fact)] for fact in facts)]
        return f"### {self._text(title)}\n\n{_rows(rows)}" if facts else ""

    def _table(self, grid: Grid) -> str:
        header, *rows = [[*map(self._text, row)] for row in (grid.header, *grid.rows)]
        table = _rows([header, [":--", *["--:"] * (len(header) - 1)], *rows])
        return "\n\n".join(filter(None, [f"### {self._text(grid.title)}", table, self._text(grid.note)]))

    def _text(self, text: str) -> str:
        return markdown_text(self._public(text))

    def _public(self, text: str) -> str:
        text = without_quotes(text)
        for number, prompt in enumerate(self._prompts, start=1):
            text = prompt.sub(f"(text {number})", text)
        return text


def _rows(rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
