"""The `measure` group: which part of a run is measured."""

from dataclasses import dataclass

from llmbench.config.rules import require_range


@dataclass
class MeasureConfig:
    # Leaves out this many seconds at the start, and the drain at the end. 0 leaves out only the drain.
    skip_s: float | None = None

    def __post_init__(self) -> None:
        require_range("measure.skip_s", self.skip_s, 0)
