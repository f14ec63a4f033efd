"""`llmbench gate`: one command that measures two builds, decides, and writes what a CI job posts."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path

from llmbench.api import commands
from llmbench.api.outputs import Outputs
from llmbench.comparison.comparison import Comparison
from llmbench.comparison.margins import parse_margins
from llmbench.config.compose.secrets import mask_override
from llmbench.config.run import RunConfig
from llmbench.config.study import require_labels
from llmbench.core.errors import UserError
from llmbench.report import terminal
from llmbench.report.gate_view import gate_cases
from llmbench.report.progress import is_quiet
from llmbench.report.setup_view import command_line
from llmbench.report.views import page_of
from llmbench.results import SweepResult

ROOTS = {each.name for each in fields(RunConfig)} | {"hydra", "experiment"}
SAVED_NOTE = "These results were saved earlier, and this command sent no request."


@dataclass(frozen=True)
class GateArguments:
    words: Sequence[str]
    """Overrides, or the names of saved results."""
    margins: str | None = None
    labels: Sequence[str] = ()
    config_dir: str | None = None
    config_name: str = "config"
    drift_pct: float | None = None
    tracking_uri: str | None = None

    @property
    def command(self) -> list[str]:
        flags = {
            "--margins": self.margins,
            "--labels": ",".join(self.labels) or None,
            "--config-dir": self.config_dir,
            "--config-name": None if self.config_name == "config" else self.config_name,
            "--drift-pct": None if self.drift_pct is None else f"{self.drift_pct:g}",
        }
        given = [word for flag, value in flags.items() if value is not None for word in (flag, value)]
        return ["gate", *map(_shown, self.words), *given]


def gate(asked: GateArguments, outputs: Outputs, started_s: float) -> tuple[Comparison, Path | None]:
    """Returns the comparison, and the folder that it was measured into. `started_s` is on the monotonic clock."""
    with outputs.answering(command := command_line(asked.command)):
        if asked.margins is not None:
            parse_margins(asked.margins)
        require_labels(asked.labels)
        saved = [each for each in asked.words if _is_saved(each)]
        if not asked.words or 0 < len(saved) < len(asked.words):
            raise UserError(
                "A gate takes either KEY=VALUE overrides that give two variants, as in engine.url=OLD,NEW, or saved "
                "results, and not both. Put a value that has spaces in quotes"
            )
        if saved:
            comparison, folder = _judge(asked), None
            page = page_of(comparison, as_gate=True)
            page.answer.append(SAVED_NOTE)
        else:
            result = _measure(asked, started_s)
            comparison, folder, page = result.comparison, result.path, page_of(result, as_gate=True)
            page.answer += [each.partition("\n")[0] for each in result.listing.failures]
        page.command = command
        outputs.write(page, gate_cases(comparison))
    if saved and not is_quiet():
        terminal.print_page(page)
    return comparison, folder


def _judge(asked: GateArguments) -> Comparison:
    compared = commands.compare(
        commands.CompareArguments(
            list(asked.words), [], asked.margins, [], asked.drift_pct, asked.tracking_uri, asked.labels
        )
    )
    if not isinstance(compared, Comparison):
        raise UserError("A gate compares runs at one load, so it cannot judge a search")
    return compared


def _measure(asked: GateArguments, started_s: float) -> SweepResult:
    from llmbench.config.compose import CommandLine
    from llmbench.config.compose.labels import quoted

    if asked.drift_pct is not None:
        raise UserError(
            "The drift in percent is for saved results. A gate that measures cancels the drift itself"
        )
    own = ["verdict.gate=true"]
    own += [f"verdict.margins={quoted(asked.margins)}"] if asked.margins else []
    own += [f"verdict.labels=[{','.join(map(quoted, asked.labels))}]"] if asked.labels else []
    own += [f"mlflow.tracking_uri={quoted(asked.tracking_uri)}"] if asked.tracking_uri else []
    line = CommandLine(["verdict=paired", *asked.words, *own], True, asked.config_dir, asked.config_name)
    invocation = commands.compose_to_measure(line)
    if invocation.tuning or any(job.config.search.name != "none" for job in invocation.jobs):
        raise UserError("A gate compares variants at one load, so it takes no search and no sweeper plugin")
    name = "gate " + (" against ".join(reversed(asked.labels)) or " ".join(map(mask_override, asked.words)))
    result = commands.execute(replace(invocation, command=asked.command, name=name, started_s=started_s))
    assert isinstance(result, SweepResult)
    if not result.has_answer:
        raise UserError(f"Nothing was measured. {' '.join(result.failures)}")
    return result


def _is_saved(word: str) -> bool:
    return _is_folder(word) or not ("=" in word or word.startswith("~"))


def _shown(word: str) -> str:
    """A stray word may be a part of a secret that was left without quotes."""
    is_override = "=" in word and re.split(r"[./@=]", word.lstrip("+~"))[0] in ROOTS
    is_result = re.fullmatch(r"[0-9a-f]{32}", word) or _is_folder(word)
    return mask_override(word) if is_override or is_result else "..."


def _is_folder(word: str) -> bool:
    return os.path.isdir(word)  # noqa: PTH112 - pathlib would raise for a long override, and quote it
