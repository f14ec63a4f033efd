"""Where a deployment's gauges are read: on each server in `engine.url`, or on the workers behind a router."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace

from llmbench.config.client import ClientConfig
from llmbench.config.engine import ONE_POOL, EngineConfig
from llmbench.core.errors import UserError
from llmbench.engines.control import Control, NoReplyError, Response, build_target
from llmbench.engines.counters import combine_states, has_known_series, read_state
from llmbench.engines.dialects import sglang
from llmbench.engines.prometheus import read_series

BUSY_STATUSES = (429, 500, 502, 503, 504)
DECODE_POOL = "decode"
State = dict[str, float]


@dataclass(frozen=True)
class Monitor:
    control: Control
    path: str = "/metrics"
    pool: str = ONE_POOL
    has_live_load: bool = False
    """Whether the server has SGLang's page of loads. Its gauges move only every 40 decoding steps."""

    def page(self) -> bytes:
        return self.control.optional(self.path) or b""

    def start(self) -> list[Future[Response]]:
        return [self.control.start(path) for path in (self.path, *[sglang.LOADS_PATH] * self.has_live_load)]


def finish_reading(pending: Sequence[Future[Response]]) -> State | None:
    """None when the server has no such metrics. A busy server that misses a sample gives an empty state."""
    try:
        metrics, *loads = (each.result() for each in pending)
    except NoReplyError:
        return {}
    if metrics.status in BUSY_STATUSES:
        return {}
    state = read_state(metrics.body) if metrics.status == 200 and has_known_series(metrics.body) else None
    live = sglang.read_loads(loads[0].body) if loads else {}
    return (state or {}) | live if live else state


def monitors_of_workers(config: EngineConfig, client: ClientConfig) -> list[Monitor]:
    """The router's key and headers are not sent to the workers."""
    monitors, plain_client = [], ClientConfig(ca_file=client.ca_file)
    for pool, urls in config.pools.items():
        for url in urls:
            target = build_target(url, None, plain_client)
            is_page = "metrics" in target.url.split("/", 3)[-1].split("/") and target.url.count("/") > 2
            root = target.url.removesuffix("/metrics" if is_page else "/v1")
            path = "" if is_page and root == target.url else "/metrics"
            monitors.append(_checked(Monitor(Control(replace(target, url=root)), path, pool), client))
    if len({each.control.target.address(each.path) for each in monitors}) < len(monitors):
        raise UserError("Two addresses in engine.metrics_urls lead to the same page. Name each worker once")
    return monitors


def _checked(monitor: Monitor, client: ClientConfig) -> Monitor:
    """Also reads the worker's role, which SGLang gives in a label."""
    address = monitor.control.target.name + monitor.path
    try:
        status, page, _ = monitor.control.request(monitor.path, timeout_s=client.connect_timeout_s)
    except NoReplyError as error:
        raise UserError(f"engine.metrics_urls: {address} did not answer ({error})") from None
    if status != 200 or not has_known_series(page):
        raise UserError(
            f"engine.metrics_urls: {address} has no metrics of vLLM, SGLang or llama.cpp (HTTP {status}). "
            "SGLang needs --enable-metrics, and llama.cpp needs --metrics"
        )
    roles = {labels.get("engine_type") for labels, _ in read_series(page, "sglang:num_running_reqs")}
    role = next((each for each in ("prefill", DECODE_POOL) if each in roles), ONE_POOL)
    # In a pool of its own, SGLang has queues that only its metrics count.
    has_live_load = bool(roles and monitor.path) and role == ONE_POOL
    return replace(
        monitor, pool=role if monitor.pool == ONE_POOL else monitor.pool, has_live_load=has_live_load
    )


def sample_of(monitors: Sequence[Monitor], states: Sequence[State]) -> State:
    """The whole deployment's figures, and those of each server (`running@0`) and each pool (`running@decode`)."""
    values = combine_states(states)
    if len(states) > 1:
        values |= {f"{name}@{index}": state[name] for index, state in enumerate(states) for name in state}
    by_pool: dict[str, list[State]] = {}
    for monitor, state in zip(monitors, states, strict=True):
        by_pool.setdefault(monitor.pool, []).append(state)
    if len(by_pool) == 1:
        return values
    pools = {pool: combine_states(own) for pool, own in by_pool.items()}
    if "kv_cache_usage" in values:  # room in one pool is of no use to the other
        values["kv_cache_usage"] = max(each["kv_cache_usage"] for each in pools.values())
    for name in values.keys() & {"prefix_cache_hits", "prefix_cache_queries"}:
        values[name] -= pools.get(DECODE_POOL, {}).get(name, 0)  # it sees each prompt a second time
    return values | {f"{name}@{pool}": state[name] for pool, state in pools.items() for name in state}
