"""The `slo` group: the limits that a good request meets."""

from dataclasses import dataclass

from llmbench.config.rules import require_positive


@dataclass
class SloConfig:
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    e2el_ms: float | None = None
    attainment: float = 0.95  # the share of requests that must meet every limit

    def __post_init__(self) -> None:
        for name, limit in self.limits_ms.items():
            require_positive(f"slo.{name}_ms", limit)
        require_positive("slo.attainment", self.attainment, 1)

    @property
    def limits_ms(self) -> dict[str, float]:
        limits = {"ttft": self.ttft_ms, "tpot": self.tpot_ms, "e2el": self.e2el_ms}
        return {name: limit for name, limit in limits.items() if limit is not None}
