"""The `slo` group: the limits that a good request meets."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from llmbench.config.rules import Positive, Section
from llmbench.core.errors import UserError


@dataclass
class SloConfig(Section):
    section = "slo"

    ttft_ms: Annotated[float | None, Positive()] = None
    """The limit on the time from a request's scheduled start to its first token."""
    tpot_ms: Annotated[float | None, Positive()] = None
    """The limit on a request's time for each output token after its first chunk."""
    e2el_ms: Annotated[float | None, Positive()] = None
    """The limit on the time from a request's scheduled start to its end."""
    attainment: Annotated[float, Positive(1)] = 0.95
    """The share of requests that must keep every limit."""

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

    def require_measurable(self, tenant: str | None, is_streamed: bool) -> None:
        """`is_streamed` says whether any reply of the tenant, or of a run without tenants, is streamed."""
        keys = [f"slo.{name}_ms" for name in self.for_tenant(tenant).limits_ms if name != "e2el"]
        if keys and not is_streamed:
            whose = f" of tenant {tenant}" if tenant else ""
            raise UserError(
                f"{' and '.join(keys)} cannot be measured, because no reply{whose} is streamed (workload.stream=false, "
                f"embeddings or rerank). Set {'it' if len(keys) == 1 else 'them'} to null, and use slo.e2el_ms"
            )

    @property
    def limited(self) -> set[str]:
        """The latencies that have a limit for any tenant."""
        return {name for slo in self.tenants.values() or [self.run] for name in slo.limits_ms}

    @property
    def is_set(self) -> bool:
        return bool(self.limited)
