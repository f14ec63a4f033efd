"""The `verdict` group: how a sweep's variants are compared."""

from dataclasses import dataclass

from llmbench.config.rules import require_choice, require_positive
from llmbench.core.errors import UserError
from llmbench.measure.metrics import find_metric

MAX_BUDGET_S = 7 * 24 * 3600


@dataclass
class VerdictConfig:
    name: str = "none"
    margin_pct: float = 3.0
    budget_s: float = 600.0
    metrics: list[str] | None = None

    def __post_init__(self) -> None:
        require_choice("verdict.name", self.name, ["none", "paired"])
        require_positive("verdict.margin_pct", self.margin_pct)
        require_positive("verdict.budget_s", self.budget_s, MAX_BUDGET_S)
        if self.metrics == []:
            raise UserError("verdict.metrics is empty: name at least one metric, as in [p95_ttft_ms]")
        for key in self.metrics or []:
            if find_metric(key).better is None:
                raise UserError(
                    f"verdict.metrics can't use {key}, since neither more nor less of it is better in itself"
                )

    @property
    def is_paired(self) -> bool:
        return self.name == "paired"
