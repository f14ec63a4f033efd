"""All that is known of each request of a run, before any of them is selected or summed."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from llmbench.config.slo import Slos
from llmbench.core.records import Block, Provenance, Stage, WorkerStats
from llmbench.measure.latencies import Delivery
from llmbench.measure.slo import Judgement
from llmbench.measure.table import Floats, Mask, RequestTable
from llmbench.measure.tally import Integers
from llmbench.measure.telemetry import Series


@dataclass(frozen=True)
class Run:
    """What the measurements of one run share. Each array has a value for every record, measured or not."""

    table: RequestTable
    slos: Slos
    provenance: Provenance | None
    series: dict[str, Series]
    skip_s: float | None
    measured: Mask
    delivery: Delivery
    latencies_ms: dict[str, Floats]
    judgement: Judgement
    max_failure_rate: float

    @cached_property
    def round_numbers(self) -> Integers:
        """-1 for a request of no round. An interval selects hundreds of sets of rounds, which integers make quick."""
        return np.nan_to_num(self.table["round"], nan=-1).astype(np.int64)

    @property
    def stages(self) -> list[Stage]:
        return self.provenance.stages if self.provenance else []

    @property
    def blocks(self) -> list[Block]:
        return self.provenance.blocks if self.provenance else []

    @property
    def workers(self) -> list[WorkerStats]:
        return self.provenance.workers if self.provenance else []

    @property
    def wait_ms(self) -> Floats:
        """From a request's scheduled time to the first thing that its user saw."""
        latencies = self.latencies_ms
        return np.where(self.table["streamed"] == 1, latencies["scheduled_ttft"], latencies["scheduled_e2el"])
