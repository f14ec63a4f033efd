"""An engine that is ready for requests: one launched server, or the replicas that are attached."""

import math
import time
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from llmbench.config.client import ClientConfig
from llmbench.config.engine import EngineConfig
from llmbench.config.sampling import SamplingConfig
from llmbench.core.checks import Check
from llmbench.core.errors import UserError
from llmbench.core.records import Acceptance
from llmbench.core.redaction import mask_config
from llmbench.endpoints import Reply
from llmbench.endpoints.target import USUAL_REPLICA_HEADERS
from llmbench.engines import counters, gpus
from llmbench.engines.caches import clear_caches
from llmbench.engines.control import Control, build_target
from llmbench.engines.dialects import DIALECTS, dialect_of
from llmbench.engines.dialects.base import Dialect
from llmbench.engines.discovery import Replica, compare_replicas, discover, wait_for_servers
from llmbench.engines.launch import launch, wait_until_ready
from llmbench.engines.monitors import Monitor, finish_reading, monitors_of_workers
from llmbench.engines.process import ServerProcess
from llmbench.engines.request_format import RequestFormat
from llmbench.engines.support import check_support

DRAIN_POLL_S = 0.02


@dataclass
class Engine:
    config: EngineConfig
    """The prices in it may be another job's, because jobs that differ only in price share an engine."""
    client: ClientConfig
    dialect: Dialect
    replicas: list[Replica]
    gpus: list[Any]
    """NVML's handles of the local GPUs that it uses."""
    process: ServerProcess | None
    workers: list[Monitor] = field(default_factory=list)
    """The servers behind a router, from `engine.metrics_urls`."""

    def __post_init__(self) -> None:
        self.control, self.server = self.replicas[0].control, self.replicas[0].server
        self.checks = list(dict.fromkeys(check for each in self.replicas for check in each.checks))
        """The warnings that discovery raised."""
        self.checks += compare_replicas(self.replicas)
        self.checks += self.process.open_ports() if self.process else []
        # With a list of addresses, each is a replica, unless the user says that they are routers.
        named = [self.config.replica_header] if self.config.replica_header else []
        headers = tuple(named or (USUAL_REPLICA_HEADERS if len(self.replicas) == 1 else ()))
        self.targets = [replace(each.control.target, replica_headers=headers) for each in self.replicas]
        self.monitors = self.workers or [
            Monitor(each.control, has_live_load=each.server.owner == "sglang") for each in self.replicas
        ]
        if "llamacpp" in (self.config.name, self.server.owner):
            # llama.cpp promises keep-alive and then hangs up after each stream, which would fail the next request.
            closing = {"Connection": "close"}
            self.targets = [replace(each, headers=closing | each.headers) for each in self.targets]
        self.target = self.targets[0]
        self.model = self.server.model
        self.tokenizer = tokenizer_name(self.config) if not self.config.url else self.config.tokenizer
        self.tokenizer = self.tokenizer or self.server.tokenizer
        servers = [each.server for each in self.replicas]
        self.max_model_len = _least([self.config.max_model_len, *(each.max_model_len for each in servers)])
        self.max_request_tokens = _least(each.max_request_tokens for each in servers) or self.max_model_len
        self.max_input_tokens = _least(each.max_input_tokens for each in servers)
        self.vocab_size = self.server.vocab_size
        self.adapters = self.server.adapters
        self.takes_token_ids = self.dialect.takes_token_ids
        self.speculates = self.server.speculates or self.config.speculative.method != "none"
        self.speculates |= any(
            counters.read_acceptance(each.page()) not in (None, Acceptance()) for each in self.workers
        )
        self.probe_replies: dict[str, Reply] = {}
        """The preflight's replies so far, by request. The jobs that share this engine reuse them."""
        self.refused_defaults: dict[str, set[str]] = {}
        """For each API, the fields that the server refuses even at their default values."""
        self._salt: str | None = None
        self._round_trip_ms = None if self.process else self.control.round_trip_ms()
        self._has_run = False
        self._has_published_state: set[Control] = set()

    def describe(self) -> dict[str, Any]:
        """Describes the engine for `provenance.json`, with no secrets."""
        context = {"max_model_len": self.max_model_len} if self.max_model_len else {}
        return {
            "name": self.config.name,
            "model": self.model,
            "version": None,
            **self.server.facts,
            "url": self.target.name,
            "replicas": [target.name for target in self.targets],
            "replica_header": self.config.replica_header,
            "metrics_urls": {each.control.target.name: each.pool for each in self.workers},
            "max_model_len": self.max_model_len,
            "settings": context | self.server.settings,
            "adapters": self.adapters,
            "speculates": self.speculates,
            "pads_drafts": self.server.pads_drafts,
            "round_trip_ms": self._round_trip_ms,
            "gpus": gpus.gpu_names(self.gpus),
            "launch_command": self._launch_command(),
        }

    def _launch_command(self) -> list[str] | None:
        """The flags that llmbench adds hold no secret, so only the user's own words are judged."""
        if not self.process:
            return None
        own = {"command": self.config.command, "args": self.config.args}
        masked = mask_config(own, ("engine",))
        shown = {
            word: masked[key][place]
            for key in own
            for place, word in enumerate(own[key])
            if masked[key][place] != word
        }
        return [shown.get(word, word) for word in self.process.argv]

    def exit_report(self, wait_s: float = 0) -> str | None:
        """How a launched server ended, with its error and the end of its log. None while it lives."""
        report = self.process.exit_report(wait_s) if self.process else None
        return report and self.control.secrets.mask(report)

    @property
    def has_no_cache(self) -> bool:
        """Only llmbench's own server is known to remember nothing: no prefix, no image and no response."""
        return self.dialect.cache == "absent" or self.server.owner == "llmbench"

    def fresh_cache(self, endpoints: Collection[str] = (), *, may_restart: bool = True) -> list[Check]:
        """Keeps the requests that follow from profiting by earlier ones. Call it before `request_format`.

        Returns a `prefix_cache` check if earlier prompts may still be cached, and a `drafter_memory` check if a
        drafter may still know earlier answers. A launched server is restarted if nothing else clears them.

        With `may_restart=False`, the call takes a few HTTP requests at most, and returns the same checks whether
        or not the server has been used.
        """
        has_run, self._has_run = self._has_run, True
        if self.dialect.cache == "salt":
            self._salt = uuid.uuid4().hex
        if may_restart and self.process and not has_run:
            return []
        checks: list[Check] = []
        for replica in self.replicas:
            if not (may_restart and self.dialect.is_unused and self.dialect.is_unused(replica.control)):
                checks += clear_caches(self.dialect, replica, endpoints)
        if checks and may_restart and self.process and self.dialect.launcher:
            self.process.restart()
            wait_until_ready(self.process, self.control, self.dialect.launcher, self.config)
            return []
        return list(dict.fromkeys(checks))

    def wait_until_drained(self, timeout_s: float) -> bool | None:
        """Whether every replica finished its requests in time. None if a replica does not report its load."""
        deadline_s = time.monotonic() + timeout_s
        for monitor in self.monitors:
            while requests := self._count_requests(monitor):
                if time.monotonic() >= deadline_s:
                    return False
                time.sleep(DRAIN_POLL_S)
            if requests is None:
                return None
        return True

    def _count_requests(self, monitor: Monitor) -> float | None:
        control, count_requests = monitor.control, None if self.workers else self.dialect.count_requests
        if count_requests and (count := count_requests(control)) is not None:
            return count
        state = finish_reading(monitor.start()) or {}
        if "running" not in state:  # a server that published its state earlier is now too busy to answer
            return math.inf if control in self._has_published_state else None
        self._has_published_state.add(control)
        return state["running"] + state.get("queued", 0)

    def request_format(self, sampling: SamplingConfig, endpoint: str) -> RequestFormat:
        refused = self.refused_defaults.get(endpoint, ())
        return RequestFormat(self.dialect, self.server, sampling, endpoint, self._salt, refused)

    def require_adapters(self, endpoint: str, names_adapters: bool) -> None:
        """Refuses an API on which the server would run something other than what the requests name."""
        dialect = next((each for each in DIALECTS.values() if each.owner == self.server.owner), self.dialect)
        if endpoint not in dialect.endpoints_without_adapters:
            return
        if names_adapters or (self.adapters and dialect.applies_all_adapters):
            instead = (
                "apply all of them to every request" if dialect.applies_all_adapters else "run the base model"
            )
            way_out = (
                "run the server without adapters"
                if dialect.applies_all_adapters
                else "workload.adapter_mix=base"
            )
            raise UserError(
                f"engine={dialect.owner} cannot choose an adapter on the {endpoint} API, and would {instead}. "
                f"Set workload.endpoint=chat, or {way_out}"
            )

    def read_acceptance(self) -> Acceptance | None:
        """The running totals of the server's speculation counters, where it has any."""
        if not self.speculates:
            return None
        pages = [monitor.page() for monitor in self.monitors]
        return counters.add_acceptance([counters.read_acceptance(page) for page in pages])


