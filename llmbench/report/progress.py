"""Messages while a command runs: a live line on a terminal, and plain lines when piped."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from rich.console import Console
from rich.text import Text

from llmbench.core.records import Metrics, Record
from llmbench.measure.metrics import find_metric
from llmbench.report.grid import number, percent, plain

LIVE_EVERY_S = 0.5
PIPED_EVERY_S = 60.0  # a log needs only a sign of life
BAR_CELLS = 20
BRIEF_METRICS = ("output_throughput", "inputs_per_s", "median_ttft_ms", "median_tpot_ms", "median_e2el_ms")
CLEAR_LINE = "\r\x1b[K"

_is_quiet = ContextVar("is_quiet", default=False)  # of one thread, so the caller's other threads still print


def is_quiet() -> bool:
    return _is_quiet.get()


@contextmanager
def only_warnings() -> Iterator[None]:
    before = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(before)


class Logged(Protocol):
    @property
    def link(self) -> str: ...
    @property
    def ui_command(self) -> str | None: ...


@dataclass
class Progress:
    planned: int | None
    origin_s: float = field(default_factory=time.monotonic)
    done: int = 0
    failed: int = 0
    tokens: int = 0

    def count(self, record: Record) -> None:
        self.done += 1
        self.failed += record.status not in ("ok", "gave_up")
        self.tokens += record.output_tokens or 0

    def line(self, with_bar: bool) -> str:
        elapsed_s = time.monotonic() - self.origin_s
        filled = BAR_CELLS * self.done // (self.planned or 1)
        bar = f"[{'#' * filled:<{BAR_CELLS}}] " if with_bar and self.planned else ""
        of_planned = f"/{self.planned:,}" if self.planned else ""
        rate = self.tokens / elapsed_s if elapsed_s else 0
        return f"{bar}{self.done:,}{of_planned} requests, {self.failed:,} failed, {rate:,.0f} tok/s, {elapsed_s:.0f} s"


@contextmanager
def show_progress(planned: int | None) -> Iterator[Progress]:
    """Writes a plain string, without rich, because this thread shares the interpreter with the load."""
    progress, ended, is_live = Progress(planned), threading.Event(), sys.stderr.isatty()

    def show() -> None:
        while not ended.wait(LIVE_EVERY_S if is_live else PIPED_EVERY_S):
            line = progress.line(with_bar=is_live)
            sys.stderr.write(CLEAR_LINE + line if is_live else line + "\n")
            sys.stderr.flush()

    if planned:
        say(f"Sending {planned:,} requests")
    thread = threading.Thread(target=show, daemon=True)
    if is_quiet():
        yield progress
        return
    thread.start()
    try:
        yield progress
    finally:
        ended.set()
        thread.join()
        if is_live:
            sys.stderr.write(CLEAR_LINE)


def say(message: str, *, is_warning: bool = False) -> None:
    if is_quiet() and not is_warning:
        return
    text = Text(f"Warning: {plain(message)}", style="bold yellow") if is_warning else Text(plain(message))
    Console(stderr=True, force_jupyter=False).print(text, soft_wrap=True)


def say_brief(summary: Metrics) -> None:
    """Prints one line for a job of a sweep. The study's answer explains the checks, once for all its jobs."""
    metrics = (find_metric(key) for key in BRIEF_METRICS)
    figures = [
        f"{each.label}: {number(value)} {each.unit}" for each in metrics if (value := each.read(summary))
    ]
    line = ". ".join([f"{summary['completed']:,} completed, {summary['failed']:,} failed", *figures[:3]])
    attainment = summary.get("slo_attainment")
    say(line if attainment is None else f"{line}. Within the SLO: {percent(attainment)}")
    if names := [check["name"] for check in summary["checks"]]:
        say(f"Checks raised: {', '.join(names)}")


def print_whereabouts(path: Path, logged: Logged | None) -> None:
    if is_quiet():
        return
    lines = [f"Saved in {path}", f"Report:  {path / 'report.html'}"]
    if logged is not None:
        lines.append(f"MLflow:  {logged.link}")
        lines += [f"Open it: {logged.ui_command}"] if logged.ui_command else []
    print(plain("\n".join(["", *lines])), flush=True)
