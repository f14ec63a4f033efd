"""The `slo` group: the limits that a good request meets."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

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


@dataclass(frozen=True)
class Slos:
    """A run's SLO, and each tenant's when the workload is a mix."""

    run: SloConfig
    tenants: Mapping[str, SloConfig] = field(default_factory=dict)

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Slos":
        """From a saved config. A key that a tenant does not set has the run's value."""
        run, tenants = config.get("slo", {}), config.get("workload", {}).get("tenants") or {}
        own = {name: each.get("slo") or {} for name, each in tenants.items() if each.get("enabled", True)}
        return cls(SloConfig(**run), {name: SloConfig(**run | slo) for name, slo in own.items()})

    def for_tenant(self, tenant: str | None) -> SloConfig:
        return self.run if tenant is None else self.tenants.get(tenant, self.run)

    @property
    def limited(self) -> set[str]:
        """The latencies that have a limit for any tenant."""
        return {name for slo in self.tenants.values() or [self.run] for name in slo.limits_ms}

    @property
    def is_set(self) -> bool:
        return bool(self.limited)
