"""A model of continuous batching, whose capacity can be known: in simulated time, or over HTTP on loopback.

    records = open_loop(Model(slots=8), rate=5, duration_s=600)      # simulated, in milliseconds of CPU
    with Queueing(Model(slots=8)) as server: ...                     # server.url speaks vLLM's dialect
    python -m tests.queueing --port 8000 --slots 8 --wander 0.1      # a process of its own, which prints its URL

Each step admits waiting requests while slots and the KV cache have room, computes their prompts, and gives every
running request one token.
"""

import argparse
import asyncio
import heapq
import itertools
import json
import math
import random
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields

from aiohttp import web

from llmbench.core.records import Record, Sample

CACHE_BLOCK = 16
WANDER_TICK_S = 0.1


@dataclass(frozen=True)
class Model:
    """With the defaults, a request of 64 prompt and 16 output tokens takes 0.8 to 1 s."""

    slots: int = 8
    step_s: float = 0.05
    per_sequence_s: float = 0.001  # added to a step for each running request
    prefill_s: float = 0.0001  # for each prompt token that is not cached
    context_s: float = 0.0  # added to a step for each token that the running requests hold
    knee: int = (
        0  # up to this many requests share a step for nothing, and `per_sequence_s` counts beyond them
    )
    prefills_first: bool = False  # a step that computes prompts gives the other requests no token
    jitter: float = 0.0  # the standard deviation of the logarithm of each step's length
    penalty_cost: float = 0.0  # 0.08: a step is 8% longer while any request in it has a frequency_penalty
    kv_tokens: int = 0  # when the running requests outgrow it, the newest is preempted. 0: no limit
    prefix_cache: bool = False
    wander: float = 0.0  # the standard deviation of log speed, an Ornstein-Uhlenbeck process
    wander_s: float = 20.0  # its correlation time
    seed: int = 0


@dataclass(eq=False)
class Request:
    prompt_tokens: int = 64
    output_tokens: int = 16
    penalty: bool = False
    prompt: tuple = ()  # its tokens, which only the prefix cache needs
    salt: str | None = None
    labels: dict = field(default_factory=dict)  # further fields of its Record, such as `category`
    arrived_s: float = 0.0
    cached_tokens: int = 0
    token_s: list = field(default_factory=list)


