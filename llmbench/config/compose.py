"""From a command line to validated jobs, through Hydra.

Hydra composes, but does not launch. Its launcher would save the overrides, secrets included, beside each
run, and would find a bad value only when that job's turn came.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import yaml
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from llmbench.config.job import Invocation, Job
from llmbench.config.mistakes import explain, refuse_unknown_keys
from llmbench.config.run import RunConfig
from llmbench.config.workload import WORKLOADS
from llmbench.errors import UserError
from llmbench.paths import CONF_DIR
from llmbench.redaction import mask_override

MAX_JOBS = 10_000
SAVED_NAME = "saved_run"
WHOLE_RUNS = "verdict.name=none"
ONE_AT_A_TIME = (
    "jobs run one at a time, with Hydra's basic launcher and sweeper: parallel jobs on one server or GPU would "
    "measure each other. Drop hydra/launcher and hydra/sweeper; for more load, set client.workers"
)


@dataclass(frozen=True)
class CommandLine:
    overrides: list[str]
    multirun: bool = False
    config_dir: str | None = None
    config_name: str = "config"


def compose(line: CommandLine) -> Invocation:
    with _hydra(line) as hydra:
        parse = OverridesParser.create(hydra.config_loader).parse_overrides
        typed = parse(line.overrides)
        if any(
            each.key_or_group in ("hydra/launcher", "hydra/sweeper") and each.value() != "basic"
            for each in typed
        ):
            raise UserError(ONE_AT_A_TIME)
        whole = hydra.compose_config(line.config_name, line.overrides, RunMode.MULTIRUN)
        settings = whole.hydra
        _refuse_other_launchers(settings)
        is_sweep = line.multirun or settings.mode == RunMode.MULTIRUN
        declared = parse([f"{key}={values}" for key, values in (settings.sweeper.params or {}).items()])
        # As in Hydra, a key on the command line replaces the experiment's axis, and keeps its place.
        by_key = {each.get_key_element(): each for each in [*(declared if is_sweep else []), *typed]}
        if OmegaConf.select(whole, "verdict.name") == "paired":
            by_key.pop("repeat", None)  # a paired sweep chooses its own number of rounds
            if _asks_for_whole_runs(typed, declared, list(by_key.values())):
                by_key = {each.get_key_element(): each for each in [*declared, *typed, *parse([WHOLE_RUNS])]}
        axes = [key for key, each in by_key.items() if each.is_sweep_override()]
        if axes and not is_sweep:
            raise UserError(
                f"{axes[0]} has several values: put -m first to sweep over them, or write a list as [a,b]"
            )
        jobs = [_job(hydra, line, overrides, axes) for overrides in _expand(list(by_key.values()))]
        _refuse_unpairable(jobs)
        folder = Path(settings.sweep.dir if is_sweep else settings.run.dir).expanduser()
        shown = [mask_override(each) for each in line.overrides if not each.startswith(("hydra.", "mlflow."))]
        name = " ".join(shown).removeprefix("experiment=")  # MLflow's table shows only a name's start
        return Invocation(jobs, folder, is_sweep, [axis.lstrip("+~") for axis in axes], name)


def store_saved_config(saved: dict[str, Any]) -> str:
    """Makes a run's saved config a primary config, and returns its name."""
    if "verdict" in saved:  # one variant of a paired sweep runs again as an ordinary run
        saved = saved | {"verdict": {}}
    groups = [{"override workload": saved["workload"]["name"]}]
    ConfigStore.instance().store(SAVED_NAME, {"defaults": ["config", *groups, "_self_"]} | _literal(saved))
    return SAVED_NAME


def print_help(line: CommandLine) -> None:
    with _hydra(line) as hydra:
        config = hydra.compose_config(line.config_name, [], RunMode.RUN)
        text = hydra.get_help(config.hydra.help, OmegaConf.create(), get_args_parser(), resolve=False)
    groups = text.partition("Groups\n")[2].partition("\n\n")[0]
    shown = "\n".join(f"  {each}" for each in groups.splitlines() if "_schema" not in each)
    print(text.replace(groups, shown, 1), end="")


