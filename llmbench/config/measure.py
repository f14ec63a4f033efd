"""The `measure` group: which part of a run is measured."""

from dataclasses import dataclass

from llmbench.config.rules import require_range


@dataclass
class MeasureConfig:
    skip_s: float | None = (
        None  # leave out this much of the start, and the drain at the end; 0: only the drain
    )

    def __post_init__(self) -> None:
        require_range("measure.skip_s", self.skip_s, 0)
