"""All that can be checked and built for a job before any load is sent."""

from dataclasses import dataclass, replace

from llmbench.config.run import RunConfig
from llmbench.config.sampling import SamplingConfig
from llmbench.config.workload import WorkloadConfig
from llmbench.engines.engine import Engine, tokenizer_name
from llmbench.engines.support import check_support
from llmbench.errors import UserError
from llmbench.plan import Plan
from llmbench.workloads.adapter_mix import assign_adapters
from llmbench.workloads.build import build_plan
from llmbench.workloads.context import fit_context
from llmbench.workloads.logit_bias import resolve_logit_bias
from llmbench.workloads.tokenizer import Tokenizer, load_tokenizer


@dataclass(frozen=True)
class Prepared:
    plan: Plan
    sampling: SamplingConfig
    """With the whole bias in `logit_bias`."""
    tokenizer: Tokenizer | None


class Preparer:
    """Keeps the last plan and the tokenizers, since most jobs of a sweep share them."""

    def __init__(self) -> None:
        self._last: tuple[WorkloadConfig, int, Plan] | None = None
        self._tokenizers: dict[str, Tokenizer | UserError] = {}

    def validate(self, config: RunConfig) -> None:
        """Finds every mistake that can be found without an engine."""
        engine, sampling = config.engine, config.sampling
        check_support(engine, sampling)
        plan = self.plan(config)
        for own in {
            repr(turn.sampling): turn.sampling for each in plan.conversations for turn in each.turns
        }.values():
            if own:
                check_support(engine, replace(sampling, **own))
        if engine.url is None:
            assign_adapters(plan, config.workload, engine.lora.names, config.seed)
        if sampling.logit_bias or sampling.logit_bias_file or sampling.random_bias_count:
            tokenizer = self._tokenizer(tokenizer_name(engine), config)
            if tokenizer is not None or not sampling.random_bias_count:  # else the server may yet name one
                _with_bias(config, tokenizer)

    def prepare(self, config: RunConfig, engine: Engine) -> Prepared:
        tokenizer = self._tokenizer(engine.tokenizer, config)
        sampling = _with_bias(config, tokenizer)
        if engine.vocab_size and max(sampling.logit_bias, default=0) >= engine.vocab_size:
            raise UserError(
                f"sampling.logit_bias has the id {max(sampling.logit_bias)}, and the model's ids are 0 to "
                f"{engine.vocab_size - 1}"
            )
        plan = assign_adapters(self.plan(config), config.workload, engine.adapters, config.seed)
        plan = fit_context(
            plan, config.workload, engine.max_model_len, tokenizer, sampling.truncate_prompt_tokens
        )
        return Prepared(plan, sampling, tokenizer)

    def plan(self, config: RunConfig) -> Plan:
        if self._last is None or self._last[:2] != (config.workload, config.seed):
            self._last = None  # so that two large plans are never held at once
            self._last = (config.workload, config.seed, build_plan(config.workload, config.seed))
        return self._last[2]

    def _tokenizer(self, name: str | None, config: RunConfig) -> Tokenizer | None:
        """One that the user named must load. Without a guessed one, whatever needs it says so."""
        is_alias = config.engine.url and not config.engine.tokenizer and "/" not in (name or "")
        if name is None or is_alias:  # a served name such as "prod" is not worth a question to the hub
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


def _with_bias(config: RunConfig, tokenizer: Tokenizer | None) -> SamplingConfig:
    bias = resolve_logit_bias(config.sampling, tokenizer, config.seed)
    sampling = replace(config.sampling, logit_bias=bias, logit_bias_file=None, random_bias_count=0)
    check_support(config.engine, sampling)
    return sampling