class Batcher:
    """The scheduler. It has no clock of its own. Batchers with equal seeds share one wandering speed."""

    def __init__(self, model):
        self.model, self.waiting, self.running = model, deque(), []
        self.preemptions = self.cache_hits = self.cache_queries = 0
        self._cache = set()
        self._random, self._jitter = random.Random(model.seed), random.Random(f"jitter {model.seed}")
        self._log_speeds = [self._random.gauss(0, model.wander)]

    def speed(self, now_s):
        model, path, tick = self.model, self._log_speeds, int(now_s / WANDER_TICK_S)
        if not model.wander:
            return 1.0
        kept = math.exp(-WANDER_TICK_S / model.wander_s)
        while len(path) <= tick:
            path.append(kept * path[-1] + self._random.gauss(0, model.wander * math.sqrt(1 - kept**2)))
        return math.exp(path[tick])

    def step(self, now_s):
        """Returns when the step ends, and the requests that get a token then."""
        model, computed = self.model, 0
        while model.kv_tokens and len(self.running) > 1 and self._held_tokens() > model.kv_tokens:
            self.waiting.appendleft(self.running.pop())
            self.preemptions += 1
        earlier = len(self.running)
        while self.waiting and len(self.running) < model.slots and self._fits(self.waiting[0]):
            self.running.append(self.waiting.popleft())
            computed += self._prefill(self.running[-1])
        batch = (model.prefills_first and self.running[earlier:]) or self.running
        took_s = model.step_s + model.per_sequence_s * max(len(batch) - model.knee, 0)
        took_s += model.prefill_s * computed
        if model.context_s:
            took_s += model.context_s * sum(each.prompt_tokens + len(each.token_s) for each in batch)
        if model.jitter:
            took_s *= self._jitter.lognormvariate(0, model.jitter)
        if model.penalty_cost and any(each.penalty for each in batch):
            took_s *= 1 + model.penalty_cost
        end_s = now_s + took_s / self.speed(now_s)
        for each in batch:
            each.token_s.append(end_s)
        self.running = [each for each in self.running if len(each.token_s) < each.output_tokens]
        return end_s, batch

    def abort(self, request):
        for place in (self.running, self.waiting):
            if request in place:
                place.remove(request)

    def gauges(self):
        """Under the names of a `Sample`."""
        room = self.model.kv_tokens or 4096 * self.model.slots
        return {
            "running": len(self.running),
            "queued": len(self.waiting),
            "kv_cache_usage": min(self._held_tokens() / room, 1.0),
            "preemptions": self.preemptions,
            "prefix_cache_hits": self.cache_hits,
            "prefix_cache_queries": self.cache_queries,
        }

    def _held_tokens(self):
        return sum(each.prompt_tokens + len(each.token_s) + 1 for each in self.running)

    def _fits(self, request):
        if not (self.model.kv_tokens and self.running):
            return True
        return self._held_tokens() + request.prompt_tokens + len(request.token_s) < self.model.kv_tokens

    def _prefill(self, request):
        """Returns how many tokens it computes. A preempted request computes all of its own again."""
        if request.token_s:
            return request.prompt_tokens + len(request.token_s)
        if self.model.prefix_cache:
            key = request.salt
            for end in range(CACHE_BLOCK, len(request.prompt), CACHE_BLOCK):
                key = hash((key, request.prompt[end - CACHE_BLOCK : end]))
                request.cached_tokens = end if key in self._cache else request.cached_tokens
                self._cache.add(key)
            self.cache_hits += request.cached_tokens
            self.cache_queries += request.prompt_tokens
        return request.prompt_tokens - request.cached_tokens


class Simulation:
    """A server in simulated time. Its clock, speed and cache carry on from one run to the next.

    A run yields each `Record` as it ends, with times from the run's own start, and fills `samples`.
    It stops sending once `may_send(time)` is false. Closing the generator drops what is in flight.
    With `is_remote`, a user's next request misses the step that begins as the last one ends, as it does over HTTP.
    """

    def __init__(self, model, sample_every_s=math.inf, is_remote=False):
        self.is_remote = is_remote
        self.batcher, self.now_s, self.sample_every_s = Batcher(model), 0.0, sample_every_s
        self.samples, self.may_send = [], lambda at_s: True

    def open_loop(self, arrivals: Iterable[tuple[float, Request]]) -> Iterator[Record]:
        """`arrivals` are in order of time, and may be endless."""
        return self._run(iter(arrivals), lambda _: None)

    def closed_loop(self, concurrency, requests: Iterable[Request], duration_s=math.inf) -> Iterator[Record]:
        requests = iter(requests)
        first = [(0.0, each) for each in itertools.islice(requests, concurrency)]
        return self._run(iter(first), lambda at_s: next(requests, None) if at_s < duration_s else None)

    def _run(self, arrivals, successor):
        batcher, origin_s, numbers = self.batcher, self.now_s, itertools.count()
        self.samples, sample_s = [], 0.0 if self.sample_every_s < math.inf else math.inf
        due, on_the_way = next(arrivals, None), []
        try:
            while due or batcher.running or batcher.waiting:
                if not (batcher.running or batcher.waiting):
                    if not self.may_send(due[0]):
                        return
                    self.now_s = max(self.now_s, origin_s + due[0])
                while sample_s <= self.now_s - origin_s:
                    self.samples.append(Sample(sample_s, batcher.gauges()))
                    sample_s += self.sample_every_s
                while due and origin_s + due[0] <= self.now_s and (due := self.may_send(due[0]) and due):
                    due[1].arrived_s = origin_s + due[0]
                    batcher.waiting.append(due[1])
                    due = next(arrivals, None)
                self.now_s, batch = batcher.step(self.now_s)
                batcher.waiting.extend(on_the_way)
                on_the_way.clear()
                for request in batch:
                    if len(request.token_s) == request.output_tokens:
                        yield _record(next(numbers), request, origin_s)
                        if self.may_send(at_s := self.now_s - origin_s) and (following := successor(at_s)):
                            following.arrived_s = self.now_s
                            on_the_way.append(following)
                if not (self.is_remote and (batcher.running or batcher.waiting)):
                    batcher.waiting.extend(on_the_way)
                    on_the_way.clear()
        finally:
            batcher.running, batcher.waiting = [], deque()


