"""What `llmbench record` adds to TTFT at 100 requests a second, and its memory over many requests.

python benchmarks/recorder_overhead.py latency
python benchmarks/recorder_overhead.py memory
"""

import argparse
import asyncio
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import aiohttp
import numpy as np
import psutil
from metronome import CLIENT_CORE, metronome

RATE = 100
MAX_ADDED_MS, MAX_MEMORY_GROWTH = 2.0, 1.05
SYSTEM_PROMPT = "You answer questions about the timetable of a small ferry company. " * 15
WORDS = ["harbour", "ticket", "when", "does", "the", "next", "boat", "leave", "for", "island"]


@contextmanager
def recorder(upstream: str, output: Path, *flags: str) -> Iterator[tuple[str, psutil.Process]]:
    """Yields the proxy's address and its process."""
    command = ["-m", "llmbench", "record", "--upstream", upstream, "--port", "0", "--output", str(output)]
    with subprocess.Popen([sys.executable, *command, *flags], stdout=subprocess.PIPE, text=True) as proxy:
        try:
            os.sched_setaffinity(proxy.pid, {CLIENT_CORE})  # the client and the server share the other core
            yield proxy.stdout.readline().split()[2], psutil.Process(proxy.pid)
        finally:
            proxy.send_signal(signal.SIGINT)
            proxy.communicate()


async def ttft_ms(session: aiohttp.ClientSession, url: str, tokens: int) -> float:
    """Of a chat request of about 2 kB, half of which is a system prompt that all share."""
    question = " ".join(random.choices(WORDS, k=180))
    messages = [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": question}]
    body = json.dumps({"model": "m", "stream": True, "max_tokens": tokens, "messages": messages}).encode()
    sent_s = time.perf_counter()
    async with session.post(f"{url}/v1/chat/completions", data=body) as reply:
        while b'"content"' not in await reply.content.readline():
            assert not reply.content.at_eof()
        first_s = time.perf_counter()
        await reply.read()
    return (first_s - sent_s) * 1e3


async def at_rate(url: str, duration_s: float) -> list[float]:
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        requests, due_s = [], time.monotonic()
        for _ in range(round(duration_s * RATE)):
            due_s += random.expovariate(RATE)
            await asyncio.sleep(due_s - time.monotonic())
            requests.append(asyncio.create_task(ttft_ms(session, url, 32)))
        return await asyncio.gather(*requests)


def latency(folder: Path, rounds: int) -> bool:
    """The three routes take turns, so that a machine that drifts slows all of them alike."""
    with (
        metronome(20, 10) as server,
        recorder(server.url, folder / "lengths.jsonl") as (lengths, _),
        recorder(server.url, folder / "text.jsonl", "--text") as (text, _),
    ):
        routes = {"direct": server.url, "record": lengths, "record --text": text}
        times_ms: dict[str, list[float]] = {name: [] for name in routes}
        for _ in range(rounds):
            for name, url in routes.items():
                times_ms[name] += asyncio.run(at_rate(url, 4))
    base_ms = np.percentile(times_ms["direct"], [50, 99])
    added_ms = {name: np.percentile(each, [50, 99]) - base_ms for name, each in times_ms.items()}
    for name, (median_ms, p99_ms) in added_ms.items():
        print(
            f"{name:14} median TTFT {base_ms[0] + median_ms:6.2f} ms ({median_ms:+.2f}), p99 {p99_ms:+.2f} ms"
        )
    return all(each[0] < MAX_ADDED_MS for each in added_ms.values())


async def flood(url: str, count: int) -> None:
    async def user(share: int) -> None:
        for _ in range(share):
            await ttft_ms(session, url, 4)

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(user(count // 20) for _ in range(20)))


def memory(folder: Path, requests: int) -> bool:
    output, sizes_mb = folder / "lengths.jsonl", []
    with metronome(1, 1) as server, recorder(server.url, output) as (url, process):
        for step in range(1, 11):
            asyncio.run(flood(url, requests // 10))
            sizes_mb.append(process.memory_info().rss / 1e6)
            print(f"{step * requests // 10:>9,} requests  {sizes_mb[-1]:6.1f} MB", flush=True)
    rows = output.read_bytes().count(b"\n") - 1
    print(f"{rows:,} rows of {output.stat().st_size / rows:.0f} bytes each")
    return rows == requests and sizes_mb[-1] <= MAX_MEMORY_GROWTH * sizes_mb[2]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["latency", "memory"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=100_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        is_latency = options.what == "latency"
        met = (
            latency(Path(scratch), options.rounds) if is_latency else memory(Path(scratch), options.requests)
        )
    sys.exit(0 if met else "The target is missed.")
