import os
import socket
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import expect

from llmbench.analysis.comparison import compare
from llmbench.config.run import MlflowConfig
from llmbench.errors import UserError
from llmbench.report.comparison_report import write_comparison_report
from llmbench.tracking import close_parent, fetch_runs, log_run, open_parent, serve_ui
from tests.report.browser import browser_page, needs_chromium
from tests.report.saved_runs import at_pace, save_run

PATIENCE_MS = 90_000


@needs_chromium
def test_the_printed_link_leads_to_a_sweeps_runs_and_report(tmp_path, config):
    jobs = [save_run(tmp_path / "sweep" / str(seed), at_pace(1 + seed), {"seed": seed}) for seed in (0, 1)]
    sweep = tmp_path / "sweep"
    parent = open_parent(sweep, config, "my study")
    for job in jobs:
        log_run(job, config, f"seed={job.config['seed']}", parent.run_id)
    write_comparison_report(sweep / "report.html", compare([job.folder for job in jobs]))
    close_parent(sweep, config, "FINISHED")
    with closing(socket.create_server(("127.0.0.1", 0))) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "llmbench", "ui", "--port", str(port)]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as ui:
        try:
            link = next(line for line in ui.stdout if line.startswith("Open ")).split()[1]
            servers = ui.children(recursive=True)
            with browser_page() as page:
                page.set_default_timeout(PATIENCE_MS)
                # MLflow's assistant would look for model servers on this machine.
                page.route("**/mlflow/assistant/**", lambda route: route.abort())
                page.goto(link)
                page.get_by_role("link", name="my study").wait_for()
                page.locator('[col-id*="Run Name"] button:has(svg)').last.click()  # unfolds the children
                page.get_by_role("link", name="seed=1").wait_for()
                page.get_by_role("link", name="my study").click()
                page.get_by_role("tab", name="Artifacts").click()
                page.get_by_text("report.html").first.click()
                report = page.frame_locator("iframe")
                expect(report.locator("h1")).to_contain_text("Comparison over seed", timeout=PATIENCE_MS)
                expect(report.locator("svg").first).to_be_visible()
            over_http = MlflowConfig(tracking_uri=f"http://127.0.0.1:{port}", experiment="remote")
            logged = log_run(jobs[0], over_http)
            assert (logged.link.startswith(over_http.tracking_uri), logged.ui_command) == (True, None)
            (fetched,) = fetch_runs(logged.run_id, over_http, tmp_path / "fetched")
            assert fetched.read_summary() == jobs[0].folder.read_summary()
        finally:
            ui.terminate()
    assert ui.returncode == 0
    assert servers
    left = psutil.wait_procs(servers, timeout=30)[1]
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in left)


def test_a_busy_port_and_a_missing_store_are_named(config):
    with closing(socket.create_server(("127.0.0.1", 0))) as busy, pytest.raises(UserError, match="--port"):
        serve_ui(config, busy.getsockname()[1])
    with pytest.raises(UserError, match="no MLflow store"):
        serve_ui(MlflowConfig(tracking_uri="sqlite:///absent.db"))
