"""Explains a mistake in a command line or a config file, in a line or two that name the key.

No message here quotes text that could be a secret. An unquoted header value reaches us as several arguments,
so an argument that is not a known KEY=VALUE is identified by its position.
"""

import re
from collections.abc import Collection
from dataclasses import fields, is_dataclass
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from llmbench.config.compose.secrets import mask_override
from llmbench.config.rules import suggest
from llmbench.config.run import RunConfig
from llmbench.config.workload import WORKLOADS
from llmbench.core.errors import UserError
from llmbench.core.redaction import mask_patterns

GROUPS = ("engine/gpu", "engine/lora", "engine/speculative")
MAY_HOLD_SECRET = re.compile(
    r"header|auth|secret|passw|credential|extra_|tools|scorer|(^|\.)(client|engine|mlflow|tenants(\.[^.]*)?)$"
    r"|[._](key|token|env|env_set|args|command|url|uri|address|storage)($|[.\[])",
    re.I,
)


def parse_overrides(loader: ConfigLoader, texts: list[str]) -> list[Override]:
    parser, parsed = OverridesParser.create(loader), list[Override]()
    roots = {each.name for each in fields(RunConfig)} | {"objective", "hydra"}
    for text in texts:
        previous = parsed[-1].key_or_group if parsed else ""
        key, equals, _ = text.lstrip("+~").partition("=")
        root = re.split(r"[./@]", key)[0]
        if root not in roots:
            roots.update(loader.list_groups(""))
        is_known = root in roots and bool(re.fullmatch(r"[\w./@$-]+", key))
        if MAY_HOLD_SECRET.search(previous) and not is_known:
            raise _stray_word(previous, key, roots)
        try:
            parsed += parser.parse_overrides([text])
        except HydraException:
            if not (equals and is_known):
                raise _stray_word(previous, key, roots) from None
            raise UserError(
                f"The value of {key} cannot be read. If it has spaces or any of =,()[]{{}}, put it in quotes "
                f"that the shell leaves in place, as in \"{text.partition('=')[0]}='a b'\""
            ) from None
    return parsed


def _stray_word(previous: str, key: str, roots: Collection[str]) -> UserError:
    which = f"The argument after {previous}=..." if previous else "The first argument"
    root = key.partition(".")[0]
    return UserError(
        f"{which} is not KEY=VALUE with a known key.{suggest(root, roots) if root not in roots else ''} Put a "
        "value that has spaces in quotes that the shell leaves in place, as in \"KEY='a b'\""
    )


def refuse_unknown_keys(node: DictConfig, path: str = "", allowed: Collection[str] = ()) -> None:
    """Hydra accepts any key after a `+`, and converting the config to dataclasses would drop it silently."""
    schema = OmegaConf.get_type(node)
    if not is_dataclass(schema):
        return
    known = {each.name for each in fields(schema)}
    for key, child in node.items_ex(resolve=False):
        if key in allowed:
            continue
        if key not in known:
            raise UserError(_unknown_key(f"{path}{key!s}", schema))
        if isinstance(child, DictConfig):
            refuse_unknown_keys(child, f"{path}{key!s}.")


def explain(fault: Exception, overrides: list[str]) -> UserError:
    cause = next((each for each in _chain(fault) if isinstance(each, OmegaConfBaseException)), None)
    override = next((each for each in overrides if _is_blamed(each, str(fault))), "")
    key = override.partition("=")[0].lstrip("+~")
    if isinstance(fault, MissingConfigException) and fault.options and fault.missing_cfg_file:
        group, _, option = fault.missing_cfg_file.rpartition("/")
        if group == "hydra/sweeper":
            return UserError(
                f"No Hydra sweeper named {option!r} is installed. For Optuna's, run "
                "`pip install hydra-optuna-sweeper`"
            )
        return UserError(
            f"{group} has no option {option!r}.{suggest(option, fault.options)} Valid: {', '.join(fault.options)}"
        )
    if key.replace(".", "/") in GROUPS and "." in key:
        return UserError(
            f"{key} is a group: choose its option with a slash, as in {override.replace('.', '/', 1)}"
        )
    if "/" in key and key not in GROUPS and not key.startswith("hydra/"):
        return UserError(f"{key} is not a group.{suggest(key, GROUPS)} Keys are written with dots")
    if "An item is already at" in str(fault):
        return UserError(f"{key} exists already: drop the + before it")
    full_key = cause.full_key if cause is not None and cause.full_key else key
    may_be_secret = MAY_HOLD_SECRET.search(full_key) or MAY_HOLD_SECRET.search(key)
    if isinstance(cause, ConfigAttributeError | ConfigKeyError) and cause.full_key:
        if is_dataclass(cause.object_type):
            return UserError(_unknown_key(cause.full_key, cause.object_type))
        example = f"{key}=..." if may_be_secret else mask_override(override)
        return UserError(f"{cause.full_key} is a new entry: put a + before it, as in +{example}")
    first_line = str(cause).splitlines()[0] if cause is not None else ""
    if may_be_secret and (unset := re.search(r"Environment variable '[A-Z_0-9]+' not found", first_line)):
        return UserError(f"{full_key}: {unset[0]}")
    if may_be_secret:
        return UserError(
            f"{full_key} has a value of the wrong type or form, which is not shown because it may be a secret. "
            "Text with any of $[]{}, needs quotes, and a mapping is written +KEY.NAME=VALUE"
        )
    if cause is not None:
        return UserError(mask_patterns(f"{full_key}: {first_line}"))
    return UserError(mask_patterns(" ".join(str(fault).strip().splitlines()[:2])))


def _is_blamed(override: str, message: str) -> bool:
    key = override.partition("=")[0].lstrip("+~")
    return f"'{key}'" in message or override in message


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
