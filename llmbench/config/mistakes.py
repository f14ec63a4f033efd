"""Says what Hydra and OmegaConf refused, or let through unseen, in a line or two that names the key."""

from dataclasses import fields, is_dataclass
from typing import Any

from hydra.errors import MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from llmbench.config.rules import suggest
from llmbench.config.workload import WORKLOADS
from llmbench.errors import UserError
from llmbench.redaction import mask_override, mask_patterns

GROUPS = ("engine/gpu", "engine/lora", "engine/speculative")


def refuse_unknown_keys(node: DictConfig, path: str = "") -> None:
    """Hydra takes any key behind a `+`, and conversion would then drop it without a word."""
    schema = OmegaConf.get_type(node)
    if not is_dataclass(schema):
        return
    known = {each.name for each in fields(schema)}
    for key, child in node.items_ex(resolve=False):
        if key not in known:
            raise UserError(_unknown_key(f"{path}{key!s}", schema))
        if isinstance(child, DictConfig):
            refuse_unknown_keys(child, f"{path}{key!s}.")


def explain(fault: Exception, overrides: list[str]) -> UserError:
    cause = next((each for each in _chain(fault) if isinstance(each, OmegaConfBaseException)), None)
    override = next((each for each in overrides if _is_blamed(each, str(fault))), "")
    key = override.partition("=")[0].lstrip("+~")
    if isinstance(fault, OverrideParseException):
        return UserError(
            f"cannot read {mask_override(fault.override)!r}: write KEY=VALUE, and put a value with spaces or any "
            "of =,()[]{} in quotes that the shell leaves, as in \"KEY='a=b'\""
        )
    if isinstance(fault, MissingConfigException) and fault.options and fault.missing_cfg_file:
        group, _, option = fault.missing_cfg_file.rpartition("/")
        return UserError(
            f"{group} has no option {option!r}.{suggest(option, fault.options)} Valid: {', '.join(fault.options)}"
        )
    if key.replace(".", "/") in GROUPS and "." in key:
        return UserError(
            f"{key} is a group: choose its option with a slash, as in {override.replace('.', '/', 1)}"
        )
    if "/" in key and key not in GROUPS:
        return UserError(f"{key} is not a group.{suggest(key, GROUPS)} Keys are written with dots")
    if isinstance(cause, ConfigAttributeError | ConfigKeyError) and cause.full_key:
        if is_dataclass(cause.object_type):
            return UserError(_unknown_key(cause.full_key, cause.object_type))
        return UserError(
            f"{cause.full_key} is a new entry: put a + before it, as in +{mask_override(override)}"
        )
    if cause is not None:
        return UserError(mask_patterns(f"{cause.full_key or key}: {str(cause).splitlines()[0]}"))
    if "An item is already at" in str(fault):
        return UserError(f"{key} exists already: drop the + before it")
    return UserError(mask_patterns(" ".join(str(fault).strip().splitlines()[:2])))


def _is_blamed(override: str, message: str) -> bool:
    key = override.partition("=")[0].lstrip("+~")
    return f"'{key}'" in message or message.endswith(f"override {override}")


def _chain(fault: BaseException | None) -> list[BaseException]:
    return [] if fault is None else [fault, *_chain(fault.__cause__ or fault.__context__)]


def _unknown_key(full_key: str, schema: Any) -> str:
    parent, _, key = full_key.rpartition(".")
    known = [each.name for each in fields(schema) if each.name != "name"]
    hint = suggest(key, known, f"{parent}." if parent else "")
    if parent == "workload":
        owners = [name for name, other in WORKLOADS.items() if key in {each.name for each in fields(other)}]
        hint = f" It is a key of workload={' and '.join(owners)}, not of {schema.name}." if owners else hint
    return f"{full_key} is not a key.{hint}\nValid{f' in {parent}' if parent else ''}: {', '.join(known)}"
