"""A sweep over the load as curves: one line for each setting of the other swept keys."""

import math
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from llmbench.comparison.comparison import Comparison, Variant
from llmbench.comparison.variants import short_name
from llmbench.config.slo import SloConfig, Slos
from llmbench.core.checks import Check
from llmbench.core.records import Metrics
from llmbench.core.run_folder import RunFolder
from llmbench.measure.result import RunResult

LOAD_KEYS = ("rate", "concurrency", "speedup")


@dataclass(frozen=True)
class Point:
    load: float
    runs: list[Path]
    """The folders of the repeats at this load."""
    summaries: list[Metrics]
    slos: Slos

    def mean(self, key: str) -> float | None:
        values = [value for each in self.summaries if (value := each.get(key)) is not None]
        return fmean(values) if values else None

    @property
    def checks(self) -> dict[str, str]:
        return {check["name"]: check["message"] for each in self.summaries for check in each["checks"]}

    @property
    def holds(self) -> bool | None:
        """Whether every repeat met the SLO with a stable queue. None without an SLO, or where it is unknown."""
        outcomes = {None if each["partial"] else each.get("slo_met") for each in self.summaries}
        if any(Check(*each).consequence.stops_sizing for each in self.checks.items()):
            outcomes.add(None)
        if False in outcomes or (self.slos.is_set and "queue_growing" in self.checks):
            return False
        return True if outcomes == {True} else None

    @property
    def power(self) -> float:
        """Kleinrock's ratio of throughput to latency."""
        return (self.mean("request_throughput") or 0) / (self.mean("mean_scheduled_e2el_ms") or math.inf)


@dataclass(frozen=True)
class Curve:
    label: str
    points: list[Point]
    """In order of load."""

    @property
    def knee(self) -> Point | None:
        """The load past which latency rises faster than throughput. None if the sweep did not enclose it."""
        best = max(self.points, key=lambda each: each.power)
        return None if best is self.points[0] or best is self.points[-1] else best


@dataclass(frozen=True)
class Curves:
    axis: str
    """The swept key, such as `workload.rate`."""
    lines: list[Curve]

    @property
    def load_name(self) -> str:
        return self.axis.rpartition(".")[2]

    @property
    def points(self) -> list[Point]:
        return [point for line in self.lines for point in line.points]

    @property
    def slo(self) -> SloConfig | None:
        """The SLO, if every request of every point was held to the same one."""
        slos = [slo for each in self.points for slo in each.slos.tenants.values() or [each.slos.run]]
        return slos[0] if slos[0].limits_ms and all(each == slos[0] for each in slos) else None


def find_curves(comparison: Comparison) -> Curves | None:
    """None unless the variants differ in a load that is a number in all of them."""
    variants = comparison.variants
    if comparison.rounds or "side" in variants[0].axes:  # these ask for verdicts
        return None
    loads = {
        axis: {_load(each, axis) for each in variants}
        for axis in variants[0].axes
        if axis.startswith("workload.") and axis.rpartition(".")[2] in LOAD_KEYS
    }
    axes = [axis for axis, values in loads.items() if None not in values and len(values) > 1]
    if not axes:
        return None
    axis = max(axes, key=lambda each: len(loads[each]))
    lines: dict[str, list[Point]] = {}
    for variant in sorted(variants, key=lambda each: _load(each, axis) or 0):
        others = [
            f"{short_name(key, variant.axes)}={value}" for key, value in variant.axes.items() if key != axis
        ]
        lines.setdefault(" ".join(others), []).append(_point(variant, _load(variant, axis) or 0))
    if all(len(points) == 1 for points in lines.values()):
        return None
    return Curves(axis, [Curve(label, points) for label, points in lines.items()])


def _load(variant: Variant, axis: str) -> float | None:
    try:
        return float(variant.axes[axis])
    except ValueError:
        return None


def _point(variant: Variant, load: float) -> Point:
    folders = [RunFolder(Path(each)) for each in variant.runs]
    summaries: list[Metrics] = [RunResult(each).summary for each in folders]
    return Point(load, [each.path for each in folders], summaries, Slos.of(folders[0].read_config()))
