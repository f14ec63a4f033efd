"""Validates a job and builds its plan, before any load is sent."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from llmbench.config.run import RunConfig
from llmbench.config.sampling import SamplingConfig
from llmbench.config.slo import Slos
from llmbench.config.tenants import TenantSettings, tenant_settings, tenant_slos
from llmbench.config.workload import BASE_MODEL, MixConfig, WorkloadConfig
from llmbench.core.errors import UserError
from llmbench.core.plan import Lane, Plan, Synthetic
from llmbench.endpoints import ENDPOINTS
from llmbench.engines.engine import Engine, tokenizer_name
from llmbench.engines.support import check_support, check_tool_choice
from llmbench.measure.scoring import check_scorer
from llmbench.workloads.build import blaming, build_plan
from llmbench.workloads.context import ContextLimits, fit_context
from llmbench.workloads.fitting import (
    assign_adapters,
    needs_answer_lengths,
    resolve_logit_bias,
    size_from_answers,
)
from llmbench.workloads.prefixes import with_ideal_reuse
from llmbench.workloads.tokenizer import Tokenizer, load_tokenizer
from llmbench.workloads.variation import MARK_TOKENS

IGNORE_MODEL_NAMES = ("llamacpp", "sglang")
NO_TOKENIZER_NOTE = (
    "With no tokenizer, a synthetic prompt has one common word for each token, and the server's template adds "
    "a few tokens. Set engine.tokenizer for exact lengths."
)


@dataclass(frozen=True)
class PreparedPlan:
    plan: Plan
    sampling: SamplingConfig
    """Its `logit_bias` includes the entries of the bias file and the random ones."""
    tokenizer: Tokenizer | None
    tenants: dict[str, TenantSettings] = field(default_factory=dict)


@dataclass(frozen=True)
class _Part:
    """A lane, with its config."""

    lane: Lane
    workload: WorkloadConfig
    settings: TenantSettings


class JobPlanner:
    """Builds and checks each job's plan. It keeps the last plan and the tokenizers, which most jobs share."""

    def __init__(self) -> None:
        self._last: tuple[WorkloadConfig, int, Plan] | None = None
        self._tokenizers: dict[str, Tokenizer | UserError] = {}

    def validate(self, config: RunConfig) -> None:
        """Finds every mistake that can be found without an engine."""
        engine = config.engine
        check_support(engine, config.sampling)
        check_scorer(config.answers, self.plan(config))
        slos = Slos(config.slo, tenant_slos(config.workload, config.slo))
        for part in _parts(config, self.plan(config)):
            slos.require_measurable(part.lane.tenant, any(turn.stream for turn in part.lane.turns()))
            with blaming(part.lane.tenant):
                sampling = part.settings.sampling
                check_support(engine, sampling, *part.lane.endpoints)
                kinds = {
                    (turn.endpoint, repr(turn.sampling)): turn for turn in part.lane.turns() if turn.sampling
                }
                check_tool_choice(sampling, (turn.sampling or {} for turn in kinds.values()))
                for turn in kinds.values():
                    own = sampling.overridden(turn.sampling or {})
                    check_support(engine, own, turn.endpoint)
                if engine.url is None:
                    assign_adapters(part.lane, part.workload, engine.lora.names, config.seed)
                if sampling.logit_bias or sampling.logit_bias_file or sampling.random_bias_count:
                    tokenizer = self._tokenizer(tokenizer_name(engine), config)
                    # A random bias can wait for the tokenizer that the server names.
                    if tokenizer is not None or not sampling.random_bias_count:
                        _with_bias(config, sampling, tokenizer)

    def prepare(self, config: RunConfig, engine: Engine, *, marks: bool = False) -> PreparedPlan:
        tokenizer = self._tokenizer(engine.tokenizer, config)
        plan = self.plan(config).map_lanes(lambda lane: size_from_answers(lane, tokenizer))
        lanes, tenants = [], {}
        for part in _parts(config, plan):
            with blaming(part.lane.tenant):
                sampling = _with_bias(config, part.settings.sampling, tokenizer, engine.vocab_size)
                fitted = assign_adapters(part.lane, part.workload, engine.adapters, config.seed)
                fitted = fitted.noting(**_model_warnings(part.settings.model, engine))
                limits = _limits(engine, part, marks)
                fitted = fit_context(
                    fitted, part.workload, limits, tokenizer, sampling.truncate_prompt_tokens
                )
            sends_words = tokenizer is None and _sends_words(fitted, engine)
            lanes.append(fitted.noting(NO_TOKENIZER_NOTE) if sends_words else fitted)
            if part.lane.tenant is not None:
                tenants[part.lane.tenant] = replace(part.settings, sampling=sampling)
        plan = with_ideal_reuse(Plan(tuple(lanes), plan.mix, plan.seed), tokenizer)
        return PreparedPlan(plan, _with_bias(config, config.sampling, tokenizer), tokenizer, tenants)

    def plan_to_export(self, config: RunConfig) -> Plan:
        """The plan with its adapters assigned. It is not fitted to a context length, which needs an engine."""
        plan, adapters = self.plan(config), config.engine.lora.names
        if needs_answer_lengths(plan):
            tokenizer = self._tokenizer(tokenizer_name(config.engine), config)
            plan = plan.map_lanes(lambda lane: size_from_answers(lane, tokenizer))
        if not adapters:
            return plan
        lanes = (
            assign_adapters(each.lane, each.workload, adapters, config.seed) for each in _parts(config, plan)
        )
        return Plan(tuple(lanes), plan.mix, plan.seed)

    def plan(self, config: RunConfig) -> Plan:
        if self._last is None or self._last[:2] != (config.workload, config.seed):
            self._last = None  # so that two large plans are never held at once
            self._last = (config.workload, config.seed, build_plan(config.workload, config.seed))
        return self._last[2]

    def _tokenizer(self, name: str | None, config: RunConfig) -> Tokenizer | None:
        """A tokenizer that the user named must load. One that is guessed from the model's name may give None."""
        is_alias = config.engine.url and not config.engine.tokenizer and "/" not in (name or "")
        if name is None or is_alias:  # a served name such as "prod" is no model on the hub
            return None
        if name not in self._tokenizers:
            try:
                self._tokenizers[name] = load_tokenizer(name)
            except UserError as fault:
                self._tokenizers[name] = fault
        found = self._tokenizers[name]
        if isinstance(found, UserError) and config.engine.tokenizer is not None:
            raise found
        return None if isinstance(found, UserError) else found


