"""Lets a Hydra sweeper plugin, such as Optuna's, choose the jobs of a sweep."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from functools import partial
from importlib.metadata import distributions
from typing import Any, cast

from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import HydraException
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from llmbench.config.compose.callbacks import masked_copy
from llmbench.config.compose.jobs import JobFactory
from llmbench.config.compose.loader import open_loader
from llmbench.config.compose.overrides import choices_of, text_of, unescaped
from llmbench.config.compose.secrets import mask_override
from llmbench.config.job import Job, RunTrial, Tuning
from llmbench.core.errors import UserError
from llmbench.core.redaction import mask_patterns

LAUNCHER = "hydra_plugins.llmbench_launcher.TrialLauncher"
Batch = Sequence[Sequence[str]]


def edges(overrides: list[Override]) -> list[list[str]]:
    """Jobs that between them take every choice and both ends of every range, varying one key at a time."""
    values = [_edge_values(each) for each in overrides]
    first = [each[0] for each in values]
    others = [[*first[:at], other, *first[at + 1 :]] for at, each in enumerate(values) for other in each[1:]]
    return [first, *others]


def plan_tuning(factory: JobFactory, overrides: list[Override]) -> Tuning:
    whole = factory.whole
    for each in overrides:
        if each.is_sweep_override() and any(mask_override(text) != text for text in _edge_values(each)):
            raise UserError(
                f"A sweeper plugin saves the values that it tries, and those of {each.key_or_group} hold a "
                "secret. Put the secret in a key that is not swept, such as engine.api_key_env"
            )
    if not factory.axes and not whole.hydra.sweeper.get("custom_search_space", None):
        raise UserError(
            "The sweeper has nothing to tune. Give a key a range, as in 'engine.max_batch=range(1,32)'"
        )
    if whole.hydra.sweeper.get("storage", None) and _major("optuna") == 2 and _major("sqlalchemy") >= 2:
        raise UserError(
            "hydra.sweeper.storage fails with Optuna 2, which Hydra's plugin requires, and SQLAlchemy 2. Remove it, "
            "or run `pip install 'sqlalchemy<2'`"
        )
    objectives = [str(each) for each in _as_list(whole.objective)]
    if not objectives:
        raise UserError(
            "A sweeper plugin needs a metric to optimize. Name one, as in objective=output_throughput, or "
            "objective=capacity with a search"
        )
    maximized = _chosen_directions(whole.hydra.sweeper, objectives)
    return Tuning(objectives, maximized, partial(_drive, factory, overrides))


def _chosen_directions(sweeper: DictConfig, objectives: list[str]) -> list[bool] | None:
    """Optuna's default is to minimize, which would find the worst throughput. Only the default is an enum."""
    given = sweeper.get("direction", None)
    if given is None or isinstance(given, Enum):
        return None
    chosen = [str(each) for each in _as_list(given)]
    if len(chosen) != len(objectives) or {*chosen} - {"minimize", "maximize"}:
        raise UserError("hydra.sweeper.direction needs one of minimize and maximize for each objective")
    return [each == "maximize" for each in chosen]


@dataclass
class _Trials:
    factory: JobFactory
    fixed: list[str]
    run_trial: RunTrial

    def launch(self, batch: Batch, first_number: int) -> list[JobReturn]:
        batch = [[unescaped(text) for text in chosen] for chosen in batch]
        with open_loader(self.factory.line) as loader:
            jobs: list[Job | UserError] = []
            for number, chosen in enumerate(batch, first_number):
                try:
                    jobs.append(self.factory.compose(loader, [*chosen, *self.fixed], number))
                except UserError as fault:
                    jobs.append(fault)
        return [self._run(first_number + at, job, batch[at]) for at, job in enumerate(jobs)]

    def _run(self, number: int, job: Job | UserError, chosen: Sequence[str]) -> JobReturn:
        result = JobReturn(overrides=list(chosen), status=JobStatus.COMPLETED)
        try:
            values = self.run_trial(number, " ".join(map(mask_override, chosen)), job)
            result.return_value = values if len(values) > 1 else values[0]
        except UserError as fault:
            result.return_value, result.status = fault, JobStatus.FAILED
        return result


def _drive(
    factory: JobFactory, overrides: list[Override], maximized: list[bool], run_trial: RunTrial
) -> None:
    """The sweeper sees only the swept keys. The others may hold secrets, and Optuna stores all that it is given."""
    config = masked_copy(factory.whole)
    has_direction = "direction" in config.hydra.sweeper
    with read_write(config.hydra), open_dict(config.hydra):
        config.hydra.launcher = {"_target_": LAUNCHER}
        config.hydra.sweep.dir = str(factory.folder)
        config.hydra.sweeper = factory.whole.hydra.sweeper  # its storage may need its password
        if "params" in config.hydra.sweeper:
            config.hydra.sweeper.params = None  # they are among the overrides
        if has_direction:
            directions = ["maximize" if each else "minimize" for each in maximized]
            config.hydra.sweeper.direction = directions if len(directions) > 1 else directions[0]
    fixed = [text_of(each) for each in overrides if not each.is_sweep_override()]
    trials = _Trials(factory, fixed, run_trial)
    with open_loader(factory.line) as loader:
        context = HydraContext(loader, cast(Any, factory.callbacks))
    try:
        sweeper = Plugins.instance().instantiate_sweeper(
            hydra_context=context, task_function=cast(Any, trials.launch), config=config
        )
        sweeper.sweep([cast(str, each.input_line) for each in overrides if each.is_sweep_override()])
    except (HydraException, ValueError, AssertionError) as fault:
        cause = mask_patterns(" ".join(str(fault).splitlines()[:2])) or type(fault).__name__
        raise UserError(f"The sweeper stopped: {cause}") from None


def _edge_values(override: Override) -> list[str]:
    value = override.value()
    if isinstance(value, IntervalSweep):
        ends = [value.start, value.end]
    elif isinstance(value, RangeSweep):
        ends = [value.start, value.stop]  # Optuna's ranges include their end
    else:
        return choices_of(override)
    return [f"{override.get_key_element()}={each}" for each in ends]


def _major(package: str) -> int:
    """0 if it is not installed."""
    return next((int(each.version.partition(".")[0]) for each in distributions(name=package)), 0)


def _as_list(value: Any) -> list[Any]:
    return list(value) if OmegaConf.is_list(value) else [] if value is None else [value]
