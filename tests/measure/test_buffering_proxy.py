"""Real nginx in front of a real engine."""

import shutil
import subprocess
from contextlib import contextmanager

import pytest

from tests.commands import llmbench, wait_for
from tests.embedded.support import REAL_MODEL, running_server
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
