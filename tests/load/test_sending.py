"""What reaches a real server, and on which connection."""

import gc
import itertools
import resource
import select
import socket
import socketserver
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from llmbench.core.plan import Conversation, Stage, Turn
from llmbench.load import http, lookahead
from llmbench.load.event_loop import EventLoop
from llmbench.load.sockets import SocketFactory
from tests.load.support import Load, mix_of, plan_of, singles
from tests.scripted import DONE, STREAM_HEAD, delta, steady

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's TCP state")
ANSWER = delta("stop", content="a") + DONE
WHOLE_REPLY = STREAM_HEAD + b"%x\r\n%s\r\n0\r\n\r\n" % (len(ANSWER), ANSWER)


class RawServer(socketserver.ThreadingTCPServer):
    """Runs `handle(server, connection, number)` on a thread for each connection."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, handle):
        super().__init__(("127.0.0.1", 0), None)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.requests = []
        self._handle, self._numbers = handle, itertools.count()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def finish_request(self, request, client_address):
        with request:
            self._handle(self, request, next(self._numbers))

    def answer(self, connection):
        """Returns False if the client has closed the connection."""
        data = b""
        while not data.endswith(b"}"):
            if not (part := connection.recv(65536)):
                return False
            data += part
        self.requests.append(data)
        connection.sendall(WHOLE_REPLY)
        return True


@pytest.mark.slow
def test_no_request_leaves_early_and_the_server_sees_them_all_at_once(serve):
    all_here = threading.Barrier(120)  # more than the 100 connections that aiohttp allows by default
    server = serve(lambda call: (all_here.wait(30), steady()(call)))
    load = Load(server, singles(120, every_s=0.002))
    assert load.statuses == ["ok"] * 120
    for call in server.calls:
        record = load.by_id[call.body["user"]]
        assert call.arrived >= load.origin + record.scheduled_s
        assert record.sent_s >= record.started_s >= record.ready_s == record.scheduled_s


@pytest.mark.slow
def test_the_connection_is_open_before_the_deadline_and_silent_until_then(monkeypatch):
    monkeypatch.setattr(http, "LEAD_S", 0.7)
    moments = []

    def handle(server, connection, _):
        moments.append(time.monotonic())
        connection.recv(1, socket.MSG_PEEK)
        moments.append(time.monotonic())
        server.answer(connection)

    with RawServer(handle) as server:
        load = Load(server, singles(1, every_s=0))
    assert moments[0] < load.origin <= moments[1]
    assert load.only.started_s == load.only.sent_s


def test_a_write_goes_before_work_that_was_queued_earlier(monkeypatch):
    monkeypatch.setattr("llmbench.load.event_loop.KEEP_CLEAR_S", 1)
    loop, order = EventLoop(), []
    deadline_s = time.monotonic() + 0.02
    loop.call_soon(order.append, "queued")
    loop.write_at(deadline_s, lambda: order.append(time.monotonic() >= deadline_s))
    loop.call_soon(loop.stop)
    loop.run_forever()
    loop.close()
    assert order == [True, "queued"]


def test_bodies_past_the_lookahead_are_all_sent_in_order(serve, monkeypatch):
    monkeypatch.setattr(lookahead, "MAX_BODIES", 4)
    server = serve()
    Load(server, singles(30, every_s=0.002), concurrency=1)
    assert [call.body["user"] for call in server.calls] == [f"{index}/0" for index in range(30)]


def test_a_tenants_header_replaces_the_runs_in_any_letter_case(serve):
    server = serve()
    Load(server, mix_of(a=plan_of(singles()), b=plan_of(singles())))
    seen = {
        call.body["user"]: [value for name, value in call.headers.items() if name.lower() == "x-tenant"]
        for call in server.calls
    }
    assert seen == {"a:0/0": ["a"], "b:0/0": ["b"]}


@pytest.mark.parametrize(
    ("sticky", "first"), [(False, {"0/0", "1/1", "2/0"}), (True, {"0/0", "0/1", "2/0", "2/1"})]
)
def test_replicas_are_taken_in_turn_or_by_conversation(serve, sticky, first):
    servers = [serve(), serve()]
    load = Load(servers, [Conversation(str(name), (Turn("a", 1),) * 2) for name in range(3)], sticky=sticky)
    assert {call.body["user"] for call in servers[0].calls} == first
    assert {record.id for record in load.records if record.replica == 0} == first
    assert len(servers[1].calls) == 6 - len(first)


def test_a_record_names_the_stage_in_which_it_was_scheduled(serve):
    stages = (Stage("a", 0, 0.05, rate=1), Stage("b", 0.05, 0.1, rate=1))
    load = Load(serve(), plan_of(singles(4, every_s=0.04), stages=stages))
    assert [load.by_id[f"{index}/0"].stage for index in range(4)] == [0, 0, 1, None]


def test_a_drain_ends_an_open_loop_that_is_waiting_for_its_next_arrival(serve):
    load = Load(serve(), singles(2, every_s=3600), drain=lambda load: load.records)
    assert (load.statuses, load.result.stop_reason) == (["ok"], None)


@pytest.mark.parametrize(
    "limit",
    [{"cancel_after_tokens": 3}, pytest.param({"cancel_after_s": 0.7}, marks=pytest.mark.slow)],
    ids=["tokens", "time"],
)
def test_a_user_who_gives_up_hangs_up_and_keeps_what_had_come(serve, limit):
    hung_up = threading.Event()

    def script(call):
        call.send(delta(role="assistant"))
        for _ in range(3):
            time.sleep(0.02)
            call.send(delta(content="a"))
        if call.connection.recv(1) == b"":
            hung_up.set()

    load = Load(serve(script), [Conversation("0", (Turn("a", 9, **limit), Turn("b", 9)))], idle_timeout_s=20)
    first, second = load.records
    assert (first.status, first.text, len(first.chunk_ms), first.e2el_ms) == ("gave_up", "aaa", 3, None)
    assert first.ended_s - first.sent_s >= limit.get("cancel_after_s", 0)
    assert (second.status, second.sent_s, load.result.stop_reason) == ("gave_up", None, None)
    assert hung_up.wait(10)


def test_a_reply_that_ends_first_is_not_given_up(serve):
    turn = Turn("a", 2, cancel_after_tokens=3, cancel_after_s=30)
    assert Load(serve(), [Conversation("0", (turn,))]).only.status == "ok"


@linux_only
def test_a_request_written_into_a_closed_connection_is_sent_again_and_counted(monkeypatch):
    """The server closes at the worst moment: after the client's last look at the connection."""
    close_now, closed = threading.Event(), threading.Event()

    def handle(server, connection, number):
        server.answer(connection)
        if number == 0:
            close_now.wait(30)
            connection.close()
            closed.set()

    def write_now(attempt, *arguments, write=http._Attempt._write_now):
        if attempt.was_reused:
            close_now.set()
            closed.wait(30)
        write(attempt, *arguments)

    monkeypatch.setattr(http._Attempt, "_write_now", write_now)
    with RawServer(handle) as server:
        load = Load(server, singles(2), concurrency=1)
    assert [(record.status, record.resends) for record in load.records] == [("ok", 0), ("ok", 1)]
    assert len(server.requests) == 2


