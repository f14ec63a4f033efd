import asyncio
import http.client
import json
import threading
from contextlib import ExitStack

import pytest
from yarl import URL

from llmbench.config.workload import TraceConfig
from llmbench.recorder.journal import Journal
from llmbench.recorder.proxy import serving
from llmbench.recorder.rows import RowMaker
from llmbench.workloads.build import build_plan


class Proxy:
    """The recorder, on an event loop in a thread of this process."""

    def __init__(self, upstream, path, text):
        self.path, self.journal = path, Journal(path, RowMaker(text))
        self._ready, self._stop = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve(upstream)))
        self._thread.start()
        assert self._ready.wait(30)

    async def _serve(self, upstream):
        async with serving(URL(upstream), self.journal, "127.0.0.1", 0) as self.url:
            self._ready.set()
            await asyncio.to_thread(self._stop.wait)
        self.journal.close()

    def stop(self):
        self._stop.set()
        self._thread.join()

    def open(self, body, path="/v1/chat/completions", headers=None, method="POST"):
        """Sends a request, and returns its connection."""
        connection = http.client.HTTPConnection(self.url.host, self.url.port, timeout=30)
        connection.request(
            method, path, body if isinstance(body, bytes | None) else json.dumps(body), headers or {}
        )
        return connection

    def send(self, *request, **more):
        connection = self.open(*request, **more)
        reply = connection.getresponse()
        reply.body = reply.read()
        connection.close()
        return reply

    def rows(self):
        self.stop()
        return [json.loads(line) for line in self.path.read_text().splitlines()[1:]]

    def plan(self, **values):
        self.stop()
        return build_plan(TraceConfig(path=str(self.path), **values), 0)


@pytest.fixture
def record(tmp_path):
    with ExitStack() as stack:

        def start(upstream, *, text=False, path=None):
            proxy = Proxy(getattr(upstream, "url", upstream), path or tmp_path / "traffic.jsonl", text)
            stack.callback(proxy.stop)
            return proxy

        yield start