def _least(limits: Iterable[int | None]) -> int | None:
    return min(filter(None, limits), default=None)


def tokenizer_name(config: EngineConfig) -> str | None:
    """The tokenizer's name or folder, if it follows from the config alone.

    It does not for a GGUF file, which holds its own tokenizer, or for a served name that may be only an alias.
    """
    model = config.model or ""
    is_source = config.name != "llamacpp" and (not config.url or "/" in model or Path(model).is_dir())
    return config.tokenizer or (config.model if is_source else None)


def configured_for(config: EngineConfig, endpoints: Collection[str]) -> EngineConfig:
    """The config, with the flags that a launched server needs in order to serve these endpoints."""
    launcher = dialect_of(config).launcher
    if config.urls or not launcher or not launcher.endpoint_flags:
        return config
    return replace(config, args=[*launcher.endpoint_flags(config, set(endpoints)), *config.args])


@contextmanager
def open_engine(config: EngineConfig, client: ClientConfig, log_path: Path) -> Iterator[Engine]:
    """Attaches to the replicas in `config.url`, or launches a server and stops it on the way out."""
    check_support(config, SamplingConfig())
    dialect = dialect_of(config)
    with ExitStack() as stack:
        if config.urls or not dialect.launcher:
            targets, process = [build_target(url, config.api_key_env, client) for url in config.urls], None
            # Under the default, a mistyped address must fail at once, and not after half an hour.
            if config.startup_timeout_s != EngineConfig.startup_timeout_s:
                wait_for_servers(targets, dialect, config.startup_timeout_s)
            used_gpus = gpus.gpus_of_attached([target.url for target in targets])
        else:
            memory_before = gpus.memory_in_use() if config.gpu.name != "cpu" else {}
            control, process = launch(config, client, dialect.launcher, log_path, stack)
            targets, expected = [control.target], len(config.gpu.devices) or config.gpu.tensor_parallel
            used_gpus = gpus.gpus_of_launched(process.pid, memory_before, expected) if memory_before else []
        replicas = [discover(target, dialect, config, client.connect_timeout_s) for target in targets]
        yield Engine(
            config, client, dialect, replicas, used_gpus, process, monitors_of_workers(config, client)
        )
