"""Runs the server of known timing on one core, and a client under observation on another."""

import os
import re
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
import trustme

SERVER_CORE, CLIENT_CORE = sorted(os.sched_getaffinity(0))[:2]
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOOK_EVERY_S = 0.2
NO_TELEMETRY = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@dataclass(frozen=True)
class Server:
    url: str
    ca_file: str
    """The certificate to trust when the same port is used for HTTPS."""


@dataclass(frozen=True)
class Observed:
    """One command's run. Times are on the monotonic clock, and each array has one entry a request."""

    launched_s: float
    arrived_s: np.ndarray
    first_s: np.ndarray
    last_s: np.ndarray
    tokens: np.ndarray
    gaps_ms: np.ndarray
    """Every gap between two tokens of a stream, as the server wrote them."""
    cpu: np.ndarray
    """Rows of a time and the CPU seconds that the client's processes had used by then."""
    peak_bytes: int
    """Over the whole command, with its report and its logging."""
    load_peak_bytes: int
    """Until the last reply had ended."""

    def cpu_us_per_token(self) -> float:
        """From the end of the first reply to the last request. Before that, a client has no reply to decode."""
        steady = self.cpu[(self.cpu[:, 0] > self.last_s.min()) & (self.cpu[:, 0] < self.arrived_s[-1])]
        if len(steady) < 2:
            return np.nan  # the client fell so far behind that it had no steady part
        (from_s, cpu_from_s), (to_s, cpu_to_s) = steady[0], steady[-1]
        return 1e6 * (cpu_to_s - cpu_from_s) / (self._tokens_by(to_s) - self._tokens_by(from_s))

    def _tokens_by(self, moment_s: float) -> float:
        return float(
            (np.clip((moment_s - self.first_s) / (self.last_s - self.first_s), 0, 1) * self.tokens).sum()
        )


@contextmanager
def metronome(
    ttft_ms: float, itl_ms: float, host: str = "127.0.0.1", stall_ms: float = 0
) -> Iterator[Server]:
    """One step in fifty takes `stall_ms` longer."""
    os.sched_setaffinity(0, {SERVER_CORE})
    with tempfile.TemporaryDirectory() as scratch:
        program, pem, ca_file = (f"{scratch}/{name}" for name in ("metronome", "server.pem", "ca.pem"))
        source = Path(__file__).with_suffix(".c")
        subprocess.run(["cc", "-O2", "-o", program, source, "-lssl", "-lcrypto"], check=True)
        authority = trustme.CA()
        authority.cert_pem.write_to_path(ca_file)
        authority.issue_cert(host).private_key_and_cert_chain_pem.write_to_path(pem)
        with socket.create_server((host, 0)) as free:
            port = free.getsockname()[1]
        options = {"METRONOME_HOST": host, "METRONOME_STALL_MS": str(stall_ms)}
        with subprocess.Popen(
            [program, str(port), str(ttft_ms), str(itl_ms), "3600", pem], env=options
        ) as server:
            try:
                time.sleep(0.2)
                yield Server(f"http://{host}:{port}", ca_file)
            finally:
                server.kill()


def observe(command: list[str], server: Server, folder: Path) -> Observed:
    """Runs the command in `folder`, pinned to the client's core."""
    read_truth(server.url), read_gaps_ms(server.url)  # reading them clears them
    launched_s, used_s, looks = time.monotonic(), {}, []
    with (folder / "output.log").open("w") as log:
        pinned = ["taskset", "-c", str(CLIENT_CORE), *command]
        client = psutil.Popen(pinned, cwd=folder, stdout=log, stderr=log, env=os.environ | NO_TELEMETRY)
    while client.poll() is None:
        peak_bytes = 0
        with suppress(psutil.NoSuchProcess, OSError):
            for process in _family(client.pid):
                used_s[process.pid] = sum(process.cpu_times()[:2])
                peak_bytes += _peak_bytes(process.pid)
        looks.append((time.monotonic(), sum(used_s.values()), peak_bytes))
        time.sleep(LOOK_EVERY_S)
    truth, seen = read_truth(server.url), np.array(looks)
    if not len(truth) or client.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{(folder / 'output.log').read_text()[-3000:]}")
    peaks = (seen[:, 2].max(), seen[seen[:, 0] <= truth[:, 2].max(), 2].max())
    return Observed(
        launched_s, *truth[truth[:, 0].argsort()].T, read_gaps_ms(server.url), seen[:, :2], *map(int, peaks)
    )


def _family(pid: int) -> Iterator[psutil.Process]:
    """psutil's own search reads every process on the machine, and would hold up the server on this core."""
    yield psutil.Process(pid)
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in listing.read_text().split():
            yield from _family(int(child))


def _peak_bytes(pid: int) -> int:
    found = re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return 1024 * int(found[1]) if found else 0


def read_truth(url: str) -> np.ndarray:
    with urllib.request.urlopen(f"{url}/truth") as reply:
        return np.array(reply.read().split(), float).reshape(-1, 4)


def read_gaps_ms(url: str) -> np.ndarray:
    with urllib.request.urlopen(f"{url}/gaps") as reply:
        gaps_ms, counts = np.array(reply.read().split(), float).reshape(-1, 2).T
    return gaps_ms.repeat(counts.astype(int))
