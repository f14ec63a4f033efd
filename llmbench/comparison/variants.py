"""Sorts saved runs into variants, each one config and its repeats, and names them by what differs."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any

from llmbench.config.masking import comparable
from llmbench.config.study import VerdictConfig
from llmbench.core.run_folder import RunFolder
from llmbench.core.sweep_folder import SweepFolder, sweep_of
from llmbench.measure.metrics import Metric, find_metric
from llmbench.measure.result import RunResult

# These keys change nothing that is measured.
IGNORED_KEYS = ("repeat", "mlflow", "print_output", "hydra", "verdict", "answers")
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
class SavedRun(RunResult):
    """A run as one sample of a comparison."""

    twin: int | None = None
    """Its number among the jobs of its sweep whose saved configs are wholly equal."""

    def value(self, metric: Metric) -> float | None:
        value = metric.read(self.summary)
        has_no_output = metric.key == "output_throughput" and self.summary.get("completed") == 0
        return 0.0 if value is None and has_no_output else value

    @cached_property
    def verdict(self) -> VerdictConfig:
        return VerdictConfig(**self.config["verdict"])

    @property
    def is_paired(self) -> bool:
        return self.verdict.is_paired

    @property
    def tool(self) -> str:
        """The program that measured it."""
        return self.provenance.imported.tool if self.provenance.imported else "llmbench"

    @property
    def is_partial(self) -> bool:
        return bool(self.summary["partial"])

    @property
    def is_job(self) -> bool:
        """Whether it is one of a sweep's numbered runs."""
        return sweep_of(self.path) is not None

    @property
    def job_name(self) -> str | None:
        sweep = sweep_of(self.path)
        return sweep.job_name(self.path) if sweep else None

    @cached_property
    def sweep_load_s(self) -> float:
        """The load of all the variants of its paired sweep, whether or not they are being compared."""
        siblings = SweepFolder(self.folder.path.parent).runs() if self.is_job else [self.folder]
        return sum(block.load_s for run in siblings for block in run.read_provenance().blocks)

    @cached_property
    def settings(self) -> dict[str, str]:
        """The config by its dotted keys, as text. A large value is one setting, shown by its digest."""
        config = comparable(self.config)
        sampling, bias = dict(config.get("sampling", {})), self.provenance.logit_bias
        if bias and len(sampling["logit_bias"]) > MAX_SHOWN_BIASES:
            sampling["logit_bias"] = f"{bias['size']} tokens ({bias['digest'][:8]})"
        for key in ("json_schema", "tools"):
            if isinstance(sampling.get(key), dict | list):
                sampling[key] = f"set ({sha256(repr(sampling[key]).encode()).hexdigest()[:8]})"
        config |= {"sampling": sampling, "measured_by": self.tool}
        twin = {} if self.twin is None else {"variant": str(self.twin)}
        return twin | {key: _text(value) for key, value in flatten(config) if not _is_ignored(key)}

    @cached_property
    def overrides(self) -> dict[str, str]:
        pairs = (word.lstrip("+~").partition("=") for word in self.provenance.command)
        return {key: value for key, equals, value in pairs if equals and not _is_ignored(key)}

    def value_of(self, axis: str) -> str:
        """An axis is a dotted key or a group."""
        return self.settings.get(OPTION_KEYS.get(axis, axis)) or self.overrides.get(axis, UNSET)


@dataclass(frozen=True)
class Repeats:
    """One variant, with all its runs."""

    label: str
    axes: dict[str, str]
    runs: list[SavedRun]

    @classmethod
    def along(cls, axes: Sequence[str], runs: list[SavedRun], side: str | None = None) -> "Repeats":
        values = {axis: runs[0].value_of(axis) for axis in axes}
        label = " ".join(f"{short_name(axis, axes)}={value}" for axis, value in values.items())
        if side is None:
            return cls(label or "all runs", values, runs)
        return cls(f"{side}: {label}" if label else side, {"side": side} | values, runs)

    @property
    def counted(self) -> list[SavedRun]:
        """The finished runs. An unfinished run measured other requests, so it counts only if no run finished."""
        return [run for run in self.runs if not run.is_partial] or self.runs

    def values(self, key: str) -> list[float]:
        metric = find_metric(key)
        return [value for run in self.counted if (value := run.value(metric)) is not None]