def _parts(config: RunConfig, plan: Plan) -> Iterator[_Part]:
    """The tenants of a saved mix have no config of their own, and take the run's."""
    workloads = config.workload.workloads if isinstance(config.workload, MixConfig) else {}
    settings = tenant_settings(config.workload, config.sampling)
    for lane in plan.lanes:
        own = settings.get(lane.tenant or "", TenantSettings(config.sampling))
        workload = workloads.get(lane.tenant or "", config.workload)
        if own.model is not None:  # the run's adapters belong to the run's model
            workload = replace(workload, adapter_mix=BASE_MODEL)
        yield _Part(lane, workload, own)


def _model_warnings(model: str | None, engine: Engine) -> dict[str, str]:
    """Some servers answer with the one model that they have, whatever name a request gives."""
    if model in (None, engine.model):
        return {}
    if model in engine.adapters:
        raise UserError(f"{model} is an adapter: name it with `adapter`, not `model`")
    if engine.process is not None:
        raise UserError(f"The engine was launched with {engine.model}, so it can't serve the model {model}")
    if engine.server.owner not in IGNORE_MODEL_NAMES:
        return {}
    return {"unlisted_model": f"This server may ignore the name {model}, and answer with {engine.model}."}


def _limits(engine: Engine, part: _Part, marks: bool) -> ContextLimits | None:
    """The context limits, or None if they are unknown, as they are for a tenant's own model."""
    if not engine.max_request_tokens or part.settings.model not in (None, engine.model):
        return None
    spare = MARK_TOKENS if marks and not part.lane.is_synthetic else 0
    return ContextLimits(
        engine.max_request_tokens - spare, engine.max_input_tokens and engine.max_input_tokens - spare
    )


def _with_bias(
    config: RunConfig, sampling: SamplingConfig, tokenizer: Tokenizer | None, vocab_size: int | None = None
) -> SamplingConfig:
    bias = resolve_logit_bias(sampling, tokenizer, config.seed)
    if vocab_size and max(bias, default=0) >= vocab_size:
        raise UserError(
            f"sampling.logit_bias has the id {max(bias)}, and the model's ids are 0 to {vocab_size - 1}"
        )
    sampling = replace(sampling, logit_bias=bias, logit_bias_file=None, random_bias_count=0)
    check_support(config.engine, sampling)
    return sampling


def _sends_words(lane: Lane, engine: Engine) -> bool:
    return any(
        isinstance(turn.inputs or turn.prompt, Synthetic)
        and not (engine.takes_token_ids and ENDPOINTS[turn.endpoint].takes == "text")
        for turn in lane.turns()
    )
