"""The files that a command writes on request. Whatever goes wrong, they are this command's own."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from llmbench.core.errors import UserError
from llmbench.report.junit import Case, write_junit
from llmbench.report.markdown import write_markdown
from llmbench.report.page import Page

FilePath = str | os.PathLike[str]


@dataclass(frozen=True)
class Outputs:
    verb: str
    markdown: FilePath | None = None
    junit: FilePath | None = None
    html: FilePath | None = None

    def write(self, page: Page, cases: Sequence[Case] = ()) -> None:
        from llmbench.report.html import write_html

        writers: list[tuple[FilePath | None, Callable[[Path], None]]] = [
            (self.markdown, lambda path: write_markdown(page, path)),
            (self.junit, lambda path: write_junit(f"llmbench {self.verb}", cases, path)),
            (self.html, lambda path: write_html(page, path)),
        ]
        faults = []
        for name, write in writers:
            try:
                if name is not None:
                    Path(name).parent.mkdir(parents=True, exist_ok=True)
                    write(Path(name))
            except OSError as fault:
                faults.append(f"{os.fspath(name or '')} could not be written ({fault.strerror})")
        if faults:
            raise UserError(". ".join(faults))

    @contextmanager
    def answering(self, command: str = "") -> Iterator[None]:
        """Until the block has written its answer, the files say why there is none. That holds after SIGKILL too."""
        started = f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC"

        def explain(why: str) -> None:
            sentence = f"llmbench {self.verb} has no answer. {why}"
            page = Page(title="No answer", answer=[sentence], setup=[("Date", started)], command=command)
            self.write(page, [Case("llmbench", self.verb, "error", sentence)])

        explain("It is still running, or it was killed before it could end.")
        try:
            yield
        except BrokenPipeError:
            raise  # only the reader of the terminal's output has gone
        except (Exception, KeyboardInterrupt) as fault:
            with suppress(UserError):  # the first fault is the one to report
                explain(_cause(fault))
            raise


def _cause(fault: BaseException) -> str:
    if isinstance(fault, KeyboardInterrupt):
        return "It was interrupted."
    if isinstance(fault, UserError | OSError):
        first_line = str(fault).partition("\n")[0]  # the others may quote an engine's log
        return f"It stopped with this error: {first_line}"
    return f"It stopped with an unexpected {type(fault).__name__}. The job's log has the traceback."
