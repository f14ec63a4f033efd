"""Keeps a result as private as the file that its prompts came from, and the secrets in that file out of it."""

import stat
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from llmbench.config.run import RunConfig
from llmbench.core.plan import Plan, Turn
from llmbench.core.redaction import body_without_secrets, leaves
from llmbench.core.run_folder import RunFolder
from llmbench.core.secrecy import BODY_PLACES, MASK, hide_private
from llmbench.runner.folders import is_own
from llmbench.sources.saved import RECORDING_FORMAT

REPLACED_NOTE = (
    "Some rows had fields that may be secrets. In this saved plan, their credentials are left out and other such text "
    "has a stand-in."
)
MAX_ROW_SECRETS = 64  # every reply is searched for each of them
OTHERS = stat.S_IRWXG | stat.S_IRWXO


def reads_private_file(config: RunConfig) -> bool:
    return any(not each.stat().st_mode & stat.S_IROTH for each in _files_of(config))


def has_private_text(config: RunConfig, plan: Plan) -> bool:
    """A recording holds what real users wrote, whatever its mode, and so does the plan of a run made from it."""
    earlier = [
        RunFolder(each.parent) for each in _files_of(config) if each == RunFolder(each.parent).plan_path
    ]
    return (
        reads_private_file(config)
        or any(each.source.format == RECORDING_FORMAT and not each.is_synthetic for each in plan.lanes)
        or any(each.holds_run() and each.read_provenance().has_private_text for each in earlier)
    )


def without_row_secrets(plan: Plan) -> tuple[Plan, list[str]]:
    """The plan as a run saves it, and the secrets in its rows' own request fields, which a server may echo."""
    kept: dict[str, dict[str, Any]] = {}
    secrets: dict[str, bool] = {}

    def note(text: str, is_credential: bool) -> str:
        secrets[text] = is_credential
        return text

    def cleaned(turn: Turn) -> Turn:
        if not turn.sampling or BODY_PLACES.isdisjoint(turn.sampling):
            return turn
        if (key := repr(turn.sampling)) not in kept:  # rows repeat their tools, which are slow to search
            hide_private(turn.sampling, ("extra_body",), note)
            kept[key] = body_without_secrets(turn.sampling)
        return replace(turn, sampling=kept[key])

    if not any(turn.sampling for turn in plan.turns()):
        return plan, []
    saved = plan.map_lanes(lambda lane: lane.map_turns(cleaned))
    if not (found := [each for each in secrets if MASK not in each]):
        return plan, []
    found.sort(key=lambda each: not secrets[each])
    return saved.map_lanes(lambda lane: lane.noting(REPLACED_NOTE)), found[:MAX_ROW_SECRETS]


def restrict(path: Path) -> None:
    """Leaves a file or a result to its owner. A folder that also holds the user's other files keeps its own mode."""
    entries = list(path.iterdir()) if path.is_dir() else []
    own = [each for each in entries if is_own(each)]
    if all(each in own or each.name.startswith(".") for each in entries):
        with suppress(PermissionError):  # an empty folder may be someone else's
            _withhold(path)
    for each in own:
        _withhold(each)
        for inner in each.rglob("*"):
            _withhold(inner)


def _withhold(path: Path) -> None:
    if (
        not path.is_symlink() and not (mode := path.stat().st_mode) & stat.S_ISVTX
    ):  # a sticky folder is for everyone
        path.chmod(stat.S_IMODE(mode) & ~OTHERS)


def _files_of(config: RunConfig) -> Iterable[Path]:
    for key, value in leaves(asdict(config.workload)):
        if key[-1] == "path" and isinstance(value, str):
            path = Path(value).expanduser()
            yield from filter(Path.is_file, path.iterdir() if path.is_dir() else [path])
