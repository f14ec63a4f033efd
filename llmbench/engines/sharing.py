"""Decides whether an engine can be launched while others stay alive, as a paired comparison needs."""

import contextlib
from collections.abc import Sequence

import psutil

from llmbench.config.engine import EngineConfig
from llmbench.engines import gpus
from llmbench.engines.engine import Engine

MAX_SHARED_GPU_FRACTION = 0.95
# SGLang and llama.cpp size themselves by the memory that is free, so the second would differ from the first.
GPU_SHARING_ENGINES = ("embedded", "vllm")
MEMORY_HEADROOM = 1.25


def launch_conflict(config: EngineConfig, alive: Sequence[Engine]) -> str | None:
    """Why `config` cannot be launched beside the engines in `alive`, with the remedy. None if it can."""
    launched = [engine for engine in alive if engine.process]
    if config.urls or not launched:
        return None
    if config.port and any(engine.config.port == config.port for engine in launched):
        return f"Two engines cannot both listen on engine.port={config.port}. Leave engine.port unset."
    return _gpu_conflict(config, launched) or _memory_conflict(launched)


def _gpu_conflict(config: EngineConfig, launched: Sequence[Engine]) -> str | None:
    wanted = gpus.devices_for(config)
    sharers = [config, *(each.config for each in launched if wanted & gpus.devices_for(each.config))]
    fractions = [each.gpu.memory_fraction or 1 for each in sharers]
    can_share = all(each.name in GPU_SHARING_ENGINES for each in sharers)
    if len(sharers) == 1 or (can_share and sum(fractions) <= MAX_SHARED_GPU_FRACTION):
        return None
    remedy = "Give each its own engine.gpu.devices"
    if can_share:
        remedy += f", or set engine.gpu.memory_fraction to {0.9 / len(sharers):.2f} or less"
    return f"{len(sharers)} engines would compete for the memory of one GPU. {remedy}."


def _memory_conflict(launched: Sequence[Engine]) -> str | None:
    """The new engine is taken to need as much as the largest that is alive."""
    needed = max(_resident_bytes(engine.process.pid) for engine in launched if engine.process)
    available = psutil.virtual_memory().available
    if needed * MEMORY_HEADROOM <= available:
        return None
    return (
        f"An engine takes {needed / 2**30:.1f} GiB of memory, and only {available / 2**30:.1f} GiB is free for "
        "another. Compare fewer variants at a time, or attach to servers on other machines with engine.url."
    )


def _resident_bytes(pid: int) -> int:
    total = 0
    with contextlib.suppress(psutil.Error):
        server = psutil.Process(pid)
        for process in [server, *server.children(recursive=True)]:
            total += process.memory_info().rss
    return total
