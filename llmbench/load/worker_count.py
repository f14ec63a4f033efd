"""Chooses the number of workers for `client.workers=auto`, from the plan's token rate and the free cores."""

import ipaddress
import math
from collections import defaultdict
from urllib.parse import urlsplit

from llmbench.core.plan import Synthetic, Turn
from llmbench.load.host import free_cores, usable_cores
from llmbench.load.shard import STREAM_TOKENS_PER_S, Lane, Shard

# A worker's CPU time, as measured by benchmarks/client_accuracy.py.
REQUEST_CPU_S = 1.0e-3
READ_TOKEN_CPU_S = 14e-6
SKIMMED_TOKEN_CPU_S = 3.5e-6  # with its share of the timed sample
PROMPT_TOKEN_CPU_S = 0.07e-6
TLS_CPU_FACTOR = 1.7
MAX_CPU_SHARE = 0.7  # a busier worker starts to read chunks late
PEAK_WINDOW_S = 5.0
MIN_REQUEST_S = 0.02
CORE_WATCH_S = 0.2


def wanted_workers(shard: Shard) -> int:
    factor = TLS_CPU_FACTOR if shard.is_secure else 1
    # A reply whose end is awaited may have to be read chunk by chunk.
    token_cpu_s = READ_TOKEN_CPU_S if shard.awaits_ends else SKIMMED_TOKEN_CPU_S
    cores = sum(_cores_needed(lane, token_cpu_s) for lane in shard.lanes)
    return max(1, math.ceil(factor * cores / MAX_CPU_SHARE))


def local_workers(shard: Shard) -> int:
    """A server on this machine is left half of the cores. They look free now, but it needs them under load."""
    is_server_local = any(is_loopback(target.url) for target in shard.targets)
    workers = min(wanted_workers(shard), usable_cores() // 2 if is_server_local else usable_cores())
    return 1 if workers <= 1 else max(1, min(workers, free_cores(CORE_WATCH_S)))


def _cores_needed(lane: Lane, token_cpu_s: float) -> float:
    """The cores that the lane needs during its busiest `PEAK_WINDOW_S` seconds."""
    windows: defaultdict[int, float] = defaultdict(float)
    streaming_s = 0.0
    for conversation in lane.conversations:
        at_s = 0.0
        for turn in conversation.turns:
            at_s = at_s if turn.at_s is None else turn.at_s
            windows[int(at_s / PEAK_WINDOW_S)] += _cpu_s(turn, token_cpu_s)
            streaming_s += max(turn.max_tokens / STREAM_TOKENS_PER_S, MIN_REQUEST_S)
    if not windows:
        return 0.0
    by_arrivals = max(windows.values()) / PEAK_WINDOW_S
    return (
        by_arrivals if lane.cap is None else min(by_arrivals, lane.cap * sum(windows.values()) / streaming_s)
    )


def _cpu_s(turn: Turn, token_cpu_s: float) -> float:
    generated = turn.prompt.length if isinstance(turn.prompt, Synthetic) else 0
    return REQUEST_CPU_S + turn.max_tokens * token_cpu_s + generated * PROMPT_TOKEN_CPU_S


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified
