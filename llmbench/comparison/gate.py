"""A comparison as a check for continuous integration: it passes only what is shown to be no worse."""

import math
from collections.abc import Sequence
from enum import IntEnum

from llmbench.comparison.answers.verdict import GATE_KEY
from llmbench.comparison.changes import Change
from llmbench.comparison.comparison import Comparison
from llmbench.core.errors import UserError
from llmbench.measure.metrics import find_metric


class GateStatus(IntEnum):
    """The values are the exit statuses of `compare --gate`."""

    PASSED = 0
    REGRESSION = 1
    NOTHING_TO_COMPARE = 2
    CANNOT_TELL = 3


def parse_gate(text: str) -> dict[str, float | None]:
    """Reads each metric's margin from a text such as `p95_ttft_ms:10,output_throughput:3`.

    A metric without a margin gets None, which stands for the runs' own `verdict.margin_pct`.
    """
    margins_pct: dict[str, float | None] = {}
    for item in text.split(","):
        key, colon, margin = (part.strip() for part in item.partition(":"))
        if key != GATE_KEY and find_metric(key).better is None:
            raise UserError(f"--gate can't use {key}, since neither more nor less of it is better in itself")
        if key in margins_pct:
            raise UserError(f"--gate names {key} twice")
        margins_pct[key] = _margin_pct(key, margin) if colon else None
    return margins_pct


def gate_status(comparison: Comparison) -> GateStatus:
    changes = gated_changes(comparison)
    if (
        any(change.decision == "regression" for change in changes)
        or comparison.failing
        or comparison.lost_slos
        or any(each.fails for each in comparison.answers)
    ):
        return GateStatus.REGRESSION
    if any(each.is_unproven for each in comparison.answers):
        return GateStatus.CANNOT_TELL
    if not (changes or any(each.is_gated for each in comparison.answers)):
        return GateStatus.NOTHING_TO_COMPARE
    is_shown = all(change.no_worse for change in changes) and not (comparison.uncompared or comparison.barred)
    return GateStatus.PASSED if is_shown else GateStatus.CANNOT_TELL


def gated_changes(comparison: Comparison) -> Sequence[Change]:
    return [change for change in comparison.comparisons if change.metric in comparison.deciding]


def _margin_pct(key: str, text: str) -> float:
    try:
        margin = float(text.removesuffix("%"))
    except ValueError:
        margin = math.nan
    if not 0 <= margin < math.inf:
        raise UserError(f"--gate needs a margin in percent after the colon, as in {key}:5, and got {text!r}")
    return margin
