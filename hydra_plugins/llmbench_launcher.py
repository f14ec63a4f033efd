"""The launcher through which a sweeper plugin hands its jobs to llmbench. Hydra only loads one from this package."""

from collections.abc import Callable, Sequence
from typing import Any

from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext
from omegaconf import DictConfig


class TrialLauncher(Launcher):
    """Passes each batch of overrides to the task function. Unlike Hydra's launchers, it writes no config to disk."""

    def setup(self, *, hydra_context: HydraContext, task_function: Any, config: DictConfig) -> None:
        self._launch: Callable[[Sequence[Sequence[str]], int], list[JobReturn]] = task_function

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> list[JobReturn]:
        return self._launch(job_overrides, initial_job_idx)
