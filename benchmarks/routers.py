"""Measures through real nginx in front of real llama.cpp servers.

python benchmarks/routers.py MODEL.gguf replicas    names a slowed server, and none of two equal ones
python benchmarks/routers.py MODEL.gguf sticky      compares sticky routing with round robin on agents
"""

import argparse
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from metronome import TOKENIZER

import llmbench

REPLICAS = {"replicas": 2, "sticky": 4}
PAUSE_S = 0.01
# nginx hashes the session's header, and takes turns when a request has none.
NGINX = """
daemon off; master_process off; pid nginx.pid; events {{}}
http {{
    access_log off; client_body_temp_path body; proxy_temp_path proxy;
    upstream workers {{ hash $http_x_session_id consistent; {servers} }}
    server {{
        listen 127.0.0.1:{port};
        location / {{ proxy_pass http://workers; proxy_buffering off; add_header X-Upstream $upstream_addr always; }}
    }}
}}
"""
Servers = dict[str, subprocess.Popen[bytes]]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return int(free.getsockname()[1])


@contextmanager
def running(command: list[str], port: int) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.2)
            yield process
        finally:
            process.terminate()


@contextmanager
def deployment(model: str, replicas: int, scratch: Path) -> Iterator[tuple[list[str], Servers]]:
    """Yields the overrides that measure through the router, and each server by its address."""
    with ExitStack() as stack:
        servers: Servers = {}
        for port in (free_port() for _ in range(replicas)):
            flags = (
                f"--alias smol --host 127.0.0.1 --port {port} -c 8192 -np 4 -t 1 --offline --no-ui --metrics"
            )
            command = ["llama-server", "-m", model, *flags.split()]
            servers[f"127.0.0.1:{port}"] = stack.enter_context(running(command, port))
        port, listed = free_port(), " ".join(f"server {each};" for each in servers)
        (scratch / "nginx.conf").write_text(NGINX.format(servers=listed, port=port))
        stack.enter_context(running(["nginx", "-p", str(scratch), "-c", "nginx.conf", "-e", "stderr"], port))
        workers = ",".join(f"http://{each}" for each in servers)
        engine = [f"engine.url=http://127.0.0.1:{port}", f"engine.metrics_urls=[{workers}]"]
        yield ["engine=llamacpp", *engine, f"engine.tokenizer={TOKENIZER}", "mlflow.enabled=false"], servers


@contextmanager
def slowed(server: subprocess.Popen[bytes]) -> Iterator[None]:
    """Stops the process for half of the time, as a throttled GPU would be."""
    done = threading.Event()

    def throttle() -> None:
        while not done.wait(PAUSE_S):
            server.send_signal(signal.SIGSTOP)
            time.sleep(PAUSE_S)
            server.send_signal(signal.SIGCONT)

    (thread := threading.Thread(target=throttle)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def find_the_slow_replica(through: list[str], servers: Servers, folder: Path, repeats: int) -> bool:
    load = ["workload=poisson", "workload.rate=null", "workload.concurrency=2", "workload.num_prompts=24"]
    load += ["workload.input_len=16", "workload.output_len=8", "workload.text=spec_bench"]
    is_right = []
    for seed in range(repeats):
        for slow in (None, list(servers)[seed % len(servers)]):
            with slowed(servers[slow]) if slow else ExitStack():
                run = llmbench.run(
                    *through, *load, f"seed={seed}", f"hydra.run.dir={folder}/{len(is_right)}", quiet=True
                )
            found = run.summary["uneven_replica"] or {}
            is_right.append(found.get("name") == slow)
            print(f"Slowed: {slow}. Named: {found.get('name')}. {found.get('evidence', '')}", flush=True)
    return all(is_right)


def compare_routing(through: list[str], folder: Path, budget_s: float) -> bool:
    """One agent runs at a time, so that the servers do not compete for this machine's cores."""
    agents = ["workload=agent", "workload.concurrency=1", "workload.steps=4", "workload.tool_delay_s=0"]
    agents += ["workload.system_len=16", "workload.input_len=256", "workload.tool_result_len=72"]
    agents += ["workload.output_len=2", "workload.text=spec_bench"]
    verdict = ["verdict=paired", f"verdict.budget_s={budget_s}", "answers.time_share=0"]
    verdict += ["verdict.metrics=[mean_ttft_ms,cached_token_share]"]
    routing = "client.session_header=null,X-Session-Id"
    sweep = llmbench.sweep(*through, *agents, *verdict, routing, f"hydra.sweep.dir={folder}/routing")
    in_turns, sticky = (run.summary for run in sweep.runs)
    for key in ("completed", "cached_token_share", "mean_ttft_ms"):
        print(f"{key}: {in_turns[key]:.3g} with round robin, and {sticky[key]:.3g} with sticky routing")
    return (
        sticky["cached_token_share"] > in_turns["cached_token_share"]
        and sticky["mean_ttft_ms"] < in_turns["mean_ttft_ms"]
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("what", choices=["replicas", "sticky"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--budget-s", type=float, default=150)
    parser.add_argument("--output", type=Path, help="keep the runs in this folder")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as scratch,
        deployment(options.model, REPLICAS[options.what], Path(scratch)) as (through, servers),
    ):
        folder = options.output or Path(scratch)
        if options.what == "sticky":
            return int(not compare_routing(through, folder, options.budget_s))
        return int(not find_the_slow_replica(through, servers, folder, options.repeats))


if __name__ == "__main__":
    sys.exit(main())
