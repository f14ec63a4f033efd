"""A plan that has only lengths. It is stored in columns, so millions of rows need no object for each."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from llmbench.config.workload import MAX_REQUESTS
from llmbench.core.errors import UserError
from llmbench.core.plan import Conversation, Endpoint, Lane, Source, Synthetic, Turn
from llmbench.workloads.arrivals import Integers, Schedule
from llmbench.workloads.prefixes import Blocks, ideal_reuse
from llmbench.workloads.variation import lap_salt, varied


@dataclass
class LengthPlan:
    """Each column has one value for each scheduled request."""

    input_len: Integers
    output_len: Integers
    schedule: Schedule
    origin: Source
    endpoint: Endpoint
    seed: int
    blocks: Blocks | None = None
    block_size: int = 0
    category: NDArray[Any] | None = None
    adapter: NDArray[Any] | None = None

    def source(self) -> Source:
        reuse, rows = None, self.schedule.lap_rows
        if self.blocks:
            blocks = self.blocks.take(np.arange(rows)) if rows else self.blocks
            reuse = ideal_reuse(self.input_len[:rows], blocks, self.block_size)
        return replace(self.schedule.annotate(self.origin), ideal_prefix_reuse=reuse)

    def to_lane(self) -> Lane:
        count, schedule = len(self.input_len), self.schedule
        if count > MAX_REQUESTS:
            raise UserError(
                f"{count:,} rows are past the limit of {MAX_REQUESTS:,} for one run. "
                "Cut a window with workload.start_s and workload.duration_s"
            )
        blocks: list[tuple[int, ...]] = [()] * count
        if self.blocks:
            ids = self.blocks.ids.tolist()
            blocks = [tuple(ids[start:end]) for start, end in pairwise(self.blocks.offsets.tolist())]
        columns = (self.input_len, self.output_len, schedule.at_s, self.category, self.adapter)
        rows = zip(*([None] * count if each is None else each.tolist() for each in columns), strict=True)
        conversations = tuple(
            Conversation(
                str(index),
                (
                    Turn(
                        Synthetic(length, index, blocks[index], self.block_size),
                        output,
                        True,
                        at_s,
                        endpoint=self.endpoint,
                        stream=True,
                    ),
                ),
                category,
                adapter,
            )
            for index, (length, output, at_s, category, adapter) in enumerate(rows)
        )
        if (rows_each := schedule.lap_rows) and self.blocks:  # without blocks, each prompt is new already
            conversations = tuple(
                varied(each, lap_salt(index // rows_each)) for index, each in enumerate(conversations)
            )
        return Lane(
            conversations,
            self.source(),
            self.seed,
            schedule.concurrency,
            schedule.duration_s,
            stages=schedule.stages,
        )
