"""What a command asks for, once its config is composed and validated."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from llmbench.config.masking import config_to_save
from llmbench.config.run import RunConfig
from llmbench.core.errors import UserError
from llmbench.core.redaction import Secrets
from llmbench.core.sweep_folder import Recipe

Hooks = Callable[[], AbstractContextManager[None]]


@dataclass(frozen=True)
class Job:
    config: RunConfig
    command: list[str]
    """The arguments that run this job alone, with secrets masked."""
    name: str = ""
    """The overrides that set it apart from the other jobs of its sweep."""
    env: dict[str, str] = field(default_factory=dict, repr=False)
    """`hydra.job.env_set`. A launched engine inherits it, so jobs that differ in it cannot share one."""
    hooks: Hooks = field(default=nullcontext, repr=False, compare=False)
    """Run the job inside `with job.hooks():`, which sets `env` and calls Hydra's job callbacks."""
    has_callbacks: bool = False
    written: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)
    """The part of the config that reads environment variables, as it was written."""

    def environment(self) -> AbstractContextManager[None]:
        return environment(self.env)

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except UserError as fault:
            raise UserError(f"{fault} (in the job {self.name})" if self.name else str(fault)) from None

    def secrets(self, more: Iterable[str] = ()) -> Secrets:
        config = asdict(self.config)
        config["engine"]["env"] |= self.env
        with self.environment():
            return Secrets.of_config(config, self.written, more)

    def saved_config(self) -> dict[str, Any]:
        return config_to_save(asdict(self.config), self.written)


RunTrial = Callable[[int, str, Job | UserError], list[float]]
"""Takes a trial's number, its name, and its job or the error in its config. Returns each objective's value."""


@dataclass(frozen=True)
class Tuning:
    """A sweep in which a Hydra sweeper plugin chooses each job from the results so far."""

    objectives: list[str]
    maximized: list[bool] | None
    """For each objective, whether the user asked for its highest value. None leaves that to the objective."""
    drive: Callable[[list[bool], RunTrial], None]
    """Runs the sweeper to its end, in those directions."""


@dataclass(frozen=True)
class Invocation:
    jobs: list[Job]
    """With `tuning`, these jobs hold each choice and the ends of each range. They are validated, but not run."""
    folder: Path
    is_sweep: bool
    swept: list[str]
    """The keys and groups that a sweep varies."""
    name: str
    hooks: Hooks = nullcontext
    """Calls Hydra's callbacks for the start and the end of the whole command."""
    tuning: Tuning | None = None
    command: list[str] = field(default_factory=list)
    """The arguments after `llmbench` that repeat it, with secrets masked."""
    recipe: Recipe | None = None
    is_resumed: bool = False
    started_s: float = field(default_factory=time.monotonic, compare=False)
    """When the command began, which is where `verdict.deadline_s` counts from."""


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
