"""Runs the recording proxy until it is told to stop."""

import asyncio
import shlex
import signal
import ssl
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
from aiohttp import web
from yarl import URL

from llmbench.core.errors import UserError
from llmbench.core.redaction import mask_config
from llmbench.recorder.journal import TOO_LARGE, UNREADABLE, Journal
from llmbench.recorder.relay import Relay
from llmbench.recorder.rows import RowMaker

CONNECT_TIMEOUT_S = 30
IDLE_UPSTREAM_S = 2  # vLLM and llama.cpp close an idle connection after 5 s, and we must do so first
DRAIN_S = 30
MAX_HEADER_BYTES = 1 << 16
THREAD_SWITCH_S = 0.0005


def record(
    upstream: str,
    output: Path,
    *,
    port: int,
    host: str = "127.0.0.1",
    text: bool = False,
    ca_file: Path | None = None,
) -> int:
    """Records until SIGINT or SIGTERM. The exit status is 1 if rows could not be written, and otherwise 0."""
    address, tls = _checked_upstream(upstream), _tls_context(ca_file)
    journal = Journal(output, RowMaker(text))
    switch_s = sys.getswitchinterval()
    sys.setswitchinterval(THREAD_SWITCH_S)  # or a long row would pause every stream for 5 ms at a time
    try:
        asyncio.run(_serve_until_stopped(address, journal, host, port, tls, text))
    finally:
        sys.setswitchinterval(switch_s)
        journal.close()
    print(f"Recorded {journal.written:,} requests in {output}.")
    for reason, count in journal.lost.items():
        print(f"{count:,} more were passed on but not recorded: {reason}.")
    if journal.written:
        print(f"Replay them with: llmbench workload=trace {shlex.quote(f'workload.path={output}')}")
    return 1 if journal.lost.keys() - {UNREADABLE, TOO_LARGE} else 0


@asynccontextmanager
async def serving(
    upstream: URL, journal: Journal, host: str, port: int, tls: ssl.SSLContext | bool = True
) -> AsyncIterator[URL]:
    """Yields the proxy's own address. On leaving, it waits for the replies that are in flight."""
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_UPSTREAM_S, ssl=tls),
        timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_S),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        auto_decompress=False,
        max_field_size=MAX_HEADER_BYTES,
    ) as session:
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", Relay(upstream, session, journal.save).handle)
        runner = web.AppRunner(
            app,
            access_log=None,
            handler_cancellation=True,
            shutdown_timeout=DRAIN_S / 2,  # aiohttp waits this long twice
            auto_decompress=False,
            max_field_size=MAX_HEADER_BYTES,
        )
        await runner.setup()
        try:
            try:
                await web.TCPSite(runner, host, port, backlog=4096).start()
            except (OSError, OverflowError) as error:
                raise UserError(f"Cannot listen on {host}, port {port}: {error}") from None
            yield URL.build(scheme="http", host=host, port=runner.addresses[0][1])
        finally:
            await runner.cleanup()


async def _serve_until_stopped(
    upstream: URL, journal: Journal, host: str, port: int, tls: ssl.SSLContext, text: bool
) -> None:
    loop, stopped = asyncio.get_running_loop(), asyncio.Event()

    def stop() -> None:
        if stopped.is_set():  # a second signal cuts the replies that are still in flight
            for task in asyncio.all_tasks() - {main}:
                task.cancel()
        stopped.set()

    main = asyncio.current_task()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop)
    async with serving(upstream, journal, host, port, tls) as address:
        kept = "with their text" if text else "without their text"
        shown = mask_config(str(upstream), ("url",))
        print(f"Listening on {address} and passing requests on to {shown}.", flush=True)
        print(f"Recording them in {journal.path}, {kept}. Ctrl-C stops.", flush=True)
        await stopped.wait()


def _checked_upstream(upstream: str) -> URL:
    try:
        address = URL(upstream)
    except ValueError:
        address = URL()
    if address.scheme not in ("http", "https") or not address.host:
        raise UserError("--upstream must be a URL such as http://localhost:8000")
    if address.user or address.password or address.query_string:
        raise UserError(
            "--upstream takes no credentials and no query. The proxy passes on those that each client sends"
        )
    return address


def _tls_context(ca_file: Path | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise UserError(f"Cannot read the certificates in {ca_file}: {error.strerror or error}") from None