@linux_only
@pytest.mark.slow
@pytest.mark.parametrize("idle_s", [0.01, 0.05])
def test_a_server_that_closes_idle_connections_fails_no_request_and_sees_none_twice(monkeypatch, idle_s):
    """The lock keeps a write from landing between the server's last look and its close, which is ambiguous."""
    lock, opened_ahead = threading.Lock(), set()

    def handle(server, connection, number):
        peer, is_used = connection.getpeername(), False
        while True:
            select.select([connection], [], [], idle_s)
            with lock:
                has_request = select.select([connection], [], [], 0)[0]
                # A new connection that is dropped after its request was due rightly fails that request.
                if not has_request and (is_used or (number % 5 == 0 and peer in opened_ahead)):
                    connection.close()
                    return
            if has_request and not (is_used := server.answer(connection)):
                return

    def write_at(loop, deadline_s, write, schedule=EventLoop.write_at):
        opened_ahead.update(each.getsockname() for each in write.args if isinstance(each, socket.socket))
        schedule(loop, deadline_s, write)

    def write_now(*arguments, write=http._Attempt._write_now):
        with lock:
            write(*arguments)

    monkeypatch.setattr(http._Attempt, "_write_now", write_now)
    monkeypatch.setattr(EventLoop, "write_at", write_at)
    with RawServer(handle) as server:
        load = Load(server, singles(25, every_s=0.024))
    assert len(set(server.requests)) == len(server.requests) == load.statuses.count("ok") == 25


