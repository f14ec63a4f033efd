"""Makes a saved run's config the starting point of a new command.

Saved values would hide those of any option chosen on the new command line, so they are taken out first: choosing
an option drops the saved values of its group. Only the keys that the saved run's own command line set are kept,
and then only where the new option gives them no value.
"""

import copy
from collections.abc import Collection, Iterator
from dataclasses import asdict, fields
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from llmbench.config.compose.loader import CommandLine, SavedRun
from llmbench.config.job import Job
from llmbench.config.masking import MASKED_KEY, masked_keys
from llmbench.config.workload import WORKLOADS
from llmbench.core.errors import UserError
from llmbench.core.secrecy import ENV_EXPRESSION

SAVED_NAME = "saved_run"
ENV_PREFIX = "hydra.job.env_set."
KeyPath = tuple[str, ...]


def primary_config_name(loader: ConfigLoader, line: CommandLine, overrides: list[str]) -> str:
    if line.saved is None:
        return line.config_name
    config = copy.deepcopy(line.saved.config)
    masked = config.pop(MASKED_KEY, {})
    for override in overrides:
        group, _, option = override.lstrip("+").partition("=")
        _make_way(loader, config, line.saved, group, option)
    workload = [{"override workload": name}] if (name := config.get("workload", {}).get("name")) else []
    defaults = {"defaults": ["config", *workload, "_self_"]}
    ConfigStore.instance().store(SAVED_NAME, defaults | _literal(config, masked))
    return SAVED_NAME


def as_whole_run(saved: SavedRun) -> SavedRun:
    """One variant of a paired sweep has nothing to be paired with, unless the new command sweeps again."""
    verdict = {key: value for key, value in saved.config.get("verdict", {}).items() if key != "name"}
    return SavedRun(saved.config | {"verdict": verdict}, saved.command)


def saved_environment(saved: SavedRun) -> list[str]:
    """The overrides that set the saved run's `hydra.job.env_set`."""
    return [each for each in saved.command if each.startswith(f"++{ENV_PREFIX}")]


def refuse_masked_values(job: Job) -> None:
    if masked := masked_keys(asdict(job.config) | {"hydra": {"job": {"env_set": job.env}}}):
        raise UserError(f"Secrets are never saved, so give these again, as ++KEY=VALUE: {', '.join(masked)}")


def _make_way(loader: ConfigLoader, config: dict[str, Any], saved: SavedRun, group: str, option: str) -> None:
    """Removes the saved values that the option replaces. It does nothing if `group` is an ordinary key."""
    file = f"{group}/{option}"
    source = next((each for each in loader.get_sources() if "." not in group and each.is_config(file)), None)
    if source is None or group.startswith("hydra"):
        return
    loaded = source.load_config(file)
    body: Any = OmegaConf.to_container(loaded.config)
    for entry in body.pop("defaults", []):  # an experiment chooses options of other groups
        for key, value in entry.items() if isinstance(entry, dict) else ():
            if key.startswith("override "):
                _make_way(loader, config, saved, key.removeprefix("override ").lstrip("/"), value)
    package = () if loaded.header.get("package") == "_global_" else tuple(group.split("/"))
    dropped = [(*package, *path) for path, value in _leaves(body) if value not in (None, [], {})]
    if package:
        kept = {each.lstrip("+").partition("=")[0] for each in saved.command} - {group}
        kept |= {f"{group}.{each}" for each in loader.list_groups(group)}  # engine/lora outlives a new engine
        if schema := group == "workload" and WORKLOADS.get(option):
            valid = {each.name for each in fields(schema)} - {"name"}
            kept = {each for each in kept if each.partition(".")[2].partition(".")[0] in valid}
        for path, _ in _leaves(config):
            is_kept = any(".".join(path[:end]) in kept for end in range(len(package) + 1, len(path) + 1))
            dropped += [path] if path[: len(package)] == package and not is_kept else []
    for path in dropped:
        _remove(config, path)


def _leaves(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    if isinstance(value, dict) and value:
        for key, each in value.items():
            yield from _leaves(each, (*path, str(key)))
    elif path:
        yield path, value


def _remove(node: Any, path: KeyPath) -> None:
    """A mapping that is left empty goes too, since the new option may not have that key."""
    for key in [key for key in node if str(key) == path[0]] if isinstance(node, dict) else ():
        if path[1:]:
            _remove(node[key], path[1:])
        if not path[1:] or node[key] == {}:
            del node[key]


def _literal(value: Any, masked: Collection[str], path: KeyPath = ()) -> Any:
    """Saved text was resolved once, and must not be resolved again. Only a masked value is saved as an expression."""
    if ".".join(path) in masked and ENV_EXPRESSION.search(str(value)):
        return value
    if isinstance(value, dict):
        return {key: _literal(each, masked, (*path, str(key))) for key, each in value.items()}
    if isinstance(value, list):
        return [_literal(each, ()) for each in value]
    return value.replace("${", r"\${") if isinstance(value, str) else value
