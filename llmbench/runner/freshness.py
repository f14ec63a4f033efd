"""Keeps a run, a block or a probe from profiting by the requests of an earlier one.

A server's cache is trusted to be empty only where that is shown. Otherwise synthetic prompts and images are drawn
afresh, and a study puts a mark before real text. The plan and its hash stay as they are.
"""

import secrets
from collections.abc import Collection
from dataclasses import dataclass, field

from llmbench.config.job import Job
from llmbench.core.checks import Check
from llmbench.core.plan import Plan, Synthetic
from llmbench.engines.engine import Engine
from llmbench.engines.preflight.server import is_shown_to_forget
from llmbench.workloads.synthesis import count_images
from llmbench.workloads.variation import marked, redrawn, salt_of, with_distinct_repeats

ROUTED = "the replicas behind any router"  # two routers may well share theirs
REPEATS_NOTE = "Where a prompt comes again to fill the run, it starts with a mark of six digits."
MARK_NOTE = (
    "Each prompt starts with a mark of six digits, so that the server's cache does not know it from an earlier part "
    "of the study."
)
UNPROVEN = Check(
    "prefix_cache",
    "The server could not be shown to forget earlier prompts, so if it has seen this text before, TTFT is too low. "
    "Restart it between runs, or set workload.unique_prompts=true with a new seed.",
)
REPEATED_IMAGES = Check(
    "repeated_images",
    "The server has had the file's images before in this study, and may have cached their encoding. Use synthetic "
    "ones with workload.images, or give each variant a server of its own.",
)


@dataclass(frozen=True)
class Fresh:
    """How one load differs from its plan."""

    salt: int | None
    mark: int | None
    checks: list[Check]
    replaces_marks: bool = False
    varies_repeats: bool = False

    def applied_to(self, plan: Plan) -> Plan:
        plan = with_distinct_repeats(plan) if self.varies_repeats else plan
        plan = plan if self.salt is None else redrawn(plan, self.salt)
        return plan if self.mark is None else marked(plan, self.mark, replaces=self.replaces_marks)


@dataclass
class Freshness:
    """Numbers the loads that each server gets, so that separate servers get the same prompts and one never does."""

    is_study: bool = False
    """A single run sends real text unchanged."""
    _first: int = field(default_factory=lambda: secrets.randbits(62))  # an earlier command had loads too
    _loads: dict[str, int] = field(default_factory=dict)

    def for_next_load(self, job: Job, engine: Engine, plan: Plan, *, marks: bool, may_restart: bool) -> Fresh:
        """Clears the server's caches as far as it can, and says what must make up for the rest."""
        servers = servers_of(job) + [ROUTED] * engine.control.has_named_replica
        earlier = max(self._loads.get(each, 0) for each in servers)
        self._loads |= dict.fromkeys(servers, earlier + 1)
        number, has_text = self._first + earlier, has_real_text(plan)
        # A launched server that keeps its cache is restarted, but only for text, which can't be drawn afresh.
        checks = engine.fresh_cache(
            plan.endpoints, may_restart=may_restart and (has_text or engine.server.drafter_remembers)
        )
        stale = [each for each in checks if each.name == "prefix_cache"]
        checks = [each for each in checks if each not in stale]
        if has_text and not marks:
            checks += stale or ([UNPROVEN] if may_restart and _is_doubtful(job, engine, plan) else [])
        if earlier and not engine.has_no_cache and _has_real_images(plan):
            checks.append(REPEATED_IMAGES)
        has_images = any(turn.images for turn in plan.turns())
        is_clean = engine.has_no_cache or (engine.process is not None and not stale and not has_images)
        is_generated = has_images or any(lane.is_synthetic for lane in plan.lanes)
        return Fresh(
            salt=None if is_clean or not is_generated else salt_of(number),
            mark=number if marks and has_text else None,
            checks=checks,
            replaces_marks=job.config.workload.unique_prompts,
            varies_repeats=self.is_study and not engine.has_no_cache,
        )

    def may_cache_repeats(self, engine: Engine) -> bool:
        """Whether prompts that repeat to fill a run reach a cache unchanged."""
        return not (self.is_study or engine.has_no_cache)


def needs_marks(job: Job, engine: Engine, plan: Plan) -> bool:
    """Whether this server, if it got the plan's text twice without a restart, might know it the second time."""
    if engine.has_no_cache or not has_real_text(plan):
        return False
    if any(each.name == "prefix_cache" for each in engine.fresh_cache(plan.endpoints, may_restart=False)):
        return True
    # Nothing stands between llmbench and a server that it launched, so there the dialect's own means are trusted.
    return engine.process is None and _forgets(job, engine, plan.endpoints) is not True


def servers_of(job: Job) -> list[str]:
    engine = job.config.engine
    is_routed = engine.url and (
        engine.replica_header or engine.metrics_urls or job.config.client.session_header
    )
    own = [url.rstrip("/").removesuffix("/v1") for url in engine.urls] or [repr(engine)]
    return own + [ROUTED] * bool(is_routed)


def has_real_text(plan: Plan) -> bool:
    return any(
        source and not isinstance(source, Synthetic)
        for turn in plan.turns()
        for source in (turn.prompt, turn.inputs)
    )


def _has_real_images(plan: Plan) -> bool:
    return any(isinstance(turn.prompt, list) and count_images(turn.prompt) for turn in plan.turns())


def _is_doubtful(job: Job, engine: Engine, plan: Plan) -> bool:
    """A server of a known kind that counts no cache hits gets the benefit of the doubt in a single run."""
    if engine.has_no_cache or engine.process is not None:
        return False
    forgets = _forgets(job, engine, plan.endpoints)
    return forgets is False or (forgets is None and engine.config.name == "openai")


def _forgets(job: Job, engine: Engine, endpoints: Collection[str]) -> bool | None:
    if not job.config.preflight:
        return None
    outcomes = {is_shown_to_forget(engine, job.config.sampling, each) for each in endpoints}
    return False if False in outcomes else None if None in outcomes else True
