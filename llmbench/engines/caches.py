"""Makes a running server forget earlier requests, as far as that is possible without a restart."""

from collections.abc import Collection, Iterator

from llmbench.core.checks import Check
from llmbench.engines.dialects.base import Dialect, ServerInfo
from llmbench.engines.discovery import Replica

STALE_CACHE = "The server's prefix cache could not be cleared, so an earlier run's prompts may lower TTFT."
STALE_DRAFTER = (
    "The server's drafter remembers earlier answers and could not be reset, so repeated prompts are drafted "
    "better than new ones would be."
)
RESTART = "Restart it between runs."
RESTART_OR_SALT = (
    "Restart it between runs, or set workload.unique_prompts=true with a new seed. If it takes a salt, set "
    "engine.extensions=[cache_salt]."
)


def clear_caches(dialect: Dialect, replica: Replica, endpoints: Collection[str]) -> Iterator[Check]:
    """Clears the prefix cache and the drafter's memory, and yields a warning for each that could not be cleared."""
    control, server = replica.control, replica.server
    if _could_hit_cache(dialect, server, endpoints):
        remedy = dialect.clear_cache(control, server) if dialect.clear_cache else RESTART_OR_SALT
        if remedy:
            yield Check("prefix_cache", f"{STALE_CACHE} {remedy}")
    if server.drafter_remembers:
        remedy = dialect.clear_drafter(control, server) if dialect.clear_drafter else RESTART
        if remedy:
            yield Check("drafter_memory", f"{STALE_DRAFTER} {remedy}")


def _could_hit_cache(dialect: Dialect, server: ServerInfo, endpoints: Collection[str]) -> bool:
    has_none = dialect.cache == "absent" or server.owner == "llmbench"
    if has_none or server.settings.get("prefix_caching") is False:
        return False
    reads_salt = server.owner != "llamacpp" and set(endpoints).isdisjoint(dialect.unsalted_endpoints)
    return not (dialect.cache == "salt" and reads_salt)
