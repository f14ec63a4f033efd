"""Several workloads at once, each a tenant."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from llmbench.config.workload import MAX_REQUESTS, MixConfig, WorkloadConfig
from llmbench.core.errors import UserError
from llmbench.core.plan import Plan, Source
from llmbench.workloads.variation import salt_of

FORMAT = "mix"
UNEQUAL_LENGTHS = (
    "Once a tenant has sent all its prompts, the other tenants are measured without its load. "
    "Set workload.duration_s to keep every tenant sending until the end."
)


def load_mix(workload: MixConfig, seed: int, build: Callable[[WorkloadConfig, int], Plan]) -> Plan:
    """A tenant's seed is derived from its name, so its plan stays the same when another tenant is added or removed."""
    parts: dict[str | None, Plan] = {}
    for name, own in workload.workloads.items():
        with blaming(name):
            part = build(own, salt_of(seed, name))
            if part.tenants:
                raise UserError(
                    f"{part.source.location} is a saved mix, which can't be one tenant of another"
                )
        adapter = workload.tenant_configs[name].adapter
        conversations = (
            replace(each, id=f"{name}:{each.id}", adapter=adapter or each.adapter)
            for each in part.conversations
        )
        # A saved plan or a recording brings a seed of its own, and two tenants with one seed would send equal tokens.
        parts[name] = replace(part, conversations=tuple(conversations), seed=salt_of(seed, name))
        if sum(len(each.conversations) for each in parts.values()) > MAX_REQUESTS:
            raise UserError(f"The tenants together are past the limit of {MAX_REQUESTS:,} conversations")
    first = next(iter(parts.values()))
    ends_by_count = (each.duration_s is None and not each.stages for each in workload.workloads.values())
    notes = (UNEQUAL_LENGTHS,) if len(parts) > 1 and any(ends_by_count) else ()
    source = Source(f"mix of {', '.join(map(str, parts))}", FORMAT, notes=notes)
    return joined(Plan((), source, first.endpoint, seed, stream=first.stream), parts)


def joined(plan: Plan, parts: dict[str | None, Plan]) -> Plan:
    """`Plan.with_tenants`, with the tenants' notes and warnings passed on under their names."""
    plan = plan.with_tenants(parts)
    notes, warnings = dict.fromkeys(plan.source.notes), dict(plan.source.warnings)
    for name, tenant in plan.tenants.items():
        notes |= dict.fromkeys(f"Tenant {name}: {note}" for note in tenant.source.notes)
        for check, message in tenant.source.warnings.items():
            if (line := f"Tenant {name}: {message}") not in warnings.get(check, ""):
                warnings[check] = f"{warnings.get(check, '')} {line}".lstrip()
    return replace(plan, source=replace(plan.source, notes=tuple(notes), warnings=warnings))


@contextmanager
def blaming(tenant: str | None) -> Iterator[None]:
    """Names the tenant in an error about its workload."""
    try:
        yield
    except UserError as error:
        if tenant is None:
            raise
        raise UserError(f"Tenant {tenant} (its keys are under workload.tenants.{tenant}): {error}") from None
