"""The HTTP API. The main thread steps the engine, and a second thread runs the event loop."""

import asyncio
import gc
import logging
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from importlib.metadata import distributions
from typing import NoReturn

import msgspec
import torch
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from llmbench.embedded.detokenizer import spell
from llmbench.embedded.engine import Engine
from llmbench.embedded.metrics import Metrics
from llmbench.embedded.options import Options
from llmbench.embedded.processors import import_processor
from llmbench.embedded.protocol import Body, Message, RequestError, RequestReader, decode_body
from llmbench.embedded.replies import Reply, error_body
from llmbench.embedded.sequence import Sequence, Update
from llmbench.embedded.startup import load_engine, warm_up

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 32 * 2**20


def serve(options: Options, name: str, processor_paths: list[str], sock: socket.socket) -> NoReturn:
    processors = tuple(import_processor(path) for path in processor_paths)
    engine = load_engine(options)
    warm_up(engine)
    reader = RequestReader(
        name, tuple(options.adapters), engine.tokenizer, engine.vocab_size, engine.max_model_len, processors
    )
    with suppress(RequestError):  # a chat template is compiled on first use
        reader.prompt(Body(messages=[Message("user", "Hello")]), chat=True)
    server = Server(engine, reader, options)
    gc.collect()
    gc.freeze()  # a full collection over torch and transformers would stall a step
    server.listen(sock)
    log.info(
        "Serving %s on http://127.0.0.1:%d (%s, %s, context of %d tokens, KV cache of up to %d)",
        *(name, sock.getsockname()[1], engine.model.device, engine.model.dtype),
        *(engine.max_model_len, engine.scheduler.cache_tokens),
    )
    server.run_engine()


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except RequestError as error:
        return web.json_response(error_body(str(error), error.status, error.param), status=error.status)
    except web.HTTPClientError as error:
        return web.json_response(error_body(error.text or error.reason, error.status), status=error.status)


class Server:
    def __init__(self, engine: Engine, reader: RequestReader, options: Options) -> None:
        self._engine, self._reader, self._options = engine, reader, options
        self._metrics = Metrics(engine, reader.name)
        self._threads = torch.get_num_threads()
        self._spell = cache(partial(spell, engine.tokenizer.backend_tokenizer))
        self._started = int(time.time())
        self._loop = asyncio.new_event_loop()
        self._arrived = threading.Event()
        self._listeners: dict[Sequence, asyncio.Queue[Update]] = {}
        # Tokenizing must not hold up the streams. One thread keeps requests in their order.
        self._tokenizing = ThreadPoolExecutor(1)

    def listen(self, sock: socket.socket) -> None:
        app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[_errors_as_json])
        app.router.add_get("/health", self._health)
        app.router.add_get("/version", self._version)
        app.router.add_get("/metrics", self._prometheus)
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/tokenize", self._tokenize)
        app.router.add_post("/v1/completions", self._complete)
        app.router.add_post("/v1/chat/completions", self._complete)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
        self._loop.run_until_complete(runner.setup())
        self._loop.run_until_complete(web.SockSite(runner, sock, backlog=4096).start())
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def run_engine(self) -> NoReturn:
        while True:
            self._arrived.wait()
            self._arrived.clear()
            while self._engine.busy:
                updates = self._engine.step()
                for seq, update in updates:
                    self._metrics.record(seq, update)
                self._loop.call_soon_threadsafe(self._deliver, updates)

    def _deliver(self, updates: list[tuple[Sequence, Update]]) -> None:
        for seq, update in updates:
            if seq in self._listeners:
                self._listeners[seq].put_nowait(update)

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response()

    async def _version(self, _: web.Request) -> web.Response:
        model = self._engine.model
        version = next((installed.version for installed in distributions(name="llmbench")), "unknown")
        dtype = str(model.dtype).removeprefix("torch.")
        about = {"version": version, "device": model.device.type, "dtype": dtype}
        return web.json_response(about | {"max_batch": self._options.max_batch, "threads": self._threads})

    async def _prometheus(self, _: web.Request) -> web.Response:
        text = generate_latest(self._metrics.registry)
        return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _models(self, _: web.Request) -> web.Response:
        name = self._reader.name
        card = {"object": "model", "created": self._started, "owned_by": "llmbench"}
        base = {"id": name, "root": self._options.model, "parent": None}
        cards = [card | base | {"max_model_len": self._reader.max_model_len}]
        for adapter, source in self._options.adapters.items():
            cards.append(card | {"id": adapter, "root": source, "parent": name, "max_model_len": None})
        return web.json_response({"object": "list", "data": cards})

    async def _tokenize(self, request: web.Request) -> web.Response:
        body = decode_body(await request.read())
        self._reader.adapter(body)
        read = partial(self._reader.prompt, body, chat=body.messages is not None)
        tokens = await self._loop.run_in_executor(self._tokenizing, read)
        return web.json_response(
            {"count": len(tokens), "max_model_len": self._reader.max_model_len, "tokens": tokens}
        )

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        chat = request.path == "/v1/chat/completions"
        body = decode_body(await request.read())
        seq = await self._loop.run_in_executor(self._tokenizing, self._reader.sequence, body, chat)
        model = seq.adapter or self._reader.name
        reply = Reply(body, seq, model, chat, self._engine.drafter.num_tokens, self._spell)
        updates = self._listeners[seq] = asyncio.Queue[Update]()
        self._engine.add(seq)
        self._arrived.set()
        try:
            return await (_stream(request, reply, updates) if body.stream else _gather(reply, updates))
        finally:  # a disconnect cancels this handler
            seq.cancelled = True
            del self._listeners[seq]


async def _gather(reply: Reply, updates: asyncio.Queue[Update]) -> web.Response:
    while True:
        update = await updates.get()
        if update.error:
            raise RequestError(update.error, status=500)
        reply.add(update)
        if update.finish_reason:
            return web.json_response(reply.whole())


async def _stream(request: web.Request, reply: Reply, updates: asyncio.Queue[Update]) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
    with suppress(ConnectionError):
        await response.prepare(request)
        while True:
            update = await updates.get()
            events = [error_body(update.error, 500)] if update.error else reply.events(update)
            data = b"".join(b"data: %b\n\n" % msgspec.json.encode(event) for event in events)
            if update.finish_reason or update.error:
                await response.write_eof(data + b"data: [DONE]\n\n")
                break
            await response.write(data)
    return response
