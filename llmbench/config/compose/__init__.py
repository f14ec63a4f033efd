"""Turns a command line into validated jobs.

Hydra composes the configs, but llmbench runs the jobs itself. Hydra's launcher would write the whole config to
disk, API keys included, and would find a bad value only when that job's turn came.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from llmbench.config.compose.callbacks import Callbacks
from llmbench.config.compose.jobs import WHOLE_RUNS, JobFactory
from llmbench.config.compose.labels import labelled, with_tag_as_text
from llmbench.config.compose.loader import CommandLine, SavedRun, as_current, load, open_loader
from llmbench.config.compose.mistakes import parse_overrides
from llmbench.config.compose.overrides import grid, latest_by_key, text_of
from llmbench.config.compose.rerun import (
    as_whole_run,
    primary_config_name,
    refuse_masked_values,
    saved_environment,
)
from llmbench.config.compose.secrets import mask_override
from llmbench.config.compose.settings import (
    ONE_AT_A_TIME,
    has_own_sweep_dir,
    has_plugin_sweeper,
    refuse_unsupported,
)
from llmbench.config.compose.tuning import edges, plan_tuning
from llmbench.config.job import Invocation, Job
from llmbench.config.unused import refuse_unused_keys
from llmbench.core.errors import UserError

__all__ = ["CommandLine", "SavedRun", "compose"]


def compose(line: CommandLine) -> Invocation:
    with open_loader(line) as loader:
        typed = parse_overrides(loader, list(map(with_tag_as_text, line.overrides)))
        if line.saved is not None:
            typed_keys = {each.key_or_group for each in typed}
            variables = parse_overrides(loader, saved_environment(line.saved))
            typed = [each for each in variables if each.key_or_group not in typed_keys] + typed
            if not any(each.is_sweep_override() for each in typed):
                line = replace(line, saved=as_whole_run(line.saved))
        whole = load_whole(loader, line, typed)
        refuse_unsupported(whole.hydra)
        is_sweep = line.multirun or whole.hydra.mode == RunMode.MULTIRUN
        overrides = _with_declared_axes(loader, whole, typed) if is_sweep else latest_by_key(typed)
        axes = [each.get_key_element() for each in overrides if each.is_sweep_override()]
        is_tuned = has_plugin_sweeper(whole.hydra)
        _refuse_misplaced_sweep_settings(whole, is_sweep, is_tuned, axes)
        whole.hydra.mode = RunMode.MULTIRUN if is_sweep else RunMode.RUN
        folder = _output_folder(whole, is_sweep)
        folder = line.folder or folder
        factory = JobFactory(line, whole, folder, axes, Callbacks(whole), loader)
        if is_sweep:
            combinations = edges(overrides) if is_tuned else grid(overrides)
            jobs = [factory.compose(loader, each, number) for number, each in enumerate(combinations)]
        else:
            jobs = [factory.convert(whole, [text_of(each) for each in overrides], folder)]
        _refuse_unpairable(jobs, is_tuned)
        jobs = labelled(jobs, "repeat" in axes)
        refuse_unused_keys(jobs, [each.key_or_group for each in overrides], is_saved=line.saved is not None)
        for job in jobs if line.sends_load and (line.saved or line.may_hold_masks) else ():
            refuse_masked_values(job)
        return Invocation(
            jobs,
            folder,
            is_sweep,
            [axis.lstrip("+~") for axis in axes],
            _name(line),
            partial(factory.callbacks.around_command, is_sweep),
            plan_tuning(factory, overrides) if is_tuned else None,
            _command(line, is_sweep),
            line.recipe(),
        )


def _output_folder(whole: DictConfig, is_sweep: bool) -> Path:
    """A search makes several runs without being a sweep, so it takes hydra.sweep.dir only if the user has set it."""
    is_search = OmegaConf.select(whole, "search.name", default="none") != "none"
    uses_sweep_dir = is_sweep or (is_search and has_own_sweep_dir(whole.hydra))
    with as_current(whole):
        folder = Path(whole.hydra.sweep.dir if uses_sweep_dir else whole.hydra.run.dir).expanduser()
    OmegaConf.set_readonly(whole.hydra, False)
    return folder


def load_whole(loader: ConfigLoader, line: CommandLine, typed: list[Override]) -> DictConfig:
    """The command's config, with its swept keys left at their defaults."""
    if any(each.key_or_group == "hydra/launcher" and each.value() != "basic" for each in typed):
        raise UserError(ONE_AT_A_TIME)  # before Hydra can say that the launcher is not installed
    texts = [text_of(each) for each in typed]
    is_plain = not any(each.is_sweep_override() for each in typed)
    name = primary_config_name(loader, line, texts)
    return load(loader, name, texts, RunMode.RUN if is_plain else RunMode.MULTIRUN)