def read_runs(folders: Iterable[RunFolder]) -> list[SavedRun]:
    """A run that is named twice, or through a copy, is read once."""
    runs = list(map(SavedRun, folders))
    distinct = {repr((run.provenance, run.settings, run.config["repeat"], run.summary)): run for run in runs}
    return _with_twins_apart(list(distinct.values()))


def _with_twins_apart(runs: list[SavedRun]) -> list[SavedRun]:
    """Numbers the jobs of one sweep whose saved configs are wholly equal, so that they count as variants.

    Either the user made them identical on purpose, or they differ in a credential, which has no fingerprint.
    """
    seen, numbers = Counter[object](), []
    for run in runs:
        sweep = run.folder.path.parent if run.is_job else id(run)
        seen[twin := (sweep, frozenset(run.settings.items()), run.config["repeat"])] += 1
        numbers.append(seen[twin])
    if max(numbers) == 1:
        return runs
    return [replace(run, twin=n) for run, n in zip(runs, numbers, strict=True)]


def flatten(mapping: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in mapping.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def by_config(runs: Sequence[SavedRun]) -> list[list[SavedRun]]:
    """Groups the runs that have equal settings, in the order of each group's first run."""
    groups: dict[frozenset[tuple[str, str]], list[SavedRun]] = {}
    for run in runs:
        groups.setdefault(frozenset(run.settings.items()), []).append(run)
    return list(groups.values())


def by_origin(runs: Sequence[SavedRun]) -> dict[str, list[SavedRun]]:
    """Groups the runs under the name of their sweep's folder, or of their own folder if they are in no sweep."""
    origins: dict[Path, list[SavedRun]] = {}
    for run in runs:
        origins.setdefault(run.folder.path.parent if run.is_job else run.folder.path, []).append(run)
    has_own_name = len({path.name for path in origins} - {""}) == len(origins)
    return {path.name if has_own_name else str(path): group for path, group in origins.items()}


def was_run_anew(repeats: Sequence[SavedRun]) -> bool:
    """Whether the same command was given twice, which shows in two runs with the same value of `repeat`."""
    return len({run.config["repeat"] for run in repeats}) < len(repeats)


def sort_into_variants(runs: Sequence[SavedRun], swept: Collection[str]) -> list[Repeats]:
    """Runs with equal configs are repeats of one variant.

    The exception is one command that was given twice, as before and after an upgrade. Each folder is then a variant.
    """
    groups = by_config(runs)
    if len(groups) == 1 and was_run_anew(runs):
        return [Repeats(name, {}, group) for name, group in by_origin(runs).items()]
    axes = find_axes([group[0] for group in groups], swept)
    return [Repeats.along(axes, group) for group in groups]


def differing_settings(runs: Sequence[SavedRun]) -> dict[str, list[str]]:
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    values = {key: [run.settings.get(key, UNSET) for run in runs] for key in keys}
    return {key: each for key, each in values.items() if len(set(each)) > 1}


def short_name(axis: str, axes: Iterable[str]) -> str:
    """Shortens `sampling.top_k` to `top_k`, unless the short name would be ambiguous."""

    def shortened(key: str) -> str:
        return key.replace("/", ".").split(".", 1)[-1]

    name = shortened(axis)
    return axis if name in ("name", "seed") or [*map(shortened, axes)].count(name) > 1 else name


def find_axes(runs: Sequence[SavedRun], swept: Collection[str]) -> list[str]:
    """The keys that name the variants: those that were swept or typed differently, and any others that are needed
    to tell the runs apart."""

    def count_apart(axes: list[str]) -> int:
        return len({tuple(map(run.value_of, axes)) for run in runs})

    typed = dict.fromkeys([*swept, *(key for run in runs for key in run.overrides)])
    axes = [axis for axis in typed if count_apart([axis]) > 1]
    for axis in ("measured_by", *OPTION_KEYS, *differing_settings(runs)):
        if count_apart([*axes, axis]) > count_apart(axes):
            axes.append(axis)
    return axes


def _is_ignored(key: str) -> bool:
    return key.replace("/", ".").partition(".")[0] in IGNORED_KEYS


def _text(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)
