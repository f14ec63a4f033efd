"""What a command line asks for, once it is composed and validated."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from llmbench.config.run import RunConfig
from llmbench.redaction import Secrets, mask_config


@dataclass(frozen=True)
class Job:
    config: RunConfig
    command: list[str]
    """The arguments that run this job alone, with secrets masked."""
    name: str = ""
    """What sets it apart in its sweep."""

    def secrets(self) -> Secrets:
        return Secrets.of_config(asdict(self.config))

    def saved_config(self) -> dict[str, Any]:
        saved: dict[str, Any] = mask_config(asdict(self.config))
        return saved


@dataclass(frozen=True)
class Invocation:
    jobs: list[Job]
    folder: Path
    is_sweep: bool
    swept: list[str]
    """The keys and groups that a sweep varies."""
    name: str
