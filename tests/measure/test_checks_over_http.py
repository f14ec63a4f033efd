"""Servers and links that would give a wrong number that looks right."""

import socket
import socketserver
import threading
import time
from contextlib import contextmanager, suppress

import pytest

from tests.commands import attached, llmbench
from tests.scripted import DONE, event, steady, usage

pytestmark = pytest.mark.slow

ONE_REQUEST = ["workload=poisson", "workload.rate=null", "workload.concurrency=1", "workload.num_prompts=1"]
LINK_BYTES_PER_S = 1e6 / 4


@pytest.fixture
def run(serve, tmp_path):
    return lambda script, *settings: llmbench(
        *attached(serve(script)), *ONE_REQUEST, *settings, folder=tmp_path
    )


def test_twenty_tokens_in_the_first_event_are_left_out_of_the_decoding_pace(run):
    def script(call):
        for index in range(12):
            call.at(0.1 + 0.06 * index)
            choice = {"text": " w" * (1 if index else 20), "finish_reason": "length" if index == 11 else None}
            call.send(
                event(
                    choices=[choice],
                    usage={"prompt_tokens": call.prompt_tokens, "completion_tokens": 20 + index},
                )
            )
        call.send(DONE, last=True)

    result = run(script, "workload.output_len=31")
    assert "large_first_chunk" in result.checks
    decoding_ms = result.summary["mean_e2el_ms"] - result.summary["mean_ttft_ms"]
    assert result.summary["mean_decode_tpot_ms"] == pytest.approx(decoding_ms / 11, rel=0.1)  # and not / 30
    assert result.summary["mean_tpot_ms"] is None


def test_a_cut_prompt_and_an_ignored_output_limit_are_both_named(run):
    def script(call):
        call.send(call.token(" w") * 199 + call.token(" w", "stop") + usage(200, 2048) + DONE, last=True)

    checks = run(script, "workload.input_len=6000", "workload.output_len=16").checks
    assert "2,048 tokens where at least 6,000 were sent" in checks["prompt_truncated"]
    assert "200 tokens came where 16 were allowed" in checks["output_limit_ignored"]


@contextmanager
def slow_link(port):
    """A relay that throttles what the client sends. Its buffers hide some of that from the client's socket."""

    def relay(source, sink, bytes_per_s):
        with suppress(OSError):
            while data := source.recv(8192):
                time.sleep(len(data) / bytes_per_s)
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def handle(client, *_):
        with socket.create_connection(("127.0.0.1", port)) as server:
            threading.Thread(target=relay, args=(server, client, float("inf")), daemon=True).start()
            relay(client, server, LINK_BYTES_PER_S)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), handle) as link:
        link.daemon_threads = True
        threading.Thread(target=link.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{link.server_address[1]}"
        link.shutdown()


def test_a_slow_link_is_flagged_and_blamed_for_the_missed_slo(serve, tmp_path):
    settings = [
        "workload.input_len=30000",
        "workload.output_len=2",
        "slo.ttft_ms=300",
        "warmup=0",
        "mlflow.enabled=false",
    ]
    with slow_link(serve(steady(0.03, 0.005)).server_port) as url:
        result = llmbench("engine=vllm", f"engine.url={url}", *ONE_REQUEST, *settings, folder=tmp_path)
    assert "slow_upload" in result.checks, result.err
    assert result.summary["slo_miss"]["cause"] == "network"
