"""The tests' OpenAI-style server.

`Scripted` answers each request by a script, for known timing and faults. `Toy` is the same server around a toy language
model, which really applies each setting unless it is told to ignore it. Run as a program, a toy stands in for a
launched engine: scripted.py --port PORT [anything else]
"""

import json
import random
import socket
import ssl
import struct
import sys
import threading
import time
from collections import Counter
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
    """A script that returns without its last write has its connection closed.

    `pages` answers GET requests by path, with text, JSON, a status and a body, or a function that gives one of these.
    """

    request_queue_size = 1024

    def __init__(self, script=None, *, tls=None, pages=None, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.script = script or steady()
        self.pages = {"/v1/models": {"data": [{"id": "scripted"}]}} | (pages or {})
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.calls = []
        self.lock = threading.Lock()
        self.stopping = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self.stopping.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        pass  # clients hang up on purpose here

    def answer(self, request):
        """Returns a status, a body and headers, or None if the reply has been written."""
        if request.command == "GET":
            page = self.pages.get(request.route)
            page = page() if callable(page) else page
            return page if isinstance(page, tuple) else (404 if page is None else 200, page)
        if self.stopping.is_set():
            return None
        if endpoint_at(request.path) is None:
            return 404, {"detail": "Not Found"}
        headers, body = dict(request.headers), json.loads(request.sent)
        with self.lock:
            call = Call(
                len(self.calls),
                request.path,
                headers,
                body,
                request.connection,
                self.stopping,
                request.arrived,
            )
            self.calls.append(call)
        self.script(call)
        request.close_connection = call.ended is None
        return None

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

    def _answer(self):
        self.arrived, self.route = time.monotonic(), self.path.partition("?")[0]
        self.sent = self.rfile.read(int(self.headers["Content-Length"] or 0))
        asks_to_close, self.close_connection = self.close_connection, True
        if not (reply := self.server.answer(self)):
            return
        status, body, *headers = reply
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        for header in [("Content-Length", str(len(data))), *headers]:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(data)
        self.close_connection = asks_to_close or self.server.stopping.is_set()

    do_GET = do_POST = _answer

    def log_message(self, *_):
        pass


COMMON_TOKENS = range(1, 13)
END = 0


@dataclass(eq=False)
class Toy(Scripted):
    owner: str = "vllm"
    root: str = "org/toy"
    adapters: tuple = ()
    ignores: tuple = ()
    refuses: tuple = ()
    refusal_status: int = 400  # 200 puts the refusal in an event
    margin: float = 1.0  # how far the best token leads the rest, at most
    noise: float = 0  # the share of replies that differ from the usual one
    takes_turns: int = 1  # as this many unlike replicas do behind a load balancer
    seed: int = 0
    fails_every: int = 0
    bias_entries_read: int | None = None
    checks_names: bool = True
    speculates: bool = False
    # A path's status, body and headers, or a function of the request that gives them.
    routes: dict = field(default_factory=dict)
    api_prefix: str = "/v1"
    lists_models: bool = True
    tls: ssl.SSLContext | None = None
    port: int = 0
    seen: list = field(default_factory=list)
    bodies: list = field(default_factory=list)
    drafts: int = 0

    def __post_init__(self):
        super().__init__(tls=self.tls, port=self.port)

    def handle_error(self, *_):
        if not isinstance(sys.exception(), OSError):
            raise

    def answer(self, request):
        if self.stopping.is_set():
            return None
        self.seen.append((request.path, dict(request.headers)))
        generates = request.route in (f"{self.api_prefix}/completions", f"{self.api_prefix}/chat/completions")
        route = self.routes.get(request.route) or (
            self.post(json.loads(request.sent)) if generates else self.get(request.route)
        )
        return route(request) if callable(route) else route

    def get(self, path):
        if path == f"{self.api_prefix}/models" and self.lists_models:
            base = {"id": "toy", "root": self.root, "owned_by": self.owner, "max_model_len": 512}
            adapters = [{"id": name, "parent": "toy", "owned_by": self.owner} for name in self.adapters]
            return 200, {"data": [base, *adapters]}
        if path == "/metrics" and self.speculates:
            counts = {"drafts": self.drafts, "draft_tokens": 3 * self.drafts, "accepted_tokens": self.drafts}
            return 200, "".join(f"vllm:spec_decode_num_{name}_total {n}\n" for name, n in counts.items())
        return (200, "") if path in ("/health", "/ready") else (404, {"detail": "Not Found"})

    def post(self, body):
        if not body:
            return 400, {"error": {"message": "the body has no prompt"}}
        self.bodies.append(body)
        if self.fails_every and len(self.bodies) % self.fails_every == 0:
            return 503, {"error": {"message": "overloaded"}}
        if self.checks_names and body["model"] not in ("toy", *self.adapters):
            return 404, {"error": {"message": f"no model {body['model']}"}}
        if refused := [name for name in self.refuses if body.get(name, 0) != (name == "repetition_penalty")]:
            error = {"error": {"message": f"{refused[0]} is not supported here"}}
            return self.refusal_status, _events([error]) if self.refusal_status == 200 else error
        body = {name: value for name, value in body.items() if name not in self.ignores}
        prompt = (body.get("prompt") or body["messages"][0]["content"]).split()
        prompt = prompt[-body.get("truncate_prompt_tokens", 0) :]
        output, finish_reason = self._generate(prompt, body)
        self.drafts += "speculation" not in self.ignores
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(output)}
        chunks = [{"choices": [{"text": f" w{token}"}]} for token in output]
        if "tools" in body:
            usage["prompt_tokens"] += 30
        if body.get("tool_choice", "auto") != "auto" and "tools" in body:
            call = {"index": 0, "id": "a", "function": {"name": "look_up", "arguments": "{}"}}
            chunks, finish_reason = [{"choices": [{"delta": {"tool_calls": [call]}}]}], "tool_calls"
        elif "response_format" in body:
            chunks, finish_reason = [{"choices": [{"text": '{"n": 1}'}]}], "stop"
        return 200, _events([*chunks, {"choices": [{"finish_reason": finish_reason}], "usage": usage}])

    def _generate(self, prompt, body):
        output = []
        bias = list(body.get("logit_bias", {}).items())[: self.bias_entries_read]
        is_unusual = random.Random(f"{self.seed} {len(self.bodies)}").random() < self.noise
        mood = (is_unusual and (self.noise < 1 or len(self.bodies)), len(self.bodies) % self.takes_turns)
        for step in range(body.get("max_tokens") or body["max_completion_tokens"]):
            context = (prompt, step, body.get("model", "toy"), body.get("vllm_xargs"))
            draw = random.Random(repr((context, mood)))
            logits = Counter({token: 5 + draw.random() for token in COMMON_TOKENS})
            logits[draw.choice(COMMON_TOKENS)] += self.margin * draw.uniform(0.5, 1)
            if {"word.", "blue?"} & {*prompt} and step >= max(
                2 + 9 * (mood[0] is True), body.get("min_tokens", 0)
            ):
                logits[END] = 50
            logits.update({int(token): value for token, value in bias})
            for token, count in Counter(output).items():
                logits[token] /= body.get("repetition_penalty", 1)
                logits[token] -= count * body.get("frequency_penalty", 0) + body.get("presence_penalty", 0)
            output.append(logits.most_common(1)[0][0])
            if output[-1] == END and not body.get("ignore_eos"):
                return output, "stop"
        return output, "length"


def _events(events):
    return (b"".join(event(**each) for each in events) + DONE).decode()


if __name__ == "__main__":
    with Toy(speculates=True, ignores=tuple(sys.argv), port=int(sys.argv[sys.argv.index("--port") + 1])):
        print("listening")
        threading.Event().wait()
