"""A dialect holds what differs between servers: launch flags, request fields and the names of counters."""

from llmbench.config.engine import EngineConfig
from llmbench.core.errors import UserError
from llmbench.engines.dialects import embedded, llamacpp, openai, sglang, vllm
from llmbench.engines.dialects.base import Dialect

DIALECTS = {
    "embedded": embedded.DIALECT,
    "vllm": vllm.DIALECT,
    "sglang": sglang.DIALECT,
    "llamacpp": llamacpp.DIALECT,
}


def dialect_of(config: EngineConfig) -> Dialect:
    if config.is_predicted:
        raise UserError("engine=predicted is a simulation, so it has no server to start")
    return openai.dialect_with(config.extensions) if config.name == "openai" else DIALECTS[config.name]
