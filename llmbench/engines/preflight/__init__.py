"""Checks, before any load is sent, that each setting in use takes effect.

Only two findings stop a run. `rejected` means that the server twice refused the user's own value, and accepted
the same request without it. `ignored` means that the server gave a reply that the setting would have ruled out,
or that an adapter showed no effect where the server is not known to apply one.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from llmbench.config.sampling import SamplingConfig
from llmbench.core.plan import Plan, Turn
from llmbench.core.records import PreflightFinding
from llmbench.endpoints import ENDPOINTS
from llmbench.engines.engine import Engine
from llmbench.engines.preflight.prober import ProbeError, Prober
from llmbench.engines.preflight.probes import (
    PROBES,
    Finding,
    Options,
    probe_adapter,
    probe_speculation,
    refusal_of,
)
from llmbench.engines.preflight.server import drop_refused_defaults
from llmbench.engines.request_format import sent_keys

# A server accepts or refuses some keys only in pairs, so the probe of each key here also sends its companion.
COMPANIONS = {"min_p": "temperature", "extra_args": "extra_body", "tools": "tool_choice"}


class Tenant(Protocol):
    @property
    def sampling(self) -> SamplingConfig: ...
    @property
    def model(self) -> str | None: ...
    @property
    def headers(self) -> Mapping[str, str]: ...


def preflight_plan(
    engine: Engine, plan: Plan, sampling: SamplingConfig, tenants: Mapping[str, Tenant]
) -> list[PreflightFinding]:
    """A finding for each setting that each tenant uses on each endpoint."""
    findings, probers = [], []
    for part in plan.lanes:
        name = part.tenant
        for endpoint in (endpoints := part.endpoints):
            sent = [(each, turn) for each in part.conversations for turn in each.turns]
            sent = [(each, turn) for each, turn in sent if turn.endpoint == endpoint]
            probers.append(prober := prober_for(engine, endpoint, sampling, tenants.get(name or "")))
            prober.stream = bool(sent[0][1].stream)
            adapters = sorted({each.adapter for each, _ in sent if each.adapter})
            place = f" of tenant {name}" * bool(name) + f" on {endpoint}" * (len(endpoints) > 1)
            for each in [
                *_probe_settings(prober, adapters),
                *_probe_rows(prober, [turn for _, turn in sent]),
            ]:
                findings.append(PreflightFinding(each.setting + place, each.outcome, each.detail))
    generating = next((each for each in probers if ENDPOINTS[each.endpoint].generates), None)
    if engine.speculates and generating:
        findings.append(_judge("speculation", generating, None, partial(probe_speculation, generating)))
    return findings


def prober_for(engine: Engine, endpoint: str, sampling: SamplingConfig, tenant: Tenant | None) -> Prober:
    if tenant is None:
        return Prober(engine, sampling, endpoint)
    return Prober(engine, tenant.sampling, endpoint, model=tenant.model, headers=tenant.headers)


def _probe_settings(prober: Prober, adapters: Sequence[str]) -> Iterator[PreflightFinding]:
    if prober.engine.dialect.owner is None:
        yield from drop_refused_defaults(prober)
    yield from _probe_keys(prober, prober.sampling.in_use())
    for adapter in adapters:
        probe = partial(probe_adapter, prober, adapter)
        finding = _judge(f"adapter {adapter}", prober, {"adapter": adapter}, probe)
        if finding.outcome == "not_shown" and not _is_known_to_choose_adapters(prober):
            unproven = f"this server is not known to choose an adapter on the {prober.endpoint} API"
            finding = PreflightFinding(finding.setting, "ignored", f"{finding.detail}, and {unproven}")
        yield finding


def _is_known_to_choose_adapters(prober: Prober) -> bool:
    """`engine=openai` names an adapter in `model`, as vLLM and the embedded engine read it."""
    dialect, owner = prober.engine.dialect, prober.engine.server.owner
    if dialect.owner is None and owner in ("vllm", "llmbench"):
        return True
    is_own_server = owner == dialect.owner or (dialect.owner, owner) == ("vllm", "llmbench")
    return is_own_server and prober.endpoint in dialect.adapter_endpoints


def _probe_rows(prober: Prober, turns: Sequence[Turn]) -> Iterator[PreflightFinding]:
    """Each key that only a file's rows set is probed with the first such row. A failure is just a warning."""
    remaining = PROBES.keys() - prober.sampling.in_use()
    neutral = vars(SamplingConfig())
    for own in filter(None, (turn.sampling for turn in turns)):
        if keys := [key for key in remaining.intersection(own) if own[key] != neutral[key]]:
            remaining -= set(keys)
            sampling = prober.sampling.overridden(own)
            in_use = [key for key in sampling.in_use() if key in keys]
            for each in _probe_keys(replace(prober, sampling=sampling), in_use):
                if each.outcome in ("rejected", "ignored"):
                    detail = f"the server {each.outcome} the value in the file's rows: {each.detail}"
                    yield PreflightFinding(each.setting, "not_shown", detail)
                else:
                    yield each


def _probe_keys(prober: Prober, keys: Sequence[str]) -> Iterator[PreflightFinding]:
    sent = sent_keys(prober.engine.dialect, prober.endpoint)
    for key, probe in PROBES.items():
        if key in keys and key in sent:
            own: dict[str, Any] = {
                each: getattr(prober.sampling, each) for each in (key, COMPANIONS.get(key, key))
            }
            finding = _judge(key, prober, {"values": own}, partial(probe, prober, key) if probe else None)
            if probe or finding.outcome == "rejected":
                yield finding


def _judge(
    setting: str, prober: Prober, own: Options | None, probe: Callable[[], Finding] | None
) -> PreflightFinding:
    """First checks that the server accepts the user's value, which `own` holds, and then runs the probe."""
    try:
        if own and (refusal := refusal_of(prober, **own)):
            return PreflightFinding(setting, "rejected", refusal)
        return PreflightFinding(setting, *probe()) if probe else PreflightFinding(setting, "not_shown")
    except ProbeError as error:
        return PreflightFinding(setting, "not_shown", f"a probe failed: {error}")
