"""Several workloads at once, each a tenant."""

from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

from llmbench.config.rules import require_choice, require_range
from llmbench.config.workload.common import MAX_TENANTS, WorkloadConfig, from_mapping, require_label
from llmbench.config.workload.kinds import SINGLE_WORKLOADS
from llmbench.core.errors import UserError


@dataclass
class TenantConfig:
    workload: dict[str, Any]
    sampling: dict[str, Any] = field(default_factory=dict)
    slo: dict[str, Any] = field(default_factory=dict)
    headers: dict[str, Any] = field(default_factory=dict)
    model: str | None = None
    adapter: str | None = None
    enabled: bool = True

    def __post_init__(self) -> None:
        if self.model is not None and self.adapter is not None:
            raise UserError("set model or adapter, not both")


@dataclass
class MixConfig(WorkloadConfig):
    """Several workloads at once. A key set here applies to each tenant that does not set it."""

    name: str = "mix"
    tenants: dict[str, Any] = field(default_factory=dict)
    """Each tenant's name, with its `workload` and optionally `sampling`, `slo`, `headers`, `model`, `adapter` and
    `enabled`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("The number of workload.tenants", len(self.tenants), 0, MAX_TENANTS)
        if not self.workloads:
            raise UserError(
                "workload=mix needs an enabled tenant, such as "
                "'+workload.tenants.chat.workload={name:spec_bench,rate:2}'"
            )
        tenants = self._all_tenants.values()
        for key in self._shared_keys():
            if not any(key in self._inherited(tenant.workload) for tenant in tenants):
                raise UserError(
                    f"workload.{key} would have no effect, because every tenant sets its own. "
                    f"Set workload.tenants.NAME.workload.{key} instead"
                )

    @cached_property
    def tenant_configs(self) -> dict[str, TenantConfig]:
        """The enabled tenants."""
        return {name: tenant for name, tenant in self._all_tenants.items() if tenant.enabled}

    @cached_property
    def workloads(self) -> dict[str, WorkloadConfig]:
        """The workload of each enabled tenant. The disabled tenants' workloads are checked too."""
        workloads = {}
        for name, tenant in self._all_tenants.items():
            key = f"workload.tenants.{name}.workload"
            kind = tenant.workload.get("name", "python" if "_target_" in tenant.workload else "")
            require_choice(f"{key}.name", str(kind), SINGLE_WORKLOADS)
            workload = from_mapping(
                SINGLE_WORKLOADS[kind], self._inherited(tenant.workload) | tenant.workload, key
            )
            if tenant.enabled:
                workloads[name] = workload
        return workloads

    @cached_property
    def _all_tenants(self) -> dict[str, TenantConfig]:
        for name in self.tenants:
            require_label(name)
        return {
            name: from_mapping(TenantConfig, values, f"workload.tenants.{name}")
            for name, values in self.tenants.items()
        }

    def _shared_keys(self) -> dict[str, Any]:
        defaults = WorkloadConfig(self.name)
        keys = (each.name for each in fields(defaults))
        return {key: getattr(self, key) for key in keys if getattr(self, key) != getattr(defaults, key)}

    def _inherited(self, own: dict[str, Any]) -> dict[str, Any]:
        """The mix's keys that apply to a tenant with these keys of its own.

        A tenant that sets its own load ignores the mix's stages, and a tenant with stages ignores the mix's load
        and duration.
        """
        left_out = set(own)
        if own.get("stages"):
            left_out |= {"rate", "concurrency", "duration_s", "num_prompts"}
        shared = self._shared_keys()
        if "stages" in shared and ({"rate", "concurrency", "num_prompts", "duration_s"} & left_out):
            left_out.add("stages")
            if not own.get("stages") and not {"num_prompts", "duration_s"} & left_out:
                shared["duration_s"] = sum(stage.duration_s for stage in self.stage_configs)
        return {key: value for key, value in shared.items() if key not in left_out}
