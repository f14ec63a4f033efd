"""Refuses to pool new measurements with saved ones whose settings, data or server were different."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any

from llmbench.config.job import Job
from llmbench.config.masking import comparable
from llmbench.config.run import with_defaults
from llmbench.core.errors import UserError
from llmbench.core.plan import Plan
from llmbench.core.run_folder import RunFolder
from llmbench.engines.engine import Engine

UNMEASURED_KEYS = (
    *("mlflow.", "print_output", "verdict.margin_pct", "verdict.budget_s", "verdict.metrics"),
    *("verdict.margins", "verdict.gate", "verdict.deadline_s"),
    *("answers.expect", "answers.margin_pct", "answers.time_share"),
)
SERVER_FACTS = ("model", "version", "max_model_len", "adapters", "speculates", "settings")
NOISY_SETTINGS = ("kv_cache_tokens",)  # it differs a little between launches
SHOWN_KEYS = 5
AFRESH = "To measure afresh, use llmbench rerun"


class ChangedError(UserError):
    """It ends the whole command, and leaves the saved study as it was."""


def changed_keys(folder: RunFolder, job: Job) -> list[str]:
    """The dotted keys in which the job would measure something else than the saved run did."""
    wanted, saved = job.saved_config(), with_defaults(folder.read_config())
    changed = _changed_keys(job.config, comparable(wanted, saved), comparable(saved, wanted))
    return [key for key in changed if not key.startswith(UNMEASURED_KEYS)]


def _changed_keys(section: Any, wanted: dict[str, Any], saved: dict[str, Any]) -> Iterator[str]:
    for name in (each.name for each in fields(section)):
        if is_dataclass(inner := getattr(section, name)):
            yield from (f"{name}.{key}" for key in _changed_keys(inner, wanted[name], saved[name]))
        elif wanted[name] != saved.get(name):
            yield name


def refuse_changed_settings(folder: RunFolder, job: Job) -> None:
    if keys := changed_keys(folder, job):
        named = ", ".join(keys[:SHOWN_KEYS]) + (", ..." if len(keys) > SHOWN_KEYS else "")
        raise ChangedError(
            f"{folder.path} was measured with other settings ({named}), so it can't go on. {AFRESH}"
        )


def refuse_changed_data(folder: RunFolder, plan: Plan, *, may_read_other_files: bool = False) -> None:
    """With `may_read_other_files`, the user has changed the workload, so only a file that both read must be equal."""
    saved = saved_sources(folder)
    for lane in plan.lanes:
        before, now = saved.get(lane.tenant, {}), lane.source
        is_same_file = (
            now.location and now.location == before.get("location") and Path(now.location).is_file()
        )
        if before and before.get("digest") != now.digest and (is_same_file or not may_read_other_files):
            raise ChangedError(
                f"{before.get('location') or before['name']} no longer holds the data that {folder.path} read. To send "
                f"the same prompts again, run with workload=trace workload.path={folder.path}"
            )


def saved_sources(folder: RunFolder) -> dict[str | None, dict[str, Any]]:
    """Where each lane's data came from. Only the saved plan says that for the tenants of a mix."""
    tenants = {}
    if folder.plan_path.is_file():
        with folder.plan_path.open("rb") as plan:
            tenants = json.loads(plan.readline()).get("tenants", {})
    data = folder.read_provenance().data
    is_replay = bool(data.get("digest"))  # of a saved mix, whose one file holds all its tenants
    return {name: each["source"] for name, each in tenants.items() if not is_replay} or {None: data}


@dataclass
class KnownServers:
    """What each server said of itself when the saved runs of a resumed study were measured."""

    _facts: dict[str, tuple[Path, dict[str, Any]]] = field(default_factory=dict)

    def note(self, job: Job, folder: RunFolder) -> None:
        self._facts[_address(job)] = folder.path, folder.read_provenance().engine

    def refuse_changed(self, job: Job, engine: Engine) -> None:
        if not self._facts or (known := self._facts.get(_address(job))) is None:
            return
        path, before = known[0], _comparable(known[1])
        for key, now in _comparable(json.loads(json.dumps(engine.describe()))).items():
            if before.get(key, now) != now:
                raise ChangedError(
                    f"The server's {key} was {before[key]} when {path} was measured, and is now {now}. {AFRESH}"
                )
        del self._facts[_address(job)]


def _address(job: Job) -> str:
    return repr((job.config.engine, job.config.engine.urls))


def _comparable(described: dict[str, Any]) -> dict[str, Any]:
    facts = {key: described[key] for key in SERVER_FACTS if key in described}
    settings = facts.pop("settings", {})
    return facts | {key: value for key, value in settings.items() if key not in NOISY_SETTINGS}