def _record(number, request, origin_s):
    at_s, chunk_ms = (
        request.arrived_s - origin_s,
        [1000 * (each - request.arrived_s) for each in request.token_s],
    )
    return Record(
        id=f"{number}/0",
        status="ok",
        http_status=200,
        conversation=str(number),
        scheduled_s=at_s,
        ready_s=at_s,
        started_s=at_s,
        sent_s=at_s,
        ended_s=request.token_s[-1] - origin_s,
        ttft_ms=chunk_ms[0],
        e2el_ms=chunk_ms[-1],
        prompt_tokens=request.prompt_tokens,
        output_tokens=request.output_tokens,
        cached_tokens=request.cached_tokens,
        token_source="usage",
        finish_reason="length",
        chunk_ms=chunk_ms,
        **request.labels,
    )


def requests(input_len=64, output_len=16, seed=0, **options) -> Iterator[Request]:
    """Endless. A length is a count or (low, high). `options` are further fields of each `Request`."""
    draws = random.Random(f"lengths {seed}")
    while True:
        lengths = (
            each if isinstance(each, int) else draws.randint(*each) for each in (input_len, output_len)
        )
        yield Request(*lengths, **options)


def poisson(rate, duration_s=math.inf, seed=0, start_s=0.0, **options) -> Iterator[tuple[float, Request]]:
    """Arrivals for `Simulation.open_loop`. `merged` joins several of them into stages or tenants."""
    draws, at_s = random.Random(f"arrivals {seed}"), start_s
    for request in requests(seed=seed, **options):
        if at_s >= start_s + duration_s:
            return
        yield at_s, request
        at_s += draws.expovariate(rate)


def merged(*arrivals):
    return heapq.merge(*arrivals, key=lambda each: each[0])


def open_loop(model, rate, duration_s, **options) -> list[Record]:
    return list(Simulation(model).open_loop(poisson(rate, duration_s, **options)))


def closed_loop(model, concurrency, duration_s, **options) -> list[Record]:
    return list(Simulation(model).closed_loop(concurrency, requests(**options), duration_s))


METRICS = {
    "running": "num_requests_running",
    "queued": "num_requests_waiting",
    "kv_cache_usage": "kv_cache_usage_perc",
    "preemptions": "num_preemptions_total",
    "prefix_cache_hits": "prefix_cache_hits_total",
    "prefix_cache_queries": "prefix_cache_queries_total",
}


