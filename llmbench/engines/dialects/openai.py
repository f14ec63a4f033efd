"""Any other OpenAI-compatible server. It gets OpenAI's fields, and those that `engine.extensions` lists."""

from llmbench.config.engine import LimitsConfig
from llmbench.config.sampling import SamplingConfig
from llmbench.endpoints.base import Fields
from llmbench.engines.dialects import vllm
from llmbench.engines.dialects.base import Dialect, ServerInfo


def select_adapter(server: ServerInfo, adapter: str | None) -> Fields:
    return {"model": adapter or server.model}


def dialect_with(extensions: list[str]) -> Dialect:
    return Dialect(
        owner=None,
        cache="salt" if "cache_salt" in extensions else "unknown",
        fields={name: name for name in extensions if hasattr(SamplingConfig, name)},
        # `max_tokens` is the safe default. A server that needs the newer name says so in an error, but a server
        # that does not know the newer name would silently generate without a limit.
        chat_cap_field="max_completion_tokens" if "max_completion_tokens" in extensions else "max_tokens",
        takes_token_ids="token_ids" in extensions,
        limits=LimitsConfig(stop_strings=4, temperature=2),
        select_adapter=select_adapter,
        discover=vllm.discover,  # many servers copy vLLM's routes, and a missing one is no error
    )