def test_a_connection_as_idle_as_one_that_the_server_closed_is_not_used_again(serve, monkeypatch):
    monkeypatch.setattr(SocketFactory, "idle_limit_s", 0.02)
    ports = []
    server = serve(lambda call: (ports.append(call.connection.getpeername()), steady()(call)))
    load = Load(server, [Conversation("0", (Turn("a", 1), Turn("b", 1, think_s=0.05)))])
    assert ([(each.status, each.resends) for each in load.records], len(set(ports))) == ([("ok", 0)] * 2, 2)


@pytest.mark.parametrize("every_s", [None, 0], ids=["closed loop", "open loop"])
def test_a_server_that_closes_every_connection_unread_fails_the_request(every_s):
    with RawServer(lambda *_: None) as server:
        record = Load(server, singles(1, every_s=every_s), idle_timeout_s=20).only
    assert record.status == "error"


@linux_only
def test_a_server_that_closes_after_each_reply_without_notice_fails_no_request():
    """It closes before the client can see the reply's end, so that the next request always finds it closed."""

    def handle(server, connection, _):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 1)
        server.answer(connection)

    with RawServer(handle) as server:
        load = Load(server, singles(20), concurrency=1)
    assert (load.statuses, len(server.requests)) == (["ok"] * 20, 20)


@pytest.mark.parametrize("reset", [False, True])
def test_a_request_that_the_server_read_and_dropped_is_never_sent_again(serve, reset):
    server = serve(lambda call: steady()(call) if call.number % 2 == 0 else reset and call.reset())
    load = Load(server, singles(4, every_s=0.04), concurrency=1)
    assert load.statuses == ["ok", "error"] * 2
    assert len(server.calls) == 4


@pytest.mark.slow
@linux_only
@pytest.mark.parametrize("reads_after_s", [0, 0.2])
def test_upload_time_tells_a_slow_link_from_a_slow_server(reads_after_s):
    def handle(_, connection, number):
        connection.recv(1, socket.MSG_PEEK)
        time.sleep(reads_after_s)
        while not connection.recv(1 << 20).endswith(b"}"):
            pass
        time.sleep(0.2 - reads_after_s)
        connection.sendall(WHOLE_REPLY)

    with RawServer(handle) as server:
        record = Load(server, [Conversation("0", (Turn("a" * 2_000_000, 1),))]).only
    assert record.upload_ms >= 150 if reads_after_s else record.upload_ms <= record.ttft_ms - 150


@pytest.mark.parametrize("every_s", [None, 0], ids=["closed loop", "open loop"])
def test_a_request_larger_than_the_sockets_buffer_is_written_whole(monkeypatch, every_s):
    make = SocketFactory.__call__

    def with_small_buffer(factory, address):
        made = make(factory, address)
        made.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 32768)
        return made

    monkeypatch.setattr(SocketFactory, "__call__", with_small_buffer)
    with RawServer(lambda server, connection, _: (time.sleep(0.1), server.answer(connection))) as server:
        load = Load(server, [Conversation("0", (Turn("#" * 1_000_000, 1, at_s=every_s),))])
    assert (load.only.error, server.requests[0].count(b"#")) == (None, 1_000_000)


@pytest.mark.slow
def test_loads_on_other_threads_leave_the_process_as_it_was(serve):
    def settings():
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        return gc.get_threshold(), gc.isenabled(), sys.getswitchinterval(), limit

    before, during = settings(), set()
    with ThreadPoolExecutor(2) as threads:
        loads = threads.map(
            lambda delay_s: Load(serve(steady(delay_s)), watch=lambda _: during.add(settings())), (0.05, 0.15)
        )
        assert [load.statuses for load in loads] == [["ok"]] * 2
    assert settings() == before not in during
