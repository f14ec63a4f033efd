"""Ray workers on two nodes that share no network and no clock, with one worker that dies.

    python benchmarks/client_ray.py

Each node gets a network namespace of its own, joined to the other's by a virtual cable and to nothing else. The
second node's monotonic clock is 1,234 s ahead. It needs Linux with user namespaces, `unshare`, `ip`, and Ray.
"""

import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from huggingface_hub import snapshot_download
from metronome import NO_TELEMETRY, TOKENIZER, Server, metronome, read_truth

HEAD, OTHER = "10.77.0.1", "10.77.0.2"
CLOCK_OFFSET_S = 1234
RATE, REQUESTS = 20, 200
ISOLATED = "unshare --user --map-root-user --net --pid --fork --kill-child --mount-proc"
RAY_START = f"{sys.executable} -m ray.scripts.scripts start --num-cpus=1 --object-store-memory=100000000"


def judge(claim: str, figure: object, holds: bool) -> None:
    print(f"{'met   ' if holds else 'MISSED'} {claim}: {figure}", flush=True)


def shell(command: str) -> None:
    subprocess.run(command, shell=True, check=True, stdout=subprocess.DEVNULL)


def start_cluster(scratch: str) -> int:
    """Returns a process of the second node."""
    node = subprocess.Popen(
        f"exec unshare --net --time --monotonic {CLOCK_OFFSET_S} --fork sh",
        shell=True,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )

    def on_node(command: str) -> None:
        print(f"({command}) </dev/null >/dev/null; echo $?", file=node.stdin, flush=True)
        if node.stdout.readline().strip() != "0":
            raise SystemExit(f"the second node failed to run: {command}")

    on_node("ip link set lo up")
    shell(f"ip link set lo up && ip link add near type veth peer name far netns {node.pid}")
    shell(f"ip address add {HEAD}/24 dev near && ip link set near up")
    on_node(f"ip address add {OTHER}/24 dev far && ip link set far up")
    shell(f"{RAY_START} --head --node-ip-address={HEAD} --include-dashboard=false --temp-dir={scratch}")
    on_node(f"{RAY_START} --address={HEAD}:6379 --node-ip-address={OTHER}")
    return node.pid


def run(
    server: Server, tokenizer: str, folder: Path, *overrides: str, midway: Callable[[], None] | None = None
) -> tuple[int, list[dict[str, Any]], dict[str, Any], dict[str, Any]]:
    """Returns the exit status, the records, the summary and the provenance."""
    command = (
        f"-m llmbench engine=vllm engine.url={server.url} engine.tokenizer={tokenizer} workload=poisson "
        f"workload.rate={RATE} workload.num_prompts={REQUESTS} workload.output_len=16 warmup=0 "
        f"client.workers=2 client.ray_address={HEAD}:6379 mlflow.enabled=false hydra.run.dir={folder}"
    )
    client = subprocess.Popen([sys.executable, *command.split(), *overrides], stdout=subprocess.DEVNULL)
    path = folder / "requests.jsonl"
    while midway and client.poll() is None and not (path.exists() and path.read_text().count("\n") > 60):
        time.sleep(0.1)
    if midway:
        midway()
    status = client.wait()
    saved = (json.loads((folder / name).read_text()) for name in ("summary.json", "provenance.json"))
    return status, [json.loads(line) for line in path.read_text().splitlines()], *saved


def offset_clock(server: Server, tokenizer: str, folder: Path) -> None:
    status, records, _, provenance = run(server, tokenizer, folder)
    judge(
        "exit status and records of a whole run",
        (status, len(records)),
        (status, len(records)) == (0, REQUESTS),
    )
    far = max(provenance["workers"], key=lambda each: each["clock_offset_s"])
    error_ms, bound_ms = 1000 * abs(far["clock_offset_s"] - CLOCK_OFFSET_S), 1000 * far["clock_uncertainty_s"]
    judge(
        f"error of the clock's offset in ms, within {bound_ms:.2f}", f"{error_ms:.2f}", error_ms <= bound_ms
    )
    records.sort(key=lambda each: each["scheduled_s"])
    lag_ms = 1000 * (np.sort(read_truth(server.url)[:, 0]) - [each["scheduled_s"] for each in records])
    workers = np.array([each["worker"] for each in records])
    apart_ms = abs(np.median(lag_ms[workers == 0]) - np.median(lag_ms[workers == 1]))
    judge("ms between the workers' schedules at the server, under 2", f"{apart_ms:.2f}", apart_ms < 2)


def lost_worker(server: Server, tokenizer: str, folder: Path, node: int) -> None:
    killed_s = []

    def kill_far_worker() -> None:
        for each in psutil.process_iter(["cmdline"]):  # this PID namespace holds only our own processes
            if "ray::Worker" in " ".join(each.info["cmdline"]) and _network(each.pid) == _network(node):
                each.kill()
                killed_s.append(time.monotonic())

    status, records, summary, _ = run(
        server, tokenizer, folder, "workload.concurrency=8", midway=kill_far_worker
    )
    truth = read_truth(server.url)
    sent_s = np.array([each["sent_s"] for each in records if each["status"] == "ok"])
    sent_s += np.median(np.sort(truth[:, 0])[:40] - np.sort(sent_s)[:40])  # now on the server's clock
    unsaved = np.ones(len(truth), bool)
    for each in np.sort(sent_s):
        unsaved[np.where(unsaved, abs(truth[:, 0] - each), np.inf).argmin()] = False
    lost_ms = (1000 * (killed_s[0] - truth[unsaved, 2])).round(1).tolist()
    judge("workers killed, and the exit status", (len(killed_s), status), (len(killed_s), status) == (1, 1))
    claim = f"of {len(truth)} replies, those with no record ended this many ms before the kill, under 20"
    judge(claim, lost_ms, all(each < 20 for each in lost_ms))
    judge("requests reported missing", summary["missing"], 0 < summary["missing"] == REQUESTS - len(records))
    print("      ", *(each["message"] for each in summary["checks"] if each["name"] == "partial"))


def _network(pid: int) -> Path:
    return Path(f"/proc/{pid}/ns/net").readlink()


def main() -> None:
    if len(sys.argv) == 1:
        tokenizer = snapshot_download(TOKENIZER, allow_patterns=["*token*", "config.json"])
        settings = NO_TELEMETRY | {"RAY_USAGE_STATS_ENABLED": "0", "HF_HUB_OFFLINE": "1"}
        settings |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
        os.execvpe("unshare", [*ISOLATED.split(), sys.executable, __file__, tokenizer], os.environ | settings)
    cores = os.sched_getaffinity(0)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        node = start_cluster(scratch)
        with metronome(ttft_ms=50, itl_ms=10, host=HEAD) as server:
            os.sched_setaffinity(0, cores)
            offset_clock(server, sys.argv[1], Path(scratch, "whole"))
            lost_worker(server, sys.argv[1], Path(scratch, "partial"), node)


if __name__ == "__main__":
    main()
