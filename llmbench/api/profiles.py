"""`llmbench profile`, for the command line and for Python."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llmbench.api import commands
from llmbench.api.results import inline_report
from llmbench.config.rules import Count, Positive, require_choice
from llmbench.core.errors import UserError
from llmbench.core.run_folder import read_json

if TYPE_CHECKING:
    from llmbench.predict import profile

LIMITS = ("requests", "budget", "kv")
MAX_LIMIT = 10**12
MAX_REPLICAS = 1024
MAX_BUDGET_S = 24 * 3600


@dataclass(frozen=True)
class Profile:
    """A profile's file. It prints as its path, for `engine.profile`. In a notebook it shows as its page."""

    path: Path

    @cached_property
    def data(self) -> dict[str, Any]:
        """The file's JSON."""
        return read_json(self.path, dict[str, Any])

    @property
    def refusal(self) -> str | None:
        """Why the model does not describe the server. Such a profile gives no prediction."""
        refusal: str | None = self.data["refusal"]
        return refusal

    @property
    def ok(self) -> bool:
        return self.refusal is None

    @property
    def error_pct(self) -> dict[str, float]:
        """For each metric, the mean size of its errors on loads that the model was not fitted to."""
        return dict(self.data["error_pct"])

    def __str__(self) -> str:
        return str(self.path)

    def __fspath__(self) -> str:
        return str(self.path)

    def _repr_html_(self) -> str | None:
        return inline_report(_page_path(self.path))


@dataclass(frozen=True)
class ProfileArguments:
    overrides: list[str]
    output: Path
    recordings: Sequence[str]
    replicas: int | None
    limits: Mapping[str, int]
    budget_s: float | None
    config_dir: str | None
    config_name: str

    def __post_init__(self) -> None:
        for name, value in self.limits.items():
            require_choice("A limit", name, LIMITS)
            Count(MAX_LIMIT).require(f"The limit {name}", value)
        Count(MAX_REPLICAS).require("--replicas", self.replicas)
        Positive(MAX_BUDGET_S).require("--budget-s", self.budget_s)
        if self.replicas and not self.recordings:
            raise UserError(
                "--replicas describes recorded traffic, so it needs --from. Probes go to one replica"
            )
        if self.recordings and self.budget_s:
            raise UserError("--from sends nothing, so it takes no --budget-s")

    @property
    def command(self) -> list[str]:
        from llmbench.config.compose.secrets import mask_override

        flags = {
            "--replicas": self.replicas,
            "--limits": ",".join(f"{name}={value}" for name, value in self.limits.items()),
            "--budget-s": self.budget_s,
            "--config-dir": self.config_dir,
            "--config-name": self.config_name != "config" and self.config_name,
            "--output": self.output,
        }
        given = [word for flag, value in flags.items() if value for word in (flag, str(value))]
        recordings = ["--from", *self.recordings] if self.recordings else []
        return ["profile", *map(mask_override, self.overrides), *recordings, *given]


def make_profile(asked: ProfileArguments) -> Profile:
    from llmbench.report.html import write_html
    from llmbench.report.profile_view import profile_page
    from llmbench.report.progress import is_quiet, say
    from llmbench.report.terminal import print_page

    path = asked.output.expanduser()
    _require_room(path)
    made = _fitted(asked)
    if path.exists():
        say(f"{path} held an earlier profile, which is now {path.replace(f'{path}.earlier')}.")
    made.write(path)
    page = profile_page(made, path, asked.command)
    write_html(page, _page_path(path))
    if not is_quiet():
        print_page(page)
        print(f"\nSaved in {path}\nReport:  {_page_path(path)}")
    elif made.refusal:
        say(page.answer[0], is_warning=True)
    return Profile(path.absolute())


def _fitted(asked: ProfileArguments) -> "profile.Profile":
    from llmbench.config.compose import CommandLine
    from llmbench.predict.probes import DEFAULT_BUDGET_S
    from llmbench.runner.profiling import profile_server

    overrides = ["workload=trace"] * bool(asked.recordings) + asked.overrides
    jobs = commands.compose(CommandLine(overrides, False, asked.config_dir, asked.config_name)).jobs
    if len(jobs) > 1:
        raise UserError(f"A profile describes one server, but that study has {len(jobs)} jobs")
    if not asked.recordings:
        return profile_server(jobs[0], asked.limits, asked.budget_s or DEFAULT_BUDGET_S)

    from llmbench.runner.profile_data import profile_saved

    paths = [Path(each).expanduser() for each in asked.recordings]
    for missing in (each for each in paths if not each.exists()):
        raise UserError(f"There is no file or folder {missing}")
    return profile_saved(paths, jobs[0], asked.replicas, asked.limits)


def _page_path(path: Path) -> Path:
    return path.with_suffix(".html") if path.suffix == ".json" else Path(f"{path}.html")


def _require_room(path: Path) -> None:
    """Checked before any probe is sent. Only a profile and its own page are ever replaced."""
    from llmbench.predict.profile import read_profile

    try:
        if path.exists():
            read_profile(path)
    except UserError:
        raise UserError(f"{path} exists already, and is no profile: choose another --output") from None
    if not path.exists() and _page_path(path).exists():
        raise UserError(
            f"The profile's page would replace {_page_path(path)}: delete it, or choose another --output"
        )
    folder = next(each for each in path.absolute().parents if each.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise UserError(f"{path} cannot be written, since {folder} is not a folder that you may write to")
