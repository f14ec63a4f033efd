"""Any other server: OpenAI's fields, and those that the user vouches for."""

from llmbench.config.engine import LimitsConfig
from llmbench.config.sampling import SamplingConfig
from llmbench.engines.dialects import vllm
from llmbench.engines.dialects.base import Dialect, Fields, Server


def select_adapter(server: Server, adapter: str | None) -> Fields:
    return {"model": adapter or server.model}


def dialect_with(extensions: list[str]) -> Dialect:
    return Dialect(
        owner=None,
        cache="salt" if "cache_salt" in extensions else "unknown",
        fields={name: name for name in extensions if hasattr(SamplingConfig, name)},
        # A server that wants the newer name refuses the older. One that lacks it would just never stop.
        chat_cap_field="max_completion_tokens" if "max_completion_tokens" in extensions else "max_tokens",
        takes_token_ids="token_ids" in extensions,
        limits=LimitsConfig(stop_strings=4, temperature=2),
        select_adapter=select_adapter,
        discover=vllm.discover,  # its routes are optional, and many servers copy them
    )
