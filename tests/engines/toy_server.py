"""A server around a toy language model, which really applies each setting unless it is told to ignore it.

As a script it stands in for a launched engine: toy_server.py --port PORT [anything else]
"""

import json
import random
import sys
import threading
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMON_TOKENS = range(1, 13)
END = 0


@dataclass
class Toy:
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
    # A path's status, body and headers, or a function of the handler.
    routes: dict = field(default_factory=dict)
    api_prefix: str = "/v1"
    lists_models: bool = True
    url: str = ""
    seen: list = field(default_factory=list)
    bodies: list = field(default_factory=list)
    drafts: int = 0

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
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"


class _Handler(BaseHTTPRequestHandler):
    def _answer(self):
        toy, path = self.server.toy, self.path.partition("?")[0]
        toy.seen.append((self.path, dict(self.headers)))
        sent = self.sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        generates = path.removeprefix(toy.api_prefix) in ("/completions", "/chat/completions")
        is_api = generates and path.startswith(toy.api_prefix)
        route = toy.routes.get(path) or (toy.post(json.loads(sent)) if is_api else toy.get(path))
        if callable(route) and not (route := route(self)):
            return
        status, body, *headers = route
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = _answer

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    def handle_error(self, *_):
        if not isinstance(sys.exception(), OSError):  # clients hang up on purpose
            raise


@contextmanager
def serving(toy, port=0, tls=None):
    with _Server(("127.0.0.1", port), _Handler) as server:
        server.toy = toy
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        toy.url = f"http{'s' if tls else ''}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.002,), daemon=True).start()
        try:
            yield toy
        finally:
            server.shutdown()


if __name__ == "__main__":
    with serving(Toy(speculates=True, ignores=tuple(sys.argv)), int(sys.argv[sys.argv.index("--port") + 1])):
        print("listening")
        threading.Event().wait()