def _with_declared_axes(loader: ConfigLoader, whole: DictConfig, typed: list[Override]) -> list[Override]:
    """Adds the axes of `hydra.sweeper.params`, and settles whether a paired sweep stays paired."""
    params = whole.hydra.sweeper.get("params", None) or {}
    declared = parse_overrides(loader, [f"{key}={values}" for key, values in params.items()])
    overrides = latest_by_key(declared + typed)
    if OmegaConf.select(whole, "verdict.name") != "paired":
        return overrides
    # A paired sweep chooses its own number of rounds, so it drops a study's repeats.
    variants = [each for each in overrides if each.key_or_group != "repeat"]
    typed_keys = {each.key_or_group for each in typed}
    was_narrowed_to_one = any(each.is_sweep_override() for each in declared) and not any(
        each.is_sweep_override() for each in variants
    )
    if "repeat" in typed_keys or (was_narrowed_to_one and "verdict" not in typed_keys):
        return latest_by_key(overrides + parse_overrides(loader, [WHOLE_RUNS]))
    return variants


def _refuse_misplaced_sweep_settings(
    whole: DictConfig, is_sweep: bool, is_tuned: bool, axes: list[str]
) -> None:
    if axes and not is_sweep:
        raise UserError(
            f"{axes[0]} has several values. To sweep over them, add -m (in Python, call llmbench.sweep). "
            "To give a list, write it as [a,b]"
        )
    if is_tuned and not is_sweep:
        raise UserError("hydra/sweeper only applies to a sweep: add -m (in Python, call llmbench.sweep)")
    if not is_tuned and ("objective" in axes or whole.get("objective", None) is not None):
        raise UserError(
            "objective is what a sweeper plugin optimizes: add -m hydra/sweeper=optuna, or remove it"
        )
    if "objective" in axes:
        raise UserError(
            "Write several objectives as a list, as in 'objective=[output_throughput,p95_ttft_ms]'"
        )


def _refuse_unpairable(jobs: list[Job], is_tuned: bool) -> None:
    if not any(job.config.verdict.is_paired for job in jobs):
        return
    if is_tuned:
        raise UserError(
            "verdict=paired needs all its variants at the start, and a sweeper plugin chooses them one by one. "
            "Tune first, then compare the best settings with verdict=paired"
        )
    if len(jobs) < 2:
        raise UserError(
            "verdict=paired compares two or more variants, and this command has one. Sweep over a key, as in: "
            "-m verdict=paired sampling.frequency_penalty=0,0.5"
        )
    if any(job.env != jobs[0].env for job in jobs):
        raise UserError(
            "The variants of a paired sweep run side by side, so they must share hydra.job.env_set. To give each "
            "launched engine its own variables, sweep engine.env"
        )
    if any(job.config.verdict != jobs[0].config.verdict for job in jobs):
        raise UserError("A sweep reaches one verdict, so `verdict` and its keys can have only one value each")


def _name(line: CommandLine) -> str:
    shown = [each for each in line.overrides if not each.lstrip("+~").startswith(("hydra.", "mlflow."))]
    return " ".join(map(mask_override, shown)).removeprefix("experiment=")  # MLflow shows only a name's start


def _command(line: CommandLine, is_sweep: bool) -> list[str]:
    flags = ["-m"] * is_sweep + (["--config-dir", line.config_dir] if line.config_dir else [])
    flags += ["--config-name", line.config_name] if line.config_name != "config" else []
    return flags + line.recipe().overrides
