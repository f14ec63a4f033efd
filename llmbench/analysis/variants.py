"""Sorts saved runs into variants, each one config and its repeats, and names them by what differs."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from llmbench.analysis.summary import analyse
from llmbench.records import Metrics, Provenance
from llmbench.run_folder import RunFolder

IGNORED_KEYS = ("repeat", "mlflow", "print_output", "hydra")  # they change nothing that is measured
MAX_SHOWN_BIASES = 3
UNSET = "unset"
# Where the config holds the option that was chosen for a group.
OPTION_KEYS = {
    "engine": "engine.name",
    "engine/gpu": "engine.gpu.name",
    "engine/lora": "engine.lora.name",
    "engine/speculative": "engine.speculative.method",
    "workload": "workload.name",
}


@dataclass(frozen=True)
class SavedRun:
    folder: RunFolder
    config: dict[str, Any]
    provenance: Provenance
    summary: Metrics

    @classmethod
    def read(cls, folder: RunFolder) -> "SavedRun":
        summary = folder.read_summary() or analyse(folder).summary
        return cls(folder, folder.read_config(), folder.read_provenance(), summary)

    @cached_property
    def settings(self) -> dict[str, str]:
        """The config by its dotted keys, as text."""
        config, bias = self.config, self.provenance.logit_bias
        if bias and len(config["sampling"]["logit_bias"]) > MAX_SHOWN_BIASES:
            brief = f"{bias['size']} tokens ({bias['digest'][:8]})"
            config = config | {"sampling": config["sampling"] | {"logit_bias": brief}}
        return {key: _text(value) for key, value in flatten(config) if not _is_ignored(key)}

    @cached_property
    def overrides(self) -> dict[str, str]:
        pairs = (word.lstrip("+~").partition("=") for word in self.provenance.command)
        return {key: value for key, equals, value in pairs if equals and not _is_ignored(key)}

    def value_of(self, axis: str) -> str:
        """An axis is a dotted key or a group."""
        return self.settings.get(OPTION_KEYS.get(axis, axis)) or self.overrides.get(axis, UNSET)


@dataclass(frozen=True)
class Repeats:
    label: str
    axes: dict[str, str]
    runs: list[SavedRun]

    @property
    def counted(self) -> list[SavedRun]:
        """A partial run measured other requests, so it counts only where there is no whole one."""
        return [run for run in self.runs if not run.summary["partial"]] or self.runs

    def values(self, metric: str) -> list[float]:
        absent = 0.0 if metric == "output_throughput" else None  # no good request
        values = (run.summary.get(metric) for run in self.counted)
        return [known for value in values if (known := absent if value is None else value) is not None]


def flatten(mapping: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in mapping.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def sort_into_variants(runs: Sequence[SavedRun], swept: Collection[str]) -> list[Repeats]:
    """In the order of each variant's first run."""
    by_config: dict[frozenset[tuple[str, str]], list[SavedRun]] = {}
    for run in runs:
        by_config.setdefault(frozenset(run.settings.items()), []).append(run)
    if len(by_config) == 1 and len({run.config["repeat"] for run in runs}) < len(runs):
        return _by_origin(runs)
    axes = _axes([group[0] for group in by_config.values()], swept)
    variants = []
    for group in by_config.values():
        values = {axis: group[0].value_of(axis) for axis in axes}
        label = " ".join(f"{short_name(axis, axes)}={value}" for axis, value in values.items())
        variants.append(Repeats(label or "all runs", values, group))
    return variants


def differing_settings(runs: Sequence[SavedRun]) -> dict[str, list[str]]:
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    values = {key: [run.settings.get(key, UNSET) for run in runs] for key in keys}
    return {key: each for key, each in values.items() if len(set(each)) > 1}


def short_name(axis: str, axes: Iterable[str]) -> str:
    """Without its top group, where that leaves it plain."""

    def shortened(key: str) -> str:
        return key.replace("/", ".").split(".", 1)[-1]

    name = shortened(axis)
    return axis if name in ("name", "seed") or [*map(shortened, axes)].count(name) > 1 else name


def _axes(runs: Sequence[SavedRun], swept: Collection[str]) -> list[str]:
    """What was swept or typed differently, and as few other keys as it takes to tell the runs apart."""

    def count_apart(axes: list[str]) -> int:
        return len({tuple(map(run.value_of, axes)) for run in runs})

    typed = dict.fromkeys([*swept, *(key for run in runs for key in run.overrides)])
    axes = [axis for axis in typed if count_apart([axis]) > 1]
    for axis in (*OPTION_KEYS, *differing_settings(runs)):
        if count_apart([*axes, axis]) > count_apart(axes):
            axes.append(axis)
    return axes


def _by_origin(runs: Sequence[SavedRun]) -> list[Repeats]:
    """One config that was run anew, as before and after a server's upgrade: each sweep or lone run is a variant."""
    origins: dict[Path, list[SavedRun]] = {}
    for run in runs:
        path = run.folder.path
        origins.setdefault(path.parent if path.name.isdecimal() else path, []).append(run)
    has_own_name = len({path.name for path in origins} - {""}) == len(origins)
    return [Repeats(path.name if has_own_name else str(path), {}, group) for path, group in origins.items()]


def _is_ignored(key: str) -> bool:
    return key.replace("/", ".").partition(".")[0] in IGNORED_KEYS


def _text(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)
