"""A saved run as a typed result. Each part is read or computed when it is first asked for."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from llmbench.config.run import with_defaults
from llmbench.core.checks import Check
from llmbench.core.records import Outcome, Provenance
from llmbench.core.run_folder import RunFolder
from llmbench.measure.summary import Analysis, Summary, analyse


@dataclass(frozen=True)
class RunResult:
    folder: RunFolder

    @property
    def path(self) -> Path:
        return self.folder.path

    @cached_property
    def config(self) -> dict[str, Any]:
        """With secrets masked. A key that did not exist when the run was saved has its default."""
        return with_defaults(self.folder.read_config())

    @cached_property
    def provenance(self) -> Provenance:
        return self.folder.read_provenance()

    @cached_property
    def analysis(self) -> Analysis:
        return analyse(self.folder)

    @cached_property
    def summary(self) -> Summary:
        """A summary without a status is older than the checks' consequences, so it is computed again."""
        saved = self.folder.read_summary()
        return Summary(saved) if saved and "status" in saved else self.analysis.summary

    @property
    def status(self) -> Outcome:
        return self.summary.status

    @property
    def checks(self) -> list[Check]:
        return self.summary.checks

    @property
    def failures(self) -> list[str]:
        """Why the status is not `ok`."""
        return [each.message for each in self.checks if each.name in ("partial", "too_many_failures")]

    @property
    def has_answer(self) -> bool:
        return self.folder.holds_run()

    def save(self) -> None:
        """Writes the summary afresh from the records."""
        self.folder.write_summary(self.analysis.summary)
        vars(self).pop("summary", None)
