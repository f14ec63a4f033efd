"""Runs the server of known timing on one core, and a client under observation on another."""

import os
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

SERVER_CORE, CLIENT_CORE = sorted(os.sched_getaffinity(0))[:2]
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOOK_EVERY_S = 0.2
NO_TELEMETRY = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@dataclass(frozen=True)
class Observed:
    """One command's run. Times are on the monotonic clock, and each array has one entry a request."""

    launched_s: float
    arrived_s: np.ndarray
    first_s: np.ndarray
    last_s: np.ndarray
    tokens: np.ndarray
    cpu: np.ndarray
    """Rows of a time and the CPU seconds that the client's processes had used by then."""
    peak_bytes: int

    def cpu_us_per_token(self) -> float:
        """Over the steady part of the run, so that no client pays for its start-up or its report."""
        steady = self.cpu[(self.cpu[:, 0] > self.arrived_s[0] + 1) & (self.cpu[:, 0] < self.arrived_s[-1])]
        (from_s, cpu_from_s), (to_s, cpu_to_s) = steady[0], steady[-1]
        return 1e6 * (cpu_to_s - cpu_from_s) / (self._tokens_by(to_s) - self._tokens_by(from_s))

    def _tokens_by(self, moment_s: float) -> float:
        return float(
            (np.clip((moment_s - self.first_s) / (self.last_s - self.first_s), 0, 1) * self.tokens).sum()
        )


@contextmanager
def metronome(ttft_ms: float, itl_ms: float) -> Iterator[str]:
    """Yields its address."""
    os.sched_setaffinity(0, {SERVER_CORE})
    with tempfile.TemporaryDirectory() as scratch:
        program = f"{scratch}/metronome"
        subprocess.run(["cc", "-O2", "-o", program, Path(__file__).with_suffix(".c")], check=True)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        with subprocess.Popen([program, str(port), str(ttft_ms), str(itl_ms), "3600"]) as server:
            try:
                time.sleep(0.2)
                yield f"http://127.0.0.1:{port}"
            finally:
                server.kill()


def observe(command: list[str], url: str, folder: Path) -> Observed:
    """Runs the command in `folder`, pinned to the client's core."""
    _truth(url)
    launched_s, used_s, looks, peak_bytes = time.monotonic(), {}, [], 0
    with (folder / "output.log").open("w") as log:
        pinned = ["taskset", "-c", str(CLIENT_CORE), *command]
        client = psutil.Popen(pinned, cwd=folder, stdout=log, stderr=log, env=os.environ | NO_TELEMETRY)
    while client.poll() is None:
        resident = 0
        with suppress(psutil.NoSuchProcess):
            for process in [client, *client.children(recursive=True)]:
                used_s[process.pid] = sum(process.cpu_times()[:2])
                resident += process.memory_info().rss
        looks.append((time.monotonic(), sum(used_s.values())))
        peak_bytes = max(peak_bytes, resident)
        time.sleep(LOOK_EVERY_S)
    truth = _truth(url)
    if not len(truth) or client.returncode:
        raise SystemExit(f"{command[0]} failed:\n{(folder / 'output.log').read_text()[-3000:]}")
    return Observed(launched_s, *truth[truth[:, 0].argsort()].T, np.array(looks), peak_bytes)


def _truth(url: str) -> np.ndarray:
    with urllib.request.urlopen(f"{url}/truth") as reply:
        return np.array(reply.read().split(), float).reshape(-1, 4)
