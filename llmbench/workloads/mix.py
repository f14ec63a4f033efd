"""Several workloads at once, each a tenant."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from llmbench.config.workload import MAX_REQUESTS, MixConfig, WorkloadConfig
from llmbench.core.errors import UserError
from llmbench.core.plan import Lane, Plan, Source
from llmbench.workloads.variation import salt_of

FORMAT = "mix"
UNEQUAL_LENGTHS = (
    "Once a tenant has sent all its prompts, the other tenants are measured without its load. "
    "Set workload.duration_s to keep every tenant sending until the end."
)


def load_mix(workload: MixConfig, seed: int, build: Callable[[WorkloadConfig, int], Plan]) -> Plan:
    """A tenant's seed is derived from its name, so its plan stays the same when another tenant is added or removed."""
    lanes: list[Lane] = []
    for name, own in workload.workloads.items():
        with blaming(name):
            plan = build(own, salt_of(seed, name))
            if plan.mix:
                raise UserError(
                    f"{plan.source.location} is a saved mix, which can't be one tenant of another"
                )
        adapter = workload.tenant_configs[name].adapter
        conversations = tuple(
            replace(each, id=f"{name}:{each.id}", adapter=adapter or each.adapter, tenant=name)
            for each in plan.conversations
        )
        # A saved plan or a recording brings a seed of its own, and two tenants with one seed would send equal tokens.
        lanes.append(
            replace(plan.lanes[0], conversations=conversations, seed=salt_of(seed, name), tenant=name)
        )
        if sum(len(each.conversations) for each in lanes) > MAX_REQUESTS:
            raise UserError(f"The tenants together are past the limit of {MAX_REQUESTS:,} conversations")
    ends_by_count = (each.duration_s is None and not each.stages for each in workload.workloads.values())
    notes = (UNEQUAL_LENGTHS,) if len(lanes) > 1 and any(ends_by_count) else ()
    return Plan(tuple(lanes), Source(f"mix of {', '.join(workload.workloads)}", FORMAT, notes=notes), seed)


@contextmanager
def blaming(tenant: str | None) -> Iterator[None]:
    """Names the tenant in an error about its workload."""
    try:
        yield
    except UserError as error:
        if tenant is None:
            raise
        raise UserError(f"Tenant {tenant} (its keys are under workload.tenants.{tenant}): {error}") from None
