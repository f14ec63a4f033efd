"""A server that is ready for requests, launched or attached."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from llmbench.config.client import ClientConfig
from llmbench.config.engine import EngineConfig
from llmbench.config.sampling import SamplingConfig
from llmbench.engines import counters, gpus
from llmbench.engines.adapters import prepare_adapters
from llmbench.engines.control import Control, build_target
from llmbench.engines.dialects import dialect_of
from llmbench.engines.dialects.base import Dialect, Launcher, Server
from llmbench.engines.discovery import discover
from llmbench.engines.process import HOST, ServerProcess, free_port
from llmbench.engines.request_format import RequestFormat
from llmbench.engines.support import check_support
from llmbench.errors import UserError
from llmbench.plan import Endpoint
from llmbench.records import Acceptance, Check
from llmbench.redaction import mask_config


@dataclass
class Engine:
    config: EngineConfig
    client: ClientConfig
    dialect: Dialect
    control: Control
    server: Server
    checks: list[Check]
    """Warnings from the start."""
    gpus: list[Any]
    """NVML's handles of the local GPUs that it uses."""
    process: ServerProcess | None

    def __post_init__(self) -> None:
        self.target = self.control.target
        if "llamacpp" in (self.config.name, self.server.owner):
            # It promises keep-alive and then hangs up after each stream, which would fail the next request.
            self.target = replace(self.target, headers={"Connection": "close"} | self.target.headers)
        self.model = self.server.model
        self.tokenizer = tokenizer_name(self.config) if not self.config.url else self.config.tokenizer
        self.tokenizer = self.tokenizer or self.server.tokenizer
        self.max_model_len = self.server.max_model_len or self.config.max_model_len
        self.vocab_size = self.server.vocab_size
        self.adapters = self.server.adapters
        self.takes_token_ids = self.dialect.takes_token_ids
        self.speculates = self.server.speculates or self.config.speculative.method != "none"
        self._salt: str | None = None
        self._has_run = False

    def describe(self) -> dict[str, Any]:
        """For the provenance. It holds no secret."""
        return {
            "name": self.config.name,
            "model": self.model,
            "version": None,
            **self.server.facts,
            "url": self.target.url,
            "max_model_len": self.max_model_len,
            "adapters": self.adapters,
            "speculates": self.speculates,
            "gpus": gpus.gpu_names(self.gpus),
            "launch_command": mask_config(self.process.argv) if self.process else None,
        }

    def exit_report(self) -> str | None:
        """How a launched server ended, with the end of its log. None while it lives."""
        report = self.process.exit_report() if self.process else None
        return report and self.control.secrets.mask(report)

    def fresh_cache(self) -> list[Check]:
        """Keeps the run that follows from profiting by earlier requests. Call it before `request_format`."""
        has_run, self._has_run = self._has_run, True
        remedy = None
        if self.dialect.cache == "salt":
            self._salt = uuid.uuid4().hex
        elif self.dialect.cache == "restart" and self.process and self.dialect.launcher:
            if has_run:
                self.process.restart()
                _wait_until_ready(self.process, self.control, self.dialect.launcher, self.config)
        elif self.dialect.clear_cache:
            remedy = self.dialect.clear_cache(self.control, self.server)
        elif self.dialect.cache == "unknown" and self.server.owner != "llmbench":
            remedy = "Restart it between runs or, if it takes a salt, set engine.extensions=[cache_salt]."
        warning = (
            "The server's prefix cache could not be cleared, so an earlier run's prompts may flatter TTFT."
        )
        return [Check("prefix_cache", f"{warning} {remedy}")] if remedy else []

    def request_format(self, sampling: SamplingConfig, endpoint: Endpoint) -> RequestFormat:
        return RequestFormat(self.dialect, self.server, sampling, endpoint, self._salt)

    def read_acceptance(self) -> Acceptance | None:
        """The running totals of the server's speculation counters, where it has any."""
        return counters.read_acceptance(self.control.optional("/metrics") or b"") if self.speculates else None


def tokenizer_name(config: EngineConfig) -> str | None:
    """What the config alone tells. A GGUF file holds its own, and a served name may be only an alias."""
    model = config.model or ""
    is_source = config.name != "llamacpp" and (not config.url or "/" in model or Path(model).is_dir())
    return config.tokenizer or (config.model if is_source else None)


@contextmanager
def open_engine(config: EngineConfig, client: ClientConfig, log_path: Path) -> Iterator[Engine]:
    """Attaches to `config.url`, or launches a server and stops it on the way out."""
    check_support(config, SamplingConfig())
    dialect = dialect_of(config)
    with ExitStack() as stack:
        if config.url or not dialect.launcher:
            control, process = Control(build_target(str(config.url), config.api_key_env, client)), None
            used_gpus = gpus.gpus_of_attached(control.target.url)
        else:
            memory_before = gpus.memory_in_use() if config.gpu.name != "cpu" else {}
            control, process = _launch(config, client, dialect.launcher, log_path, stack)
            expected = len(config.gpu.devices) or config.gpu.tensor_parallel
            used_gpus = gpus.gpus_of_launched(process.pid, memory_before, expected) if memory_before else []
        server, checks = discover(control, dialect, config, client.connect_timeout_s)
        # llama.cpp knows adapters by their order alone, and the user's come first.
        unnamed = server.adapters[len(config.lora.names) :]
        server.adapters = list(dict.fromkeys(config.lora.names + unnamed))
        yield Engine(config, client, dialect, control, server, checks, used_gpus, process)


def _launch(
    config: EngineConfig, client: ClientConfig, launcher: Launcher, log_path: Path, stack: ExitStack
) -> tuple[Control, ServerProcess]:
    command = _command(config, launcher)
    adapter_folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="llmbench-adapters-"))
    adapters = prepare_adapters(config, Path(adapter_folder))
    port = free_port(config.port)
    control = Control(build_target(f"http://{HOST}:{port}", config.api_key_env, client))
    env = dict(launcher.env)
    if config.gpu.devices or config.gpu.name == "cpu":
        env |= {"CUDA_VISIBLE_DEVICES": ",".join(config.gpu.devices), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    argv = [*command, *launcher.flags(config, adapters, port), *config.args]
    process = ServerProcess(argv, env | config.env, log_path)
    stack.callback(process.stop)
    _wait_until_ready(process, control, launcher, config)
    return control, process


def _command(config: EngineConfig, launcher: Launcher) -> list[str]:
    program, *rest = config.command or launcher.command
    command = [str(Path(program).expanduser()) if program.startswith("~") else program, *rest]
    if Path(command[-1]).name == Path(launcher.command[0]).name:
        command += launcher.command[1:]  # so that /opt/env/bin/vllm stands for /opt/env/bin/vllm serve
    if not shutil.which(command[0], path=config.env.get("PATH", os.environ.get("PATH"))):
        raise UserError(
            f"engine={config.name} runs `{program}`, which was not found. Install it ({launcher.install}), "
            "set engine.command to where it is, or attach to a running server with engine.url"
        )
    return command


def _wait_until_ready(
    process: ServerProcess, control: Control, launcher: Launcher, config: EngineConfig
) -> None:
    process.wait_until(lambda: control.optional(launcher.ready_path) is not None, config.startup_timeout_s)
