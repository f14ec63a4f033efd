"""Replies that were held back and came in bursts: from made records, and from real nginx before a real engine."""

import shutil
import subprocess
from contextlib import contextmanager

import pytest
from msgspec.structs import replace

from llmbench.config.slo import SloConfig
from tests.commands import llmbench, wait_for
from tests.embedded.support import REAL_MODEL, running_server
from tests.measure.made_records import assert_metrics, bursts, checks_of, served, summary_of, worker
from tests.ports import free_port

NGINX_CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
    server {{ listen 127.0.0.1:{0}; location / {{ proxy_pass {upstream}; }} }}
    server {{ listen 127.0.0.1:{1}; location / {{ proxy_pass {upstream}; proxy_buffering off; }} }}
}}
"""


@pytest.mark.parametrize(
    "reply",
    [
        {"chunk_ms": bursts(500, 0, 50)},
        {"chunk_ms": [500 + 0.05 * each for each in range(50)]},
        {"chunk_ms": bursts(440, 400, 20, 20, 20, 4)},
        {"chunk_ms": [500], "output_tokens": 50, "first_chunk_tokens": 50},
        {"chunk_ms": bursts(440, 100, 9, 3)},
    ],
)
def test_output_that_comes_in_bursts_is_buffering(reply):
    records = [served(at / 3, **reply) for at in range(30)]
    assert checks_of(summary_of(records, workers=worker())).keys() == {"buffering"}


def test_a_buffered_stream_has_no_tpot_and_neither_meets_nor_misses_a_limit_on_it():
    records = [served(at, bursts(500, 0, 50)) for at in range(5)]
    summary = summary_of(records, SloConfig(tpot_ms=5), config={"engine": {"usd_per_hour": 1}})
    unknown = ["median_tpot_ms", "p99_itl_ms", "output_throughput_per_user", "slo_met", "slo_attainment"]
    unknown += ["request_goodput", "slo_missed_tpot", "usd_per_1000_good_requests"]
    assert_metrics(summary, **dict.fromkeys(unknown), median_e2el_ms=500)
    assert all("buffering" in summary["unknown"][key] for key in unknown)
    assert summary_of(records, SloConfig(ttft_ms=100, tpot_ms=5))["slo_met"] is False
    assert summary_of(records, SloConfig(e2el_ms=600))["slo_met"] is True


def test_one_replica_behind_a_buffering_proxy_loses_its_tpot_and_the_other_keeps_it():
    chunks = [range(50, 550, 10), bursts(540, 0, 50)]
    groups = summary_of([served(at, chunks[at % 2], replica=at % 2) for at in range(8)])["groups"]["replica"]
    assert [group["median_tpot_ms"] for group in groups.values()] == [10, None]


def test_one_reply_in_a_hundred_that_comes_at_once_is_no_buffering():
    records = [served(at, range(50, 250, 10) if at else bursts(240, 0, 20)) for at in range(100)]
    assert checks_of(summary_of(records)) == {}


def test_a_stall_of_the_client_is_not_taken_for_buffering():
    records = [served(at, bursts(300, 0, 20) if at < 3 else range(50, 250, 10)) for at in range(10)]
    assert "buffering" in checks_of(summary_of(records, workers=worker()))
    stalled = [replace(worker()[0], max_loop_delay_ms=320)]
    assert "buffering" not in checks_of(summary_of(records, workers=stalled))


@contextmanager
def nginx(folder, upstream):
    """Yields a URL with nginx's default buffering, and one with none."""
    ports = free_port(), free_port()
    (folder / "nginx.conf").write_text(NGINX_CONFIG.format(*ports, upstream=upstream))
    with subprocess.Popen(["nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            wait_for((folder / "nginx.pid").exists, timeout_s=30)  # it is written once the ports listen
            yield [f"http://127.0.0.1:{port}" for port in ports]
        finally:
            process.terminate()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nginx"), reason="nginx is not on PATH")
def test_default_buffering_is_flagged_and_meets_no_tpot_limit_and_proxy_buffering_off_is_clean(tmp_path):
    settings = ["engine=openai", "warmup=0", "preflight=false", "mlflow.enabled=false", "slo.tpot_ms=60000"]
    settings += [
        "workload=spec_bench",
        "workload.category=qa",
        "workload.num_prompts=1",
        "workload.output_len=16",
    ]
    with running_server("--model", REAL_MODEL) as (upstream, _), nginx(tmp_path, upstream) as urls:
        buffered, direct = (
            llmbench(*settings, f"engine.url={url}", folder=tmp_path / str(place))
            for place, url in enumerate(urls)
        )
    assert "proxy_buffering off" in buffered.checks["buffering"]
    assert (buffered.summary["median_tpot_ms"], buffered.summary["slo_met"]) == (None, None)
    assert buffered.out.strip().startswith("The SLO cannot be judged")
    assert not {"buffering", "large_first_chunk"} & direct.checks.keys()
    assert direct.summary["slo_met"] is True
