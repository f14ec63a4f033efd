"""Sets Hydra up to read llmbench's configs, and leaves a caller's own Hydra as it found it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import yaml
from hydra import initialize_config_dir
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.types import RunMode
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from llmbench.config.compose.mistakes import explain
from llmbench.config.compose.schemas import SchemaSource
from llmbench.config.compose.secrets import mask_override
from llmbench.core.errors import UserError
from llmbench.core.paths import CONF_DIR
from llmbench.core.sweep_folder import Recipe

FOLDER_KEYS = ("hydra.sweep.dir=", "hydra.run.dir=")


@dataclass(frozen=True)
class SavedRun:
    config: dict[str, Any]
    command: list[str]


@dataclass(frozen=True)
class CommandLine:
    overrides: list[str]
    multirun: bool = False
    config_dir: str | None = None
    config_name: str = "config"
    saved: SavedRun | None = None
    """For `rerun`: the run whose config takes the place of `config_name`."""
    may_hold_masks: bool = False
    """The overrides were saved, so the user must give each masked secret again."""
    sends_load: bool = True
    """If it is false, a masked secret does no harm."""
    folder: Path | None = None
    """For `resume`: it takes the place of Hydra's output folder."""

    @classmethod
    def again(cls, recipe: Recipe, overrides: list[str], *, multirun: bool) -> "CommandLine":
        """A saved study's command. A key that is given again keeps its place, and so the order of the jobs."""
        joined = {each.partition("=")[0].lstrip("+"): each for each in recipe.overrides}
        for each in overrides:
            key = each.partition("=")[0].lstrip("+")
            is_added = "." in key and (each.startswith("+") or joined.get(key, "").startswith("+"))
            joined[key] = f"++{each.lstrip('+')}" if is_added else each  # whether or not the key was saved
        saved = SavedRun(recipe.saved_config, recipe.saved_command) if recipe.saved_config else None
        return cls(
            list(joined.values()), multirun, recipe.config_dir, recipe.config_name, saved, may_hold_masks=True
        )

    def recipe(self) -> Recipe:
        overrides = [
            mask_override(each) for each in self.overrides if not each.lstrip("+").startswith(FOLDER_KEYS)
        ]
        config_dir = self.config_dir and str(Path(self.config_dir).absolute())
        saved = self.saved or SavedRun({}, [])
        return Recipe(overrides, config_dir, self.config_name, saved.config or None, saved.command)


class AddedSources(SearchPathPlugin):
    """Adds `--config-dir` and the schemas to the search path. It does nothing while another program sets Hydra up."""

    sources: ClassVar[dict[str, str]] = {}

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for provider, path in self.sources.items():
            search_path.append(provider, path)


@contextmanager
def open_loader(line: CommandLine) -> Iterator[ConfigLoader]:
    """Whatever Hydra refuses inside the block becomes a UserError."""
    if line.config_dir is not None and not Path(line.config_dir).is_dir():
        raise UserError(f"--config-dir {line.config_dir} is not a folder")
    Plugins.instance().register(SchemaSource)
    Plugins.instance().register(AddedSources)
    hydra, version = GlobalHydra.instance(), VersionBase.instance()
    before = (hydra.hydra, version.version_base, JobRuntime().get("name"))
    try:
        hydra.clear()
        folder = {"command-line": f"file://{Path(line.config_dir).resolve()}"} if line.config_dir else {}
        AddedSources.sources = folder | {"llmbench": "llmbench://"}
        initialize_config_dir(str(CONF_DIR), "llmbench", version_base="1.3")
        AddedSources.sources = {}
        yield hydra.config_loader()
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as fault:
        raise explain(fault, line.overrides) from None
    finally:
        hydra.hydra, version.version_base, job_name = before
        JobRuntime().set("name", job_name)


def load(loader: ConfigLoader, config_name: str, overrides: list[str], mode: RunMode) -> DictConfig:
    """Composes a config. Hydra's record of the overrides is masked, since it can end up in a folder's name."""
    try:
        composed = loader.load_configuration(config_name, overrides, mode)
    except KeyError as fault:
        if isinstance(fault, OmegaConfBaseException):
            raise
        raise UserError(f"hydra.job.env_copy names {fault}, which is not set") from None
    settings = composed.hydra
    record: Any = OmegaConf.to_container(settings.overrides)
    dirname: str = dict(settings.job.items_ex(resolve=False, keys=["override_dirname"]))["override_dirname"]
    for kind, texts in record.items():
        settings.overrides[kind] = [mask_override(text) for text in texts]
        for text in texts:
            dirname = dirname.replace(text.partition("=")[2], mask_override(text).partition("=")[2])
    settings.job.override_dirname = dirname
    return composed


@contextmanager
def as_current(composed: DictConfig) -> Iterator[None]:
    """Makes `${hydra:...}` and `HydraConfig.get()` answer from this config."""
    current = HydraConfig.instance()
    before = current.cfg
    current.set_config(composed)
    try:
        yield
    finally:
        current.cfg = before
