"""A page as HTML: one file with no script, which loads nothing and links only to the reports of its own runs."""

import os
import re
from collections import Counter
from functools import cache
from pathlib import Path
from urllib.parse import quote, unquote

import jinja2

from llmbench.report.grid import plain, tone_of
from llmbench.report.page import Page

MAX_TEXT_CHARS = 3000
CHART_LINK = re.compile(r'<a xlink:href="folder:([^"]*)"')


def write_html(page: Page, path: Path) -> None:
    path.write_text(html_of(page, path.parent), encoding="utf-8")


def html_of(page: Page, place: Path = Path()) -> str:
    """Links are relative to the folder `place`, so that they still work when a whole result is moved."""
    headings = Counter[str]()

    def link(folder: Path | str) -> str:
        return quote(Path(os.path.relpath(Path(folder, "report.html"), place)).as_posix())

    def linked(svg: str) -> str:
        return CHART_LINK.sub(lambda found: f'<a href="{link(unquote(found[1]))}"', svg)

    def anchor(heading: str) -> str:
        headings[name := "-".join(re.findall(r"[^\W_]+", heading.lower()))] += 1
        return name if headings[name] == 1 else f"{name}-{headings[name]}"

    return _template().render(page=page, link=link, linked=linked, anchor=anchor, tone_of=tone_of)


def without_links(html: str) -> str:
    """For MLflow's viewer and a notebook. They show a page in a sandboxed frame, which any link would blank."""
    return re.sub(r"<a [^>]*>", "<a>", html)


def _as_text(value: object) -> object:
    """Every value that the template shows passes through here, and is then escaped."""
    if hasattr(value, "__html__"):
        return value
    text = str(value)
    rest = f"… ({len(text) - MAX_TEXT_CHARS:,} more characters)" if len(text) > MAX_TEXT_CHARS else ""
    return plain(text[:MAX_TEXT_CHARS]) + rest


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("llmbench.report"),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html")
