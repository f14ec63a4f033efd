"""`llmbench trend`: gathers the results of many nights from folders or from MLflow, and follows them."""

import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from llmbench.api import commands
from llmbench.api.outputs import Outputs
from llmbench.comparison.labels import saved_label
from llmbench.comparison.margins import parse_margins
from llmbench.comparison.trend import Trend, find_trend
from llmbench.comparison.trend.series import Night
from llmbench.comparison.trend.standing import Standing
from llmbench.comparison.variants import SavedRun, by_config, sort_into_variants
from llmbench.config.compose.secrets import mask_override
from llmbench.config.run import MlflowConfig
from llmbench.core.errors import UserError
from llmbench.core.run_folder import RunFolder
from llmbench.core.sweep_folder import SweepFolder
from llmbench.measure.metrics import find_metric
from llmbench.report.page import Page
from llmbench.report.setup_view import command_line
from llmbench.report.trend_view import trend_cases, trend_page
from llmbench.results import open_result, runs_in
from llmbench.results.studies import is_of_searches
from llmbench.tracking.history import fetch_experiment

MAX_RESULTS = 5000
MAX_DEPTH = 3  # of the folders in which results are sought
MAX_NAMED_RESULTS = 4  # in the command that the page shows


@dataclass(frozen=True)
class TrendArguments:
    runs: Sequence[str]
    experiment: str | None = None
    metrics: Sequence[str] = ()
    gate: str | None = None
    accept: Sequence[str] = ()
    tracking_uri: str | None = None

    @property
    def command(self) -> list[str]:
        runs = [self.runs[0], "...", self.runs[-1]] if len(self.runs) > MAX_NAMED_RESULTS else self.runs
        flags = [
            ("--experiment", self.experiment),
            ("--metrics", ",".join(self.metrics)),
            ("--gate", self.gate),
        ]
        flags += [("--accept", each) for each in self.accept]
        return [
            "trend",
            *map(mask_override, runs),
            *(word for pair in flags if pair[1] for word in pair if word),
        ]


@dataclass(frozen=True)
class Found:
    """A folder that should hold one night's result."""

    path: Path
    origin: Path
    """The folder by which the user knows it. It differs from `path` for a copy from MLflow."""
    saved_unix_s: float
    run_id: str | None = None


def trend(asked: TrendArguments, outputs: Outputs) -> tuple[Trend, Page]:
    with outputs.answering(command_line(asked.command)), tempfile.TemporaryDirectory() as scratch:
        if asked.gate is None and (asked.accept or outputs.junit):
            raise UserError(
                "An accepted run and a JUnit file are a gate's, so give the gate its metrics and margins"
            )
        margins_pct = None if asked.gate is None else parse_margins(asked.gate)
        for key in (*asked.metrics, *(margins_pct or ())):
            find_metric(key)
        named = _named(_gather(asked, Path(scratch)))
        nights, left_out, unread = _read(named)
        if not nights:
            raise UserError(f"There is no measured run to follow. {' '.join(left_out[:3])}".strip())
        accepted = {_accepted_name(each, named, nights) for each in asked.accept}
        found = find_trend(nights, asked.metrics, margins_pct, accepted, left_out)
        latest = max(nights, key=lambda each: each.started_unix_s)
        if found.gate is not None:
            found.gate += _lost_nights(unread, named, latest)
        page = trend_page(found, latest.runs, asked.command)
        outputs.write(page, trend_cases(found))
    return found, page


def _gather(asked: TrendArguments, scratch: Path) -> list[Found]:
    names, experiment = list(asked.runs), asked.experiment
    is_bare_name = len(names) == 1 and not (
        Path(names[0]).exists() or re.search(r"/|^[0-9a-f]{32}$", names[0])
    )
    if is_bare_name and experiment is None:
        experiment = names.pop()
    if not names and experiment is None:
        raise UserError("Name the folders of the runs to follow, or an MLflow experiment")
    found = [
        each for name in names for each in _results_in(commands.locate(name, asked.tracking_uri), MAX_DEPTH)
    ]
    try:
        if experiment is not None:
            fetched = fetch_experiment(MlflowConfig(True, asked.tracking_uri, experiment), scratch)
            found += [Found(each.copy, each.folder, each.started_unix_s, each.run_id) for each in fetched]
    except UserError as fault:
        if asked.experiment is None:
            raise UserError(f"There is no folder {mask_override(experiment or '')}. {fault}") from None
        raise
    if len(found) > MAX_RESULTS:
        raise UserError(f"A trend follows at most {MAX_RESULTS:,} results, and there are {len(found):,}")
    return list({each.path.resolve(): each for each in found}.values())


