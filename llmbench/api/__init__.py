"""The Python API. Its functions take the command line's overrides, and a mistake raises `UserError`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llmbench.api import commands
from llmbench.api.guest import as_guest
from llmbench.api.results import Comparison, Run, Sweep
from llmbench.core.errors import UserError
from llmbench.core.plan import Conversation, Turn

if TYPE_CHECKING:
    from llmbench.config.compose import CommandLine

__all__ = [
    "Comparison",
    "Conversation",
    "Run",
    "Sweep",
    "Turn",
    "compare",
    "open_run",
    "open_sweep",
    "rerun",
    "run",
    "sweep",
]

Location = Run | Sweep | str | os.PathLike[str]
"""A result, a folder or an MLflow run id."""

CONVERSATIONS_DIR = Path("outputs/conversations")


def run(
    *overrides: str,
    conversations: Iterable[Any] | None = None,
    config_dir: str | os.PathLike[str] | None = None,
    config_name: str = "config",
    quiet: bool = False,
) -> Run:
    """Measures one run, as `llmbench OVERRIDE ...` does.

    `conversations` replaces the workload's prompts. Each is a text, a list of chat messages or a `Conversation`.
    With `quiet`, only warnings are printed. Failed requests raise nothing: see `Run.ok`.
    """
    with as_guest(quiet):
        invocation = commands.compose(_command_line(overrides, False, conversations, config_dir, config_name))
        commands.require_single_run(invocation)
        commands.execute(invocation)
        return Run(invocation.folder.absolute())


def sweep(
    *overrides: str,
    conversations: Iterable[Any] | None = None,
    config_dir: str | os.PathLike[str] | None = None,
    config_name: str = "config",
    quiet: bool = False,
) -> Sweep:
    """Runs a sweep, a study or a capacity search, as `llmbench -m OVERRIDE ...` does.

    The other arguments are those of `run`. A job that fails raises nothing: see `Sweep.ok`.
    """
    with as_guest(quiet):
        line = _command_line(overrides, True, conversations, config_dir, config_name)
        invocation = commands.compose(line)
        if not invocation.swept and invocation.jobs[0].config.search.name != "none":
            invocation = commands.compose(replace(line, multirun=False))  # one search, not a sweep of one
        went_well = commands.execute(invocation)
        return Sweep(invocation.folder.absolute(), went_well)


def rerun(saved: Location, *overrides: str, tracking_uri: str | None = None, quiet: bool = False) -> Run:
    """Measures a saved run's config again, with any changes, as `llmbench rerun` does."""
    with as_guest(quiet):
        invocation = commands.compose_rerun(_name(saved), _texts(overrides), tracking_uri)
        commands.require_single_run(invocation)
        commands.execute(invocation)
        return Run(invocation.folder.absolute())


def open_run(saved: Location, *, tracking_uri: str | None = None) -> Run:
    """Opens a run's folder, or downloads an MLflow run by its id."""
    with as_guest():
        return Run(commands.locate_run(_name(saved), tracking_uri).path.absolute())


def open_sweep(saved: Location, *, tracking_uri: str | None = None) -> Sweep:
    """Opens the folder of a sweep or a search, or downloads an MLflow parent run by its id."""
    with as_guest():
        return Sweep.open(commands.locate(_name(saved), tracking_uri).absolute())


def compare(
    *saved: Location,
    gate: Mapping[str, float] | None = None,
    metrics: str | Sequence[str] = (),
    baseline: Location | Sequence[Location] = (),
    drift_pct: float | None = None,
    tracking_uri: str | None = None,
) -> Comparison:
    """Compares runs and sweeps, as `llmbench compare` does. The first is the baseline, unless `baseline` is given.

    `gate` gives each metric its margin in percent, and `Comparison.status` then says whether they are all met.
    """
    with as_guest():
        margins = None if gate is None else ",".join(f"{metric}:{margin}" for metric, margin in gate.items())
        metrics = [metrics] if isinstance(metrics, str) else metrics
        baseline = [baseline] if isinstance(baseline, Run | Sweep | str | os.PathLike) else baseline
        names, earlier = ([_name(each) for each in runs] for runs in (saved, baseline))
        return Comparison(
            commands.compare(
                commands.CompareArguments(names, earlier, margins, list(metrics), drift_pct, tracking_uri)
            )
        )


def _command_line(
    overrides: tuple[str, ...],
    multirun: bool,
    conversations: Iterable[Any] | None,
    config_dir: str | os.PathLike[str] | None,
    config_name: str,
) -> "CommandLine":
    from llmbench.config.compose import CommandLine

    texts = _texts(overrides)
    if conversations is not None:
        from llmbench.workloads.custom import save_conversations

        if any(text.partition("=")[0] in ("workload", "workload.path") for text in texts):
            raise UserError("conversations= is the workload, so leave out workload= and workload.path=")
        texts = [*save_conversations(conversations, CONVERSATIONS_DIR), *texts]
    return CommandLine(texts, multirun, None if config_dir is None else os.fspath(config_dir), config_name)


def _texts(overrides: tuple[str, ...]) -> list[str]:
    if not all(isinstance(each, str) for each in overrides):
        raise UserError(
            'Each override is a string of its own, as in run("seed=1", "warmup=0"). Unpack a list with *'
        )
    if any(each.startswith("-") for each in overrides):
        raise UserError(
            "Overrides take no flags. Call llmbench.sweep in place of -m, and pass config_dir= by name"
        )
    return list(overrides)


def _name(saved: Location) -> str:
    return os.fspath(saved.folder if isinstance(saved, Run | Sweep) else saved)