@contextmanager
def _hydra(line: CommandLine) -> Iterator[Hydra]:
    store = ConfigStore.instance()
    store.store("run_schema", RunConfig)
    for name, schema in WORKLOADS.items():
        store.store(name, schema, group="workload_schema")
    search_path = create_config_search_path(str(CONF_DIR))
    if line.config_dir is not None:
        if not Path(line.config_dir).is_dir():
            raise UserError(f"--config-dir {line.config_dir} is not a folder")
        folder = f"file://{Path(line.config_dir).resolve()}"
        search_path.prepend("command-line", folder, SearchPathQuery(provider="schema"))  # Hydra needs it last
    try:
        yield Hydra.create_main_hydra2("llmbench", search_path)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as fault:
        raise explain(fault, line.overrides) from None
    finally:
        GlobalHydra.instance().clear()


def _refuse_other_launchers(settings: DictConfig) -> None:
    if not (
        settings.launcher._target_.endswith(".BasicLauncher")
        and settings.sweeper._target_.endswith(".BasicSweeper")
    ):
        raise UserError(ONE_AT_A_TIME)
    if dict(settings.sweep.items_ex(resolve=False, keys=["subdir"]))["subdir"] != "${hydra.job.num}":
        raise UserError("hydra.sweep.subdir cannot change: a sweep's jobs are always in 0, 1, 2 and so on")


def _asks_for_whole_runs(typed: list[Override], declared: list[Override], chosen: list[Override]) -> bool:
    """True if the command line gives `repeat`, or narrows a study's variants to one."""
    keys = {each.key_or_group for each in typed}
    was_narrowed = any(each.is_sweep_override() for each in declared) and not any(
        each.is_sweep_override() for each in chosen
    )
    return "repeat" in keys or (was_narrowed and "verdict" not in keys)


def _refuse_unpairable(jobs: list[Job]) -> None:
    verdicts = [job.saved_config().get("verdict", {}) for job in jobs]
    if not any(each.get("name") == "paired" for each in verdicts):
        return
    if len(jobs) < 2:
        raise UserError(
            "verdict=paired compares two or more variants, and this command has one. Sweep over a key, as in: "
            "-m verdict=paired sampling.frequency_penalty=0,0.5"
        )
    if any(each != verdicts[0] for each in verdicts):
        raise UserError("A sweep reaches one verdict, so `verdict` and its keys can have only one value each")


def _expand(overrides: list[Override]) -> list[list[str]]:
    sweeps = [each for each in overrides if each.is_sweep_override() and each.is_discrete_sweep()]
    sizes = (sum(1 for _ in zip(range(MAX_JOBS + 1), each.sweep_iterator(), strict=False)) for each in sweeps)
    if not 0 < math.prod(sizes) <= MAX_JOBS:
        raise UserError(f"a sweep must have 1 to {MAX_JOBS:,} jobs")
    return BasicSweeper.split_arguments(overrides, None)[0]


def _job(hydra: Hydra, line: CommandLine, overrides: list[str], axes: list[str]) -> Job:
    name = " ".join(mask_override(each) for each in overrides if each.partition("=")[0] in axes)
    try:
        composed = hydra.compose_config(line.config_name, overrides, RunMode.RUN)
        with open_dict(composed):
            del composed["hydra"]
        refuse_unknown_keys(composed)
        config = cast(RunConfig, OmegaConf.to_object(composed))
    except (HydraException, OmegaConfBaseException, UserError) as fault:
        message = str(fault if isinstance(fault, UserError) else explain(fault, overrides))
        raise UserError(f"{message} (in the job {name})" if name else message) from None
    if not isinstance(config, RunConfig):
        raise UserError(
            f"{line.config_name}.yaml must start from llmbench's own: give it `defaults: [config, _self_]`"
        )
    flags = ["--config-dir", line.config_dir] if line.config_dir else []
    flags += ["--config-name", line.config_name] if line.config_name not in ("config", SAVED_NAME) else []
    command = flags + [mask_override(each) for each in overrides if not each.startswith("hydra.")]
    if OmegaConf.select(composed, "verdict.name") == "paired":
        command.append(WHOLE_RUNS)  # a variant that runs alone has nothing to be paired with
    return Job(config, command, name)


def _literal(value: Any) -> Any:
    """Saved text was resolved once, and must not be again."""
    if isinstance(value, dict):
        return {key: _literal(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_literal(each) for each in value]
    return value.replace("${", r"\${") if isinstance(value, str) else value
