"""Gives Hydra the configs' schemas. Its ConfigStore would build them all at once, and copy them for each job."""

import copy
from dataclasses import field, fields, make_dataclass
from typing import Any

from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import MISSING, OmegaConf

from llmbench.config.run import RunConfig
from llmbench.config.workload import WORKLOADS

SCHEMA_GROUP = "workload_schema"

# RunConfig as Hydra sees it. The workload takes its type from the chosen option, so that a user's option can
# be a bare `_target_`. The objective belongs to a sweep, and is no part of any run's config.
CommandSchema = make_dataclass(
    "CommandSchema",
    [
        ("workload", Any, field(default=MISSING))
        if each.name == "workload"
        else (each.name, each.type, copy.copy(each))
        for each in fields(RunConfig)
    ]
    + [("objective", Any, field(default=None))],
    kw_only=True,
)
CommandSchema.__module__ = __name__  # so that a callback can pickle a config
SCHEMAS = {"run_schema": CommandSchema} | {f"{SCHEMA_GROUP}/{name}": each for name, each in WORKLOADS.items()}


class SchemaSource(ConfigSource):
    @staticmethod
    def scheme() -> str:
        return "llmbench"

    def load_config(self, config_path: str) -> ConfigResult:
        config = OmegaConf.structured(SCHEMAS[config_path.removesuffix(".yaml")])
        return ConfigResult(self.provider, self.full_path(), config, header={"package": None})

    def is_group(self, config_path: str) -> bool:
        return config_path.rstrip("/") == SCHEMA_GROUP

    def is_config(self, config_path: str) -> bool:
        return config_path.removesuffix(".yaml") in SCHEMAS

    def available(self) -> bool:
        return True

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        return sorted(WORKLOADS) if self.is_group(config_path) and results_filter != ObjectType.GROUP else []
