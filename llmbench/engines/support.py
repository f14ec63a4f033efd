"""Refuses, before anything is launched, what an engine would not honour."""

from collections.abc import Iterator

from llmbench.config.engine import EXTENSIONS, EngineConfig
from llmbench.config.sampling import SamplingConfig
from llmbench.engines.dialects import DIALECTS, dialect_of
from llmbench.engines.dialects.base import Dialect
from llmbench.errors import UserError

NEUTRAL = SamplingConfig()


def check_support(engine: EngineConfig, sampling: SamplingConfig) -> None:
    dialect = dialect_of(engine)
    objections = [*_missing_fields(engine, dialect, sampling), *_exceeded_limits(engine, dialect, sampling)]
    if dialect.objections:
        objections += dialect.objections(engine, sampling)
    if objections:
        raise UserError("\n".join(f"engine={engine.name}: {objection}" for objection in objections))


def _missing_fields(engine: EngineConfig, dialect: Dialect, sampling: SamplingConfig) -> Iterator[str]:
    for key in DIALECTS["embedded"].fields:  # it has them all
        if key in dialect.fields or getattr(sampling, key) == getattr(NEUTRAL, key):
            continue
        others = ", ".join(name for name, other in DIALECTS.items() if key in other.fields)
        if engine.name != "openai":
            yield f"the server would ignore sampling.{key}. Leave it out, or use one of: {others}"
        else:
            way_in = f"engine.extensions=[{key}]" if key in EXTENSIONS else "sampling.extra_body instead"
            yield (
                f"sampling.{key} is not in OpenAI's API. If the server takes it, set {way_in}, "
                f"or name the server's dialect as the engine: {others}"
            )


def _exceeded_limits(engine: EngineConfig, dialect: Dialect, sampling: SamplingConfig) -> Iterator[str]:
    bias_entries = max(len(sampling.logit_bias), sampling.random_bias_count)
    for name, what, value in (
        ("logit_bias_entries", "the number of entries in sampling.logit_bias", bias_entries),
        ("stop_strings", "the number of strings in sampling.stop", len(sampling.stop)),
        ("temperature", "sampling.temperature", sampling.temperature),
        ("repetition_penalty", "sampling.repetition_penalty", sampling.repetition_penalty),
    ):
        own = getattr(engine.limits, name)
        limit = getattr(dialect.limits, name) if own is None else own
        if limit is not None and value > limit:
            yield (
                f"{what} may be at most {limit:.10g}, not {value:.10g}. "
                f"If your version takes more, raise engine.limits.{name}"
            )
