"""Calls the objects in `hydra.callbacks` at the moments when Hydra would, with secrets masked in their config."""

import copy
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from omegaconf import DictConfig, ListConfig, OmegaConf, open_dict, read_write
from omegaconf.errors import OmegaConfBaseException

from llmbench.config.compose.loader import as_current
from llmbench.config.compose.settings import SILENT_LOGGING
from llmbench.config.job import environment
from llmbench.core.errors import UserError
from llmbench.core.paths import importable_cwd
from llmbench.core.redaction import mask_config, mask_patterns
from llmbench.core.secrecy import ENV_EXPRESSION, MASK, is_open

RESULT_NAMES = ("capacity.json", "summary.json")


class Callbacks:
    def __init__(self, whole: DictConfig) -> None:
        self._whole = whole
        self._callbacks: list[Any] = []
        self._last_return = JobReturn()

    @contextmanager
    def around_command(self, is_sweep: bool) -> Iterator[None]:
        """The callbacks are made here, so that `--cfg` and `plan` run none of their code."""
        with as_current(self._whole):
            self._callbacks = [_instantiate(name, each) for name, each in self._whole.hydra.callbacks.items()]
            if not self._callbacks:
                yield
                return
            kind = "multirun" if is_sweep else "run"
            shared = {"config": masked_copy(self._whole), "config_name": self._whole.hydra.job.config_name}
            self._notify(f"on_{kind}_start", **shared)
            try:
                yield
            finally:
                self._notify(
                    f"on_{kind}_end", **shared, **({} if is_sweep else {"job_return": self._last_return})
                )

    @contextmanager
    def around_job(self, composed: DictConfig, env: dict[str, str]) -> Iterator[None]:
        with (
            as_current(composed),
            environment(env),
            self._job_events(composed) if self._callbacks else ExitStack(),
        ):
            yield

    @contextmanager
    def _job_events(self, composed: DictConfig) -> Iterator[None]:
        config, folder = masked_copy(composed), Path(composed.hydra.runtime.output_dir)
        result = self._last_return = JobReturn(
            overrides=OmegaConf.to_container(config.hydra.overrides.task),  # type: ignore[arg-type]
            cfg=without_hydra(config),
            hydra_cfg=OmegaConf.masked_copy(config, "hydra"),
            working_dir=str(Path.cwd()),
            task_name=config.hydra.job.name,
        )
        folder.mkdir(parents=True, exist_ok=True)
        self._notify("on_job_start", config=config, task_function=None)
        try:
            yield
            saved = next((folder / name for name in RESULT_NAMES if (folder / name).is_file()), None)
            result.return_value, result.status = saved and json.loads(saved.read_bytes()), JobStatus.COMPLETED
        except BaseException as fault:
            result.return_value, result.status = fault, JobStatus.FAILED
            raise
        finally:
            self._notify("on_job_end", config=config, job_return=result)

    def _notify(self, event: str, **arguments: Any) -> None:
        """As in Hydra, a callback that raises costs a warning, and the `_end` events go in reverse order."""
        is_silent = self._whole.hydra.runtime.choices["hydra/job_logging"] in SILENT_LOGGING
        for callback in reversed(self._callbacks) if event.endswith("_end") else self._callbacks:
            try:
                with ExitStack() if is_silent else _log_shown():
                    getattr(callback, event, lambda **_: None)(**arguments)
            except Exception as fault:
                name = type(callback).__name__
                warnings.warn(f"Callback {name}.{event} raised {type(fault).__name__}: {fault}", stacklevel=1)


def masked_copy(composed: DictConfig) -> DictConfig:
    """For callbacks and sweepers, which often write their config to disk."""
    masked = copy.deepcopy(composed)
    with read_write(masked.hydra):
        _mask(masked, ())
    return masked


def without_hydra(composed: DictConfig) -> DictConfig:
    task = copy.deepcopy(composed)
    with open_dict(task):
        del task["hydra"]
    return task


def _mask(node: DictConfig, path: tuple[str, ...]) -> None:
    for key, written in node.items_ex(resolve=False):
        with suppress(OmegaConfBaseException):  # a value that is missing, or that only a job can resolve
            value = node[key]
            if isinstance(value, DictConfig):
                _mask(value, (*path, str(key)))
                continue
            value = OmegaConf.to_container(value, resolve=True) if isinstance(value, ListConfig) else value
            is_from_environment = ENV_EXPRESSION.search(str(written)) and is_open((*path, str(key)))
            masked = (
                MASK
                if is_from_environment and isinstance(value, str)
                else mask_config(value, (*path, str(key)))
            )
            if masked != value:
                node[key] = masked


def _instantiate(name: str, config: DictConfig) -> Any:
    if not isinstance(config, DictConfig) or "_target_" not in config:
        raise UserError(f"hydra.callbacks.{name} needs a _target_, which names the callback's class")
    try:
        with importable_cwd():
            return instantiate(config)
    except (InstantiationException, OmegaConfBaseException) as fault:
        cause = mask_patterns(str(fault.__cause__ or fault).splitlines()[0])
        raise UserError(f"hydra.callbacks.{name} could not be created: {cause}") from None


@contextmanager
def _log_shown() -> Iterator[None]:
    """Hydra's callbacks log at INFO and expect it to be seen. A caller's own logging set-up is respected."""
    root = logging.getLogger()
    if root.handlers:
        yield
        return
    handler, level = logging.StreamHandler(), root.level
    root.addHandler(handler)
    root.setLevel(logging.INFO)
    try:
        yield
    finally:
        root.removeHandler(handler)
        root.setLevel(level)