def _results_in(path: Path, depth: int) -> Iterator[Found]:
    """A glob also matches files, such as last night's page, and those are passed over."""
    if not path.is_dir():
        return
    is_result = RunFolder(path).provenance_path.is_file() or SweepFolder(path).holds_sweep()
    inner = [] if is_result or not depth else sorted(each for each in path.glob("[!.]*") if each.is_dir())
    if SweepFolder(path).read_listing().kind == "grid" and _is_import(SweepFolder(path)):
        inner = [each.path for each in SweepFolder(path).runs()]  # they were measured at their own times
    if not inner:
        yield Found(path, path.resolve(), path.stat().st_mtime)
    for each in inner:
        yield from _results_in(each, depth - 1)


def _is_import(folder: SweepFolder) -> bool:
    return folder.read_listing().command[:1] == ["import"]


def _named(found: list[Found]) -> dict[str, Found]:
    """Each result is named by as much of the end of its path as tells all of them apart."""
    for parts in range(1, max((len(each.origin.parts) for each in found), default=1) + 1):
        names = [str(Path(*each.origin.parts[-parts:])) for each in found]
        if len(set(names)) == len({each.origin for each in found}):
            break
    counts = Counter(names)  # a CI job may save into the same folder every night
    return {
        each.run_id or name if counts[name] > 1 else name: each
        for name, each in zip(names, found, strict=True)
    }


def _read(named: dict[str, Found]) -> tuple[list[Night], list[str], list[str]]:
    """Returns the nights, a sentence for each result that gives none, and the names of those that can't be read."""
    nights: dict[object, Night] = {}
    left_out, unread = [], []
    for name, found in named.items():
        try:
            if is_of_searches(result := open_result(found.path)):
                left_out.append(f"{name} is a search, whose probes have no fixed load.")
                continue
            runs = [SavedRun(each.folder) for each in runs_in(result)]
            if any(each.summary.get("predicted") for each in runs):
                left_out.append(f"{name} is a prediction, and no measurement.")
                continue
            for night in _nights(name, runs):
                # A copy of a result, or one that is both a folder and in MLflow, counts once.
                nights.setdefault(
                    repr([night.variant, night.runs[0].provenance, night.runs[0].summary]), night
                )
        except (UserError, OSError) as fault:
            left_out.append(f"{name} can't be read: {fault}")
            unread.append(name)
    return list(nights.values()), left_out, unread


def _nights(name: str, runs: list[SavedRun]) -> list[Night]:
    nights = [Night(name, repeats) for repeats in by_config(runs)]
    if len({frozenset(each.workload.items()) for each in nights}) == len(nights):
        return nights
    return [Night(name, each.runs, saved_label(each)) for each in sort_into_variants(runs, ())]


def _accepted_name(given: str, named: dict[str, Found], nights: Sequence[Night]) -> str:
    for name, found in named.items():
        is_meant = given in (name, found.run_id) or Path(given).resolve() == found.origin
        if is_meant and any(each.name == name for each in nights):
            return name
    raise UserError(f"The accepted run {given} is none of those that are followed, such as {nights[-1].name}")


def _lost_nights(unread: Sequence[str], named: dict[str, Found], latest: Night) -> list[Standing]:
    """If tonight's run left no result, the gate must not pass on last night's."""
    return [
        Standing(series=name, metric="result", margin_pct=0, reason=f"{name} is newer, and holds no result.")
        for name in unread
        if named[name].saved_unix_s > max(latest.started_unix_s, named[latest.name].saved_unix_s)
    ]
