"""Refuses the `hydra.*` settings that llmbench cannot honour."""

from importlib.resources import files
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf

from llmbench.core.errors import UserError
from llmbench.core.paths import CONF_DIR

ONE_AT_A_TIME = (
    "llmbench runs jobs one at a time, because parallel jobs on one server or GPU would slow each other down. "
    "Remove hydra/launcher. For more load, raise client.workers"
)
OWN_LOG = "llmbench prints its own messages and writes no log file through Python's logging"
# Each key's accepted values, and why no other can work.
FIXED: dict[str, tuple[tuple[Any, ...], str]] = {
    "sweep.subdir": (("${hydra.job.num}",), "a sweep's jobs are always saved in 0, 1, 2 and so on"),
    "job.chdir": ((None, False), "a job always runs in the folder where the command was given"),
    "output_subdir": (
        (".hydra", None),
        "Hydra's copies of the config would hold API keys, so none is written",
    ),
    "verbose": ((False,), OWN_LOG),
}
SILENT_LOGGING = ("disabled", "none")


def refuse_unsupported(settings: DictConfig) -> None:
    raw: Any = OmegaConf.to_container(settings)
    if not raw["launcher"]["_target_"].endswith(".BasicLauncher"):
        raise UserError(ONE_AT_A_TIME)
    for key, (accepted, reason) in FIXED.items():
        section, _, name = key.rpartition(".")
        if (raw[section] if section else raw)[name] not in accepted:
            raise UserError(f"hydra.{key} cannot be changed: {reason}")
    for group in ("job_logging", "hydra_logging"):
        option = raw["runtime"]["choices"][f"hydra/{group}"]
        if option not in ("default", "stdout", *SILENT_LOGGING) or raw[group] != _as_shipped(group, option):
            raise UserError(f"hydra.{group} cannot be changed: {OWN_LOG}")


def has_plugin_sweeper(settings: DictConfig) -> bool:
    return not settings.sweeper._target_.endswith(".BasicSweeper")


def has_own_sweep_dir(settings: DictConfig) -> bool:
    raw: Any = OmegaConf.to_container(settings.sweep)
    return bool(
        raw["dir"] != yaml.safe_load((CONF_DIR / "config.yaml").read_bytes())["hydra"]["sweep"]["dir"]
    )


def _as_shipped(group: str, option: str) -> Any:
    return yaml.safe_load((files("hydra.conf") / "hydra" / group / f"{option}.yaml").read_bytes())
