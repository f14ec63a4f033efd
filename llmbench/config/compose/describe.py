"""What `--help`, `--cfg`, `--info` and tab completion print. None of it runs a job or shows a secret."""

import io
import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import redirect_stderr, redirect_stdout, suppress
from string import Template
from typing import Any

import hydra
import yaml
from hydra.core.config_loader import ConfigLoader
from hydra.core.plugins import Plugins
from hydra.plugins.completion_plugin import CompletionPlugin
from hydra.types import RunMode
from omegaconf import OmegaConf

from llmbench.config.compose import compose, load_whole
from llmbench.config.compose.callbacks import masked_copy
from llmbench.config.compose.loader import CommandLine, as_current, load, open_loader
from llmbench.config.compose.mistakes import parse_overrides
from llmbench.config.compose.schemas import SCHEMA_GROUP
from llmbench.config.job import environment
from llmbench.config.rules import require_choice
from llmbench.core.errors import UserError


def help_text(line: CommandLine) -> str:
    with open_loader(line) as loader:
        template = load(loader, line.config_name, [], RunMode.RUN).hydra.help.template
        groups = [f"  {group}: {', '.join(loader.get_group_options(group))}\n" for group in _groups(loader)]
    return Template(template).safe_substitute(APP_CONFIG_GROUPS="".join(groups))


def config_text(line: CommandLine, part: str, package: str | None = None) -> str:
    """`part` is job, hydra or all. A sweep prints one YAML document for each job."""
    documents = [job.saved_config() for job in compose(line).jobs] if part != "hydra" else [{}]
    if part != "job":
        with open_loader(line) as loader:
            whole = load_whole(loader, line, parse_overrides(loader, line.overrides))
            with as_current(whole):
                settings: Any = OmegaConf.to_container(masked_copy(whole).hydra, enum_to_str=True)
        shown = {key: value for key, value in settings.items() if key not in ("help", "hydra_help")}
        documents = [{"hydra": shown} | each for each in documents]
    for key in package.split(".") if package and package != "_global_" else ():
        if not all(isinstance(each, dict) and key in each for each in documents):
            raise UserError(f"--package {package} is not a part of the config")
        documents = [each[key] for each in documents]
    return yaml.safe_dump_all(documents, sort_keys=False)


def info_text(line: CommandLine, topic: str) -> str:
    require_choice("--info", topic, ["all", "config", *INFO])
    sections = [f"Hydra {hydra.__version__}\n"] if topic == "all" else []
    with open_loader(line) as loader:
        parse_overrides(loader, line.overrides)
        for name, (title, lines) in INFO.items():
            if topic in (name, "all") or (topic == "config" and name != "plugins"):
                sections.append("\n  ".join([title, *lines(loader, line)]) + "\n")
    if topic in ("all", "config"):
        sections.append(f"Config\n{config_text(line, 'job')}")
    return "\n".join(sections)


def completion_text(line: CommandLine, verbs: Collection[str], config_verbs: Collection[str]) -> str:
    """Hydra's protocol: the one override is install=SHELL, uninstall=SHELL or query=SHELL."""
    action, _, shell = " ".join(line.overrides).partition("=")
    shells = {each.provides(): each for each in Plugins.instance().discover(CompletionPlugin)}  # type: ignore[attr-defined]
    if action not in ("install", "uninstall", "query") or shell not in shells:
        raise UserError(
            f"--shell-completion takes install=SHELL or uninstall=SHELL. Shells: {', '.join(shells)}"
        )
    if action == "query":
        return "\n".join(_completions(shells[shell], verbs, config_verbs)) + "\n"
    with open_loader(CommandLine([])) as loader, redirect_stdout(io.StringIO()) as text:
        getattr(shells[shell](loader), action)()  # type: ignore[call-arg]
    return text.getvalue()


def _completions(plugin: Any, verbs: Collection[str], config_verbs: Collection[str]) -> list[str]:
    *words, partial = re.split(
        r"\s+", CompletionPlugin.strip_python_or_app_name(os.environ.get("COMP_LINE", "x"))
    )
    if words and words[0] in verbs and words[0] not in config_verbs:
        return []  # the shell then completes file names
    found = [verb for verb in verbs if verb.startswith(partial)] if not words else []
    folder = re.search(r"(?:--config-dir|-cd)[ =](\S+)", " ".join(words))
    overrides = [each for each in words if "=" in each and not each.startswith("-")]
    asked = {"COMP_LINE": " ".join(["llmbench", "-m", *overrides, partial])}
    text = io.StringIO()
    # A line that is still being typed may not compose, and completion must stay silent about that.
    with (
        suppress(UserError, SystemExit),
        open_loader(CommandLine([], config_dir=folder[1] if folder else None)) as loader,
        environment(asked),
        redirect_stdout(text),
        redirect_stderr(io.StringIO()),
    ):
        plugin(loader).query("config")
    return found + [each for each in text.getvalue().split() if SCHEMA_GROUP not in each]


def _groups(loader: ConfigLoader, parent: str = "") -> Iterator[str]:
    for name in sorted(set(loader.list_groups(parent)) - {"hydra", SCHEMA_GROUP}):
        group = f"{parent}/{name}".lstrip("/")
        if loader.get_group_options(group):
            yield group
        yield from _groups(loader, group)


def _search_path(loader: ConfigLoader, line: CommandLine) -> list[str]:
    sources = load(loader, line.config_name, line.overrides, RunMode.MULTIRUN).hydra.runtime.config_sources
    return [f"{each.provider:<14}{each.schema}://{each.path}" for each in sources]


def _defaults(loader: ConfigLoader, line: CommandLine) -> list[str]:
    found = loader.compute_defaults_list(line.config_name, line.overrides, RunMode.MULTIRUN).defaults
    return [f"{each.config_path:<36}{each.package or '_global_'}" for each in found]


def _defaults_tree(loader: ConfigLoader, line: CommandLine) -> list[str]:
    found = loader.compute_defaults_list(line.config_name, line.overrides, RunMode.MULTIRUN).defaults

    def branch(parent: str, indent: str) -> Iterator[str]:
        for each in found:
            if each.parent == parent and each.config_path != parent:
                yield indent + each.config_path
                yield from branch(each.config_path, indent + "  ")

    return list(branch("<root>", ""))


def _plugins(_loader: ConfigLoader, _line: CommandLine) -> list[str]:
    return sorted({f"{each.__name__:<32}{each.__module__}" for each in Plugins.instance().discover()})


INFO: dict[str, tuple[str, Callable[[ConfigLoader, CommandLine], list[str]]]] = {
    "plugins": ("Installed Hydra Plugins", _plugins),
    "searchpath": ("Config search path", _search_path),
    "defaults-tree": ("Defaults Tree", _defaults_tree),
    "defaults": ("Defaults List, in the order of merging, with the package of each config", _defaults),
}
