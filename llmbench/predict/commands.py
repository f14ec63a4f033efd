"""The commands that a prediction prints: the real run that confirms it, and the profile that would cover it."""

import re
from collections.abc import Sequence

from llmbench.config.engine import EngineConfig
from llmbench.predict.probes import DEFAULT_BUDGET_S
from llmbench.predict.profile import Profiled

PRICE_KEY = r"engine\.(usd_\w+|gpus|long_prompt_\w+)"
SERVER_KEY = re.compile(rf"(?!{PRICE_KEY}$)(engine|sampling|client)\b.*")
SIMULATION_KEY = re.compile(r"engine(\.(name|profile|replicas|routing))?|search\b.*")
LONGER_BUDGET_S = 3 * DEFAULT_BUDGET_S
MOST_LISTED_URLS = 8


def server_arguments(command: Sequence[str]) -> list[str]:
    """The words of a command that say how a server is reached or launched."""
    return [word for word in command if "=" in word and SERVER_KEY.fullmatch(_key(word))]


def confirming_command(server: Profiled, engine: EngineConfig, command: Sequence[str]) -> list[str]:
    """Addresses that llmbench cannot know are written in capitals."""
    arguments = _reaching(server)
    if engine.replicas > 1:
        kept = [each for each in arguments if re.match(r"engine\.tokenizer|sampling|client", _key(each))]
        arguments = [f"engine={server.engine or 'vllm'}", *kept, *_fleet(engine)]
    return _joined(command, arguments)


def extending_command(
    server: Profiled, engine: EngineConfig, command: Sequence[str], *, for_load: bool
) -> list[str]:
    """A profile covers the lengths of the workload that it is given. More time lets it try fuller batches."""
    flags = ["--budget-s", f"{LONGER_BUDGET_S:g}"] * for_load + ["--output", str(engine.profile)]
    own = [word for word in command if not re.match(rf"(slo|measure|mlflow)\b|{PRICE_KEY}$", _key(word))]
    if own[:1] == ["rerun"]:
        own = ["workload=trace", f"workload.path={own[1]}"]
    return ["profile", *_joined(own, _reaching(server)), *flags]


def _reaching(server: Profiled) -> list[str]:
    return server.arguments or [f"engine={server.engine or 'vllm'}", "engine.url=URL"]


def _fleet(engine: EngineConfig) -> list[str]:
    if engine.routing == "least_loaded":  # llmbench leaves that routing to a router
        return ["engine.url=ROUTER_URL"]
    urls = [f"URL{number}" for number in range(1, engine.replicas + 1)]
    urls = urls if len(urls) <= MOST_LISTED_URLS else [*urls[:2], "...", urls[-1]]
    return [f"engine.url=[{','.join(urls)}]", *["engine.routing=sticky"] * (engine.routing == "sticky")]


def _joined(command: Sequence[str], arguments: list[str]) -> list[str]:
    """Where the command and the profile set one key, the command's value stands."""
    rerun, command = (command[:2], command[2:]) if "rerun" in command[:1] else ([], command)
    own = [word for word in command if not ("=" in word and SIMULATION_KEY.fullmatch(_key(word)))]
    return [*rerun, *{_key(word): word for word in (*arguments, *own)}.values()]


def _key(word: str) -> str:
    return word.partition("=")[0].lstrip("+~")