class Queueing:
    """The model over HTTP, on a thread of its own. Attach with engine=vllm. A disconnect aborts the request.

    `bodies` holds every request's body. `batcher.model` may be replaced while it runs.
    """

    def __init__(self, model=None, *, port=0, metrics=True):
        self.batcher, self.bodies = Batcher(model or Model()), []
        self._origin_s, self._streams, self._stepping = time.monotonic(), {}, None
        app = web.Application(client_max_size=1 << 28)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/health", self._models)
        app.router.add_post("/v1/completions", self._complete)
        app.router.add_post("/v1/chat/completions", self._complete)
        if metrics:
            app.router.add_get("/metrics", self._metrics)
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.05)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._call(self._runner.setup())
        self._call(web.TCPSite(self._runner, "127.0.0.1", port, backlog=4096).start())
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._call(self._close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _call(self, coroutine):
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _close(self):
        await self._runner.cleanup()
        if self._stepping:
            self._stepping.cancel()
            await asyncio.wait([self._stepping])

    async def _models(self, _):
        return web.json_response({"data": [{"id": "queueing", "owned_by": "vllm"}]})

    async def _metrics(self, _):
        gauges = self.batcher.gauges()
        return web.Response(text="".join(f"vllm:{name} {gauges[key]}\n" for key, name in METRICS.items()))

    async def _step_while_busy(self):
        """Each step starts when the last one was due to end, so that a late wake-up does not slow the model."""
        now_s = time.monotonic() - self._origin_s
        while self.batcher.running or self.batcher.waiting:
            now_s, batch = self.batcher.step(now_s)
            batch = list(batch)
            await asyncio.sleep(self._origin_s + now_s - time.monotonic())
            for request in batch:
                if stream := self._streams.get(request):
                    stream.release()
            now_s = max(now_s, time.monotonic() - self._origin_s - 0.02)  # but a stall is not made up for
        self._stepping = None

    async def _complete(self, http):
        body = await http.json()
        self.bodies.append(body)
        request, is_chat = _request_of(body), "messages" in body
        tokens = self._streams[request] = asyncio.Semaphore(0)
        self.batcher.waiting.append(request)
        self._stepping = self._stepping or asyncio.create_task(self._step_while_busy())
        word = " penalised" if request.penalty and body["frequency_penalty"] > 0 else " word"
        try:
            if not body.get("stream"):
                for _ in range(request.output_tokens):
                    await tokens.acquire()
                choice = _choice(word * request.output_tokens, "message" if is_chat else None, "length")
                return web.json_response({"choices": [choice], "usage": _usage(request)})
            response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            await response.prepare(http)
            holder = "delta" if is_chat else None
            token = _event(choices=[_choice(word, holder, None)])
            for _ in range(request.output_tokens - 1):
                await tokens.acquire()
                await response.write(token)
            await tokens.acquire()
            last = _event(choices=[_choice(word, holder, "length")]) + _event(
                choices=[], usage=_usage(request)
            )
            await response.write_eof(last + b"data: [DONE]\n\n")
            return response
        except ConnectionError:
            return web.Response(status=499)
        finally:
            del self._streams[request]
            self.batcher.abort(request)


def _request_of(body):
    """A word of text is a token."""
    prompt = body.get("prompt") or " ".join(str(each.get("content")) for each in body["messages"])
    prompt = tuple(prompt.split() if isinstance(prompt, str) else prompt)
    output_tokens = body.get("max_completion_tokens") or body.get("max_tokens") or 16
    return Request(
        len(prompt), output_tokens, bool(body.get("frequency_penalty")), prompt, body.get("cache_salt")
    )


def _choice(text, holder, finish):
    return {"index": 0, "finish_reason": finish} | ({holder: {"content": text}} if holder else {"text": text})


def _usage(request):
    return {
        "prompt_tokens": request.prompt_tokens,
        "completion_tokens": request.output_tokens,
        "prompt_tokens_details": {"cached_tokens": request.cached_tokens},
    }


def _event(**values):
    return b"data: " + json.dumps(values).encode() + b"\n\n"


def main():
    parser = argparse.ArgumentParser(description="Serves the model on loopback until it is stopped.")
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--no-metrics", action="store_true")
    for each in fields(Model):
        kind = {"action": "store_true"} if each.type is bool else {"type": each.type, "default": each.default}
        parser.add_argument("--" + each.name.replace("_", "-"), **kind)
    options = vars(parser.parse_known_args()[0])  # as a launched engine it is given vLLM's flags
    port, metrics = options.pop("port"), not options.pop("no_metrics")
    with Queueing(Model(**options), port=port, metrics=metrics) as server:
        server.bodies = deque(maxlen=0)
        print(server.url, flush=True)
        threading.Event().wait()


if __name__ == "__main__":
    main()
