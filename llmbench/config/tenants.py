"""A tenant's sampling, SLO, model and headers. A key that the tenant leaves out has the run's value."""

from dataclasses import asdict, dataclass, field

from llmbench.config.client import ClientConfig
from llmbench.config.sampling import SamplingConfig
from llmbench.config.slo import SloConfig
from llmbench.config.workload import MixConfig, TenantConfig, WorkloadConfig, from_mapping
from llmbench.core.errors import UserError

MERGED_SAMPLING = ("logit_bias", "extra_args", "extra_body")


@dataclass(frozen=True)
class TenantSettings:
    """The settings that a tenant's requests are sent with. They are not part of the plan."""

    sampling: SamplingConfig
    model: str | None = None
    headers: dict[str, str] = field(default_factory=dict, repr=False)


def tenant_slos(workload: WorkloadConfig, slo: SloConfig) -> dict[str, SloConfig]:
    """Empty unless the workload is a mix."""
    return {
        name: from_mapping(SloConfig, asdict(slo) | tenant.slo, f"workload.tenants.{name}.slo")
        for name, tenant in _tenants(workload).items()
    }


def tenant_settings(workload: WorkloadConfig, sampling: SamplingConfig) -> dict[str, TenantSettings]:
    """Empty unless the workload is a mix."""
    settings = {}
    for name, tenant in _tenants(workload).items():
        shared = asdict(sampling)
        merged = {
            key: shared[key] | value if key in MERGED_SAMPLING and isinstance(value, dict) else value
            for key, value in tenant.sampling.items()
        }
        own = from_mapping(SamplingConfig, shared | merged, f"workload.tenants.{name}.sampling")
        settings[name] = TenantSettings(own, tenant.model, _headers(name, tenant))
    return settings


def _tenants(workload: WorkloadConfig) -> dict[str, TenantConfig]:
    return workload.tenant_configs if isinstance(workload, MixConfig) else {}


def _headers(name: str, tenant: TenantConfig) -> dict[str, str]:
    headers = {key: str(value) for key, value in tenant.headers.items() if value is not None}
    try:
        ClientConfig(headers=headers)
    except UserError as error:
        raise UserError(str(error).replace("client.", f"workload.tenants.{name}.", 1)) from None
    return headers
