"""Turns one job's overrides into a validated Job."""

from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any, cast

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from llmbench.config.compose.callbacks import Callbacks
from llmbench.config.compose.loader import CommandLine, as_current, load
from llmbench.config.compose.mistakes import explain, refuse_unknown_keys
from llmbench.config.compose.rerun import ENV_PREFIX, primary_config_name
from llmbench.config.compose.schemas import CommandSchema
from llmbench.config.compose.secrets import mask_override
from llmbench.config.job import Job
from llmbench.config.masking import environment_part
from llmbench.config.rules import require_choice
from llmbench.config.run import RunConfig
from llmbench.config.sampling import SERVER_DEFAULTED_KEYS, named_in
from llmbench.config.unused import is_unused
from llmbench.config.workload import WORKLOADS
from llmbench.core.errors import UserError
from llmbench.core.redaction import mask_config

WHOLE_RUNS = "verdict.name=none"
SECTIONS_WITH_SECRETS = ("engine", "workload", "sampling", "answers", "client", "mlflow")


@dataclass(frozen=True)
class JobFactory:
    """Holds what the jobs of one command share."""

    line: CommandLine
    whole: DictConfig
    """The command's config, with its swept keys left at their defaults."""
    folder: Path
    axes: list[str]
    callbacks: Callbacks
    loader: ConfigLoader
    _hidden: dict[str, dict[str, int]] = field(default_factory=dict, repr=False)

    def compose(self, loader: ConfigLoader, overrides: list[str], number: int) -> Job:
        """Makes the job with this number in a sweep."""
        name = " ".join(self._label(each) for each in overrides if each.partition("=")[0] in self.axes)
        try:
            composed = load(loader, primary_config_name(loader, self.line, overrides), overrides, RunMode.RUN)
            OmegaConf.copy_cache(self.whole, composed)  # so that ${now:...} is the same in every job
            composed.hydra.job.id = composed.hydra.job.num = number
            return self.convert(composed, overrides, self.folder / str(number), name)
        except (HydraException, OmegaConfBaseException, UserError) as fault:
            message = str(fault if isinstance(fault, UserError) else explain(fault, overrides))
            raise UserError(f"{message} (in the job {name})" if name else message) from None

    def _label(self, override: str) -> str:
        """Swept values that look alike once they are masked are numbered, as in `KEY=***#2`."""
        if (masked := mask_override(override)) == override:
            return override
        numbers = self._hidden.setdefault(masked, {})
        return f"{masked}#{numbers.setdefault(override, len(numbers) + 1)}"

    def convert(self, composed: DictConfig, overrides: list[str], folder: Path, name: str = "") -> Job:
        if OmegaConf.get_type(composed) is not CommandSchema:
            raise UserError(
                f"{self.line.config_name}.yaml must start from llmbench's own config: give it "
                "`defaults: [config, _self_]`"
            )
        settings = composed.hydra
        OmegaConf.update(composed, "hydra.runtime.output_dir", str(folder.absolute()))
        with as_current(composed):
            config = _run_config(composed)
            env = {name: str(value) for name, value in settings.job.env_set.items()}
        command = ["--config-dir", self.line.config_dir] if self.line.config_dir else []
        command += ["--config-name", self.line.config_name] if self.line.config_name != "config" else []
        command += [mask_override(each) for each in overrides if _is_needed_alone(each, config)]
        command += self._sampling_from_files(composed, config, overrides)
        command += [_env_override(*each) for each in env.items() if each[0] not in settings.job.env_copy]
        if config.verdict.is_paired:
            command.append(WHOLE_RUNS)  # a variant that runs alone has nothing to be paired with
        return Job(
            config,
            command,
            name,
            env,
            partial(self.callbacks.around_job, composed, env),
            bool(settings.callbacks),
            environment_part({key: OmegaConf.to_container(composed[key]) for key in SECTIONS_WITH_SECRETS}),
        )

    def _sampling_from_files(
        self, composed: DictConfig, config: RunConfig, overrides: list[str]
    ) -> list[str]:
        """A file's own request bodies get only the keys that the command names, so it names the user's files' too."""
        experiment = composed.hydra.runtime.choices.get("experiment")
        files = [f"experiment/{experiment}"] * bool(experiment)
        files += [self.line.config_name] * (self.line.config_name != "config")
        sources = self.loader.get_sources() if files else []
        bodies = [each.load_config(file).config for file in files for each in sources if each.is_config(file)]
        keys = {key for body in bodies for key in OmegaConf.select(body, "sampling", default=None) or ()}
        unnamed = keys - {*named_in(overrides), *config.sampling.in_use()}
        return [
            f"sampling.{key}={getattr(config.sampling, key)}"
            for key in SERVER_DEFAULTED_KEYS
            if key in unnamed
        ]


def _run_config(composed: DictConfig) -> RunConfig:
    if not hasattr(OmegaConf.get_type(composed.workload), "__dataclass_fields__"):
        typed_workload = _with_schema(composed.workload)
        with open_dict(composed):
            composed.workload = typed_workload
    refuse_unknown_keys(composed, allowed={"hydra"})
    values = {each.name: composed[each.name] for each in fields(RunConfig)}
    return RunConfig(
        **{
            key: OmegaConf.to_object(value) if OmegaConf.is_config(value) else value
            for key, value in values.items()
        }  # type: ignore[arg-type]
    )


def _with_schema(workload: DictConfig) -> DictConfig:
    """For a user's option that names no schema. Beside a `_target_`, other keys are the target's arguments."""
    values = cast(dict[str, Any], OmegaConf.to_container(workload))
    name = values.setdefault("name", "python" if "_target_" in values else "")
    require_choice("workload.name", name, WORKLOADS)
    if "_target_" in values:
        known = {each.name for each in fields(WORKLOADS[name])}
        arguments = {key: values.pop(key) for key in list(values) if key not in known}
        values["args"] = values.get("args", {}) | arguments
    typed = OmegaConf.merge({"workload": OmegaConf.structured(WORKLOADS[name])}, {"workload": values})
    return cast(DictConfig, typed.workload)


def _is_needed_alone(override: str, config: RunConfig) -> bool:
    """A job's own command leaves out what steers the sweep, and the keys that only the sweep's other jobs use."""
    key = override.lstrip("+~").partition("=")[0]
    return not key.startswith(("hydra.", "hydra/", "objective")) and not is_unused(key, config)


def _env_override(name: str, value: str) -> str:
    """A run's config has no place for these variables, so its command keeps them for `rerun`."""
    masked = mask_config(value, ("hydra", "job", "env_set", name))
    return f"++{ENV_PREFIX}{name}={QuotedString(masked, Quote.single).with_quotes()}"
