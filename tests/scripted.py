"""An OpenAI-style server that follows a script, for known timing and faults."""

import json
import socket
import struct
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from llmbench.endpoints import endpoint_at

DONE = b"data: [DONE]\n\n"
STREAM_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"


def event(**fields):
    return b"data: " + json.dumps(fields, ensure_ascii=False).encode() + b"\n\n"


def delta(finish=None, **fields):
    return event(choices=[{"index": 0, "delta": fields, "finish_reason": finish}])


def usage(output_tokens, prompt_tokens=5, **details):
    return event(
        choices=[], usage={"prompt_tokens": prompt_tokens, "completion_tokens": output_tokens, **details}
    )


@dataclass
class Call:
    """One request, and the means to answer it."""

    number: int
    path: str
    headers: dict
    body: dict
    connection: socket.socket
    stopping: threading.Event
    arrived: float = field(default_factory=time.monotonic)
    ended: float | None = None
    head: bytes = STREAM_HEAD
    _writes: list = field(default_factory=list)
    _writing: threading.Lock = field(default_factory=threading.Lock)

    @property
    def writes(self):
        """The clock before and after each. A client can finish before the last is noted, so this waits for it."""
        with self._writing:
            return list(self._writes)

    @property
    def max_tokens(self):
        return self.body.get("max_completion_tokens") or self.body["max_tokens"]

    @property
    def prompt_tokens(self):
        prompt = self.body.get("prompt")
        return len(prompt) if isinstance(prompt, list) else len(str(prompt or self.body["messages"]).split())

    def token(self, text, finish=None):
        if "messages" in self.body:
            return delta(finish, content=text)
        return event(choices=[{"index": 0, "text": text, "finish_reason": finish}])

    def at(self, seconds):
        """Waits until that long after the request arrived."""
        self.stopping.wait(max(0, self.arrived + seconds - time.monotonic()))

    def raw(self, data):
        head, self.head = self.head, b""
        self.connection.sendall(head + data)

    def send(self, data, *, last=False):
        """The first write carries the headers, as SGLang's and llama.cpp's do."""
        before = time.monotonic()
        if last:
            self.ended = before
        with self._writing:
            self.raw((b"%x\r\n%s\r\n" % (len(data), data) if data else b"") + (b"0\r\n\r\n" if last else b""))
            self._writes.append((before, time.monotonic()))

    def refuse(self, status, body, headers=None):
        """Also for a reply that comes whole, with status 200."""
        self.head, self.ended = b"", time.monotonic()
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        extra = "".join(f"{name}: {value}\r\n" for name, value in (headers or {}).items()).encode()
        self.raw(b"HTTP/1.1 %d No\r\n%sContent-Length: %d\r\n\r\n%s" % (status, extra, len(data), data))

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def steady(ttft_s=0.0, gap_s=0.0):
    """The script of a healthy server."""

    def script(call):
        count = call.max_tokens
        for index in range(count - 1):
            call.at(ttft_s + index * gap_s)
            call.send(call.token(f" w{call.number}"))
        call.at(ttft_s + (count - 1) * gap_s)
        call.send(call.token(" end", "length") + usage(count, call.prompt_tokens) + DONE, last=True)

    return script


class Scripted(ThreadingHTTPServer):
    """A script that returns without its last write has its connection closed."""

    request_queue_size = 1024

    def __init__(self, script=None, *, tls=None, pages=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.script = script or steady()
        self.pages = {"/v1/models": {"data": [{"id": "scripted"}]}} | (pages or {})
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.calls = []
        self.lock = threading.Lock()
        self.stopping = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self.stopping.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        pass  # clients hang up on purpose here

    def shutdown_request(self, request):
        request.close()  # with no shutdown first, so that `reset` resets

    def most_at_once(self):
        return max(
            sum(other.arrived <= call.arrived < (other.ended or float("inf")) for other in self.calls)
            for call in self.calls
        )


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        page = self.server.pages.get(self.path.partition("?")[0])
        page = page() if callable(page) else page
        data = page.encode() if isinstance(page, str) else json.dumps(page).encode()
        self.send_response(404 if page is None else 200)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def do_POST(self):
        server, arrived = self.server, time.monotonic()
        data = self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.close_connection = True
        if server.stopping.is_set():
            return
        if endpoint_at(self.path) is None:
            self.send_error(404)
            return
        with server.lock:
            number = len(server.calls)
            call = Call(
                number,
                self.path,
                dict(self.headers),
                json.loads(data),
                self.connection,
                server.stopping,
                arrived,
            )
            server.calls.append(call)
        server.script(call)
        self.close_connection = call.ended is None

    def log_message(self, *_):
        pass
