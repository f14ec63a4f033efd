"""Starts a server from its config, and waits until it is ready."""

import os
import shutil
import socket
import tempfile
import uuid
from contextlib import ExitStack
from pathlib import Path

from llmbench.config.client import ClientConfig
from llmbench.config.engine import EngineConfig
from llmbench.core.errors import UserError
from llmbench.engines.adapters import prepare_adapters
from llmbench.engines.control import Control, build_target
from llmbench.engines.dialects.base import Launcher, flag_value
from llmbench.engines.process import HOST, ServerProcess, free_port

SEVERAL_MACHINES_FLAGS = {
    "--nnodes",
    "--dist-init-addr",
    "--distributed-executor-backend",
    "--data-parallel-address",
}
DATA_PARALLEL_FLAGS = ("--dp", "--dp-size", "--data-parallel-size")


def launch(
    config: EngineConfig, client: ClientConfig, launcher: Launcher, log_path: Path, stack: ExitStack
) -> tuple[Control, ServerProcess]:
    """Closing `stack` stops the server."""
    command = _command(config, launcher)
    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="llmbench-engine-")))
    adapters = prepare_adapters(config, scratch)
    port = free_port(config.port)
    control = Control(build_target(f"http://{HOST}:{port}", config.api_key_env, client))
    env = {**launcher.env, **(launcher.prepare(config) if launcher.prepare else {})}
    if config.gpu.devices or config.gpu.name == "cpu":
        env |= {"CUDA_VISIBLE_DEVICES": ",".join(config.gpu.devices), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    argv = [*command, *launcher.flags(config, adapters, port), *config.args]
    process = ServerProcess(
        argv, lambda: env | _loopback_env(config, launcher, scratch) | config.env, log_path
    )
    stack.callback(process.stop)
    wait_until_ready(process, control, launcher, config)
    return control, process


def _loopback_env(config: EngineConfig, launcher: Launcher, scratch: Path) -> dict[str, str]:
    """Keeps the ports that torch's ranks open for each other on loopback, unless the ranks span several machines."""
    if SEVERAL_MACHINES_FLAGS.intersection(word.partition("=")[0] for word in config.args):
        return {}
    loopback = next((name for _, name in socket.if_nameindex() if name.startswith("lo")), "lo")
    env = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback)
    # Each data-parallel group has a rendezvous of its own, and so has each start. No two can share a file.
    if launcher.rendezvous_variable and flag_value(config.args, *DATA_PARALLEL_FLAGS) in (None, "1"):
        env[launcher.rendezvous_variable] = (scratch / f"rendezvous-{uuid.uuid4().hex}").as_uri()
    return env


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


def wait_until_ready(
    process: ServerProcess, control: Control, launcher: Launcher, config: EngineConfig
) -> None:
    process.wait_until(lambda: control.optional(launcher.ready_path) is not None, config.startup_timeout_s)
