"""Reads the margins of a gate."""

import math

from llmbench.comparison.answers.verdict import GATE_KEY
from llmbench.core.errors import UserError
from llmbench.measure.metrics import find_metric


def parse_margins(text: str) -> dict[str, float | None]:
    """Reads each metric's margin from a text such as `p95_ttft_ms:10,output_throughput:3`.

    A metric without a margin gets None, which stands for the runs' own `verdict.margin_pct`.
    """
    margins_pct: dict[str, float | None] = {}
    for item in text.split(","):
        key, colon, margin = (part.strip() for part in item.partition(":"))
        if key != GATE_KEY and find_metric(key).better is None:
            raise UserError(f"A gate can't use {key}, since neither more nor less of it is better in itself")
        if key in margins_pct:
            raise UserError(f"The gate names {key} twice")
        margins_pct[key] = _margin_pct(key, margin) if colon else None
    return margins_pct


def _margin_pct(key: str, text: str) -> float:
    try:
        margin = float(text.removesuffix("%"))
    except ValueError:
        margin = math.nan
    if not 0 <= margin < math.inf:
        raise UserError(f"A gate needs a margin in percent after the colon, as in {key}:5, and got {text!r}")
    return margin
