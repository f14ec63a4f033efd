"""The Python API. Its functions take the command line's overrides, and a mistake raises `UserError`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llmbench.api import commands
from llmbench.api.continuous import gate, import_result, trend
from llmbench.api.guest import as_guest
from llmbench.api.profiles import Profile, ProfileArguments, make_profile
from llmbench.api.results import Comparison, Run, Sweep, Trend, wrapped
from llmbench.core.errors import UserError, require_package
from llmbench.core.plan import Conversation, Turn

if TYPE_CHECKING:
    from pandas import DataFrame

    from llmbench.config.compose import CommandLine

__all__ = [
    "Comparison",
    "Conversation",
    "Profile",
    "Run",
    "Sweep",
    "Trend",
    "Turn",
    "compare",
    "gate",
    "import_result",
    "open_run",
    "open_sweep",
    "plan",
    "profile",
    "rerun",
    "resume",
    "run",
    "sweep",
    "trend",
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
        return Run(commands.execute(invocation).path.absolute())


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
        invocation = commands.compose_to_measure(line)
        if not invocation.swept and invocation.jobs[0].config.search.name != "none":
            invocation = commands.compose(replace(line, multirun=False))  # one search, not a sweep of one
        return Sweep(commands.execute(invocation).path.absolute())


def plan(
    *overrides: str,
    conversations: Iterable[Any] | None = None,
    config_dir: str | os.PathLike[str] | None = None,
    config_name: str = "config",
) -> "DataFrame":
    """A row for each request that `run` would send. It starts no engine and sends nothing.

    The frame's `attrs` hold the figures and notes of `llmbench plan --json`.
    """
    require_package("pandas", "llmbench.plan")
    from pandas import DataFrame

    with as_guest(quiet=True):
        job = commands.one_job(_command_line(overrides, False, conversations, config_dir, config_name))
        with job.environment():
            described = commands.describe_plan(job.config)
            frame = DataFrame(described.rows())
            frame.attrs.update(described.figures().items())
    figures = frame.filter(regex="_(s|ms|tokens)$")
    return frame.astype(dict.fromkeys(figures.columns[figures.dtypes == "object"], float))


def rerun(
    saved: Location, *overrides: str, tracking_uri: str | None = None, quiet: bool = False
) -> Run | Sweep:
    """Measures a saved run, sweep or search afresh, with any changes, as `llmbench rerun` does."""
    with as_guest(quiet):
        from llmbench.api.again import compose_rerun

        name = _name(saved)
        return wrapped(
            commands.execute(compose_rerun(commands.open_saved(name, tracking_uri), name, _texts(overrides)))
        )


def resume(saved: Location, *overrides: str, quiet: bool = False) -> Sweep:
    """Goes on with a sweep or a search in its own folder, as `llmbench resume` does.

    The overrides give the secrets that were masked, and may raise a budget.
    """
    with as_guest(quiet):
        from llmbench.api.again import compose_resume

        return Sweep(commands.execute(compose_resume(Path(_name(saved)), _texts(overrides))).path.absolute())


def profile(
    *overrides: str,
    output: str | os.PathLike[str] = "profile.json",
    saved: Location | Sequence[Location] = (),
    replicas: int | None = None,
    limits: Mapping[str, int] | None = None,
    budget_s: float | None = None,
    config_dir: str | os.PathLike[str] | None = None,
    config_name: str = "config",
    quiet: bool = False,
) -> Profile:
    """Profiles a server, as `llmbench profile` does. `saved` is its `--from`: recordings, logs or saved runs.

    A server that the model does not describe raises nothing: see `Profile.ok`.
    """
    with as_guest(quiet):
        saved = [saved] if isinstance(saved, Run | Sweep | str | os.PathLike) else saved
        names, folder = [_name(each) for each in saved], None if config_dir is None else os.fspath(config_dir)
        return make_profile(
            ProfileArguments(
                _texts(overrides), Path(output), names, replicas, limits or {}, budget_s, folder, config_name
            )
        )


def open_run(saved: Location, *overrides: str, tracking_uri: str | None = None) -> Run:
    """Opens a run's folder, or downloads an MLflow run by its id.

    With overrides, its records are judged under another SLO or price, as `llmbench report` does.
    """
    if isinstance(found := _open(saved, overrides, tracking_uri), Sweep):
        raise UserError(f"{_name(saved)} is a sweep: name one of its jobs, such as {found.folder / '0'}")
    return found


def open_sweep(saved: Location, *overrides: str, tracking_uri: str | None = None) -> Sweep:
    """Opens the folder of a sweep or a search, or downloads an MLflow parent run by its id.

    With overrides, its records are judged under another SLO, price or target rate, as `llmbench report` does.
    """
    if isinstance(found := _open(saved, overrides, tracking_uri), Run):
        raise UserError(f"{found.folder} holds no sweep or search. For a single run, call llmbench.open_run")
    return found


def _open(saved: Location, overrides: tuple[str, ...], tracking_uri: str | None) -> Run | Sweep:
    with as_guest(quiet=True):
        if overrides:
            return wrapped(commands.report(_name(saved), _texts(overrides), tracking_uri))
        return wrapped(commands.open_saved(_name(saved), tracking_uri))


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
