"""What a command line asks for, once it is composed and validated."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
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
    """The overrides that set it apart from the other jobs of its sweep."""
    env: dict[str, str] = field(default_factory=dict, repr=False)
    """`hydra.job.env_set`. A launched engine inherits it, so jobs that differ in it cannot share one."""
    hooks: Callable[[], AbstractContextManager[None]] = field(default=nullcontext, repr=False, compare=False)
    """Run the job inside `with job.hooks():`, which sets `env` and calls Hydra's job callbacks."""

    def environment(self) -> AbstractContextManager[None]:
        return environment(self.env)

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


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets environment variables, and puts back what was there."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
