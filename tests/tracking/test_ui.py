import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from socketserver import StreamRequestHandler, TCPServer

import psutil
import pytest
from playwright.sync_api import expect

from llmbench.comparison.comparison import compare
from llmbench.config.run import MlflowConfig
from llmbench.core.errors import UserError
from llmbench.core.sweep_folder import Listing, SweepFolder
from llmbench.report.comparison_view import comparison_page
from llmbench.results import open_result
from llmbench.tracking import fetch_runs, log_result, log_run, rest, serve_ui
from llmbench.tracking.store import Store
from llmbench.tracking.ui import _serve
from tests.commands import new_mlflow_store
from tests.ports import free_port
from tests.report.browser import browser_page, needs_chromium
from tests.report.saved_runs import at_pace, save_run, write_report

pytestmark = pytest.mark.slow

PATIENCE_MS = 90_000


@pytest.fixture(scope="module")
def ui(tmp_path_factory):
    """`llmbench ui` on a store of its own. It is also a real tracking server. Gives the store and the printed link."""
    folder = tmp_path_factory.mktemp("ui")
    config = MlflowConfig(tracking_uri=new_mlflow_store(folder / "outputs"))
    log_run(save_run(folder / "first", at_pace(1)), config)
    command = [sys.executable, "-m", "llmbench", "ui", "--port", str(free_port())]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True, env=environment, cwd=folder) as process:
        try:
            link = next(line for line in process.stdout if line.startswith("Open ")).split()[1]
            servers = process.children(recursive=True)
            yield config, link
        finally:
            process.terminate()
    assert (process.returncode, bool(servers)) == (0, True)
    left = psutil.wait_procs(servers, timeout=30)[1]
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in left)


@pytest.fixture
def sweep(tmp_path):
    folder = SweepFolder(tmp_path / "sweep")
    folder.write_listing(Listing(["seed"], ["seed=0", "seed=1"]))
    jobs = [
        save_run(folder.job(seed).path, at_pace(1 + seed), {"seed": seed, "engine.usd_per_hour": 2.5})
        for seed in (0, 1)
    ]
    write_report(comparison_page(compare([job.folder for job in jobs])), folder.path)
    return folder


@needs_chromium
def test_the_printed_link_leads_to_a_sweeps_answer_its_report_and_its_runs(ui, sweep):
    config, link = ui
    log_result(open_result(sweep.path), config, "my study")
    with browser_page() as page:
        page.set_default_timeout(PATIENCE_MS)
        # MLflow's assistant would look for model servers on this machine.
        page.route("**/mlflow/assistant/**", lambda route: route.abort())
        page.goto(link)
        page.get_by_role("link", name="seed=0,1: my study").click()
        expect(page.get_by_text("Can't tell whether seed=1 differs")).to_be_visible(timeout=PATIENCE_MS)
        expect(page.get_by_role("cell", name="$2.50 an hour for each replica", exact=True)).to_be_attached()

        page.get_by_role("tab", name="Artifacts").click()
        page.get_by_text("report.html").first.click()
        report = page.frame_locator("iframe")
        expect(report.locator("svg").first).to_be_visible(timeout=PATIENCE_MS)
        for text in (
            "seed=1",
            "What was run",
        ):  # on disk these are links, and here a link would blank the frame
            report.locator("a").get_by_text(text, exact=True).click()
        assert report.locator("a[href]").count() == 0
        expect(report.locator("h1")).to_contain_text("Comparison over seed")

        page.get_by_role("tab", name="Overview").click()
        page.get_by_role("link", name="seed=1", exact=True).click()
        expect(page.get_by_text("The server delivered")).to_be_visible(timeout=PATIENCE_MS)


def test_the_light_client_logs_what_mlflows_own_does_and_fetches_it_back(ui, sweep, tmp_path, monkeypatch):
    from mlflow import MlflowClient

    address = ui[1].partition("/#")[0]
    (sweep.job(0).path / "empty & odd.txt").touch()
    own = log_result(open_result(sweep.path), MlflowConfig(True, address, "own"), "study")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "mlflow", None)
        patch.setitem(rest.BATCH_LIMITS, "metrics", 40)
        config = MlflowConfig(True, address, "light")
        light = log_result(open_result(sweep.path), config, "study")
        assert log_result(open_result(sweep.path), config, "study") == light
        fetched = fetch_runs(light.run_id, config, tmp_path)
    assert (light.link.startswith(address), light.ui_command) == (True, None)
    for saved, again in zip(sweep.runs(), fetched, strict=True):
        files = [{each.name: each.read_bytes() for each in run.path.iterdir()} for run in (saved, again)]
        assert files[0] == files[1] | {"mlflow.json": files[0]["mlflow.json"]}

    def stored(logged):
        runs = MlflowClient(ui[0].tracking_uri).search_runs([logged.experiment_id])
        return {
            run.info.run_name: (
                (run.info.status, run.info.start_time, run.data.metrics, run.data.params),
                run.data.tags.get("mlflow.parentRunId") == logged.run_id,
                {name: text for name, text in run.data.tags.items() if not name.startswith("mlflow.")},
                [each.dataset.to_dictionary() for each in run.inputs.dataset_inputs],
            )
            for run in runs
        }

    assert len(stored(light)) == 3
    assert stored(light) == stored(own)


def test_the_light_client_sends_mlflows_credentials_and_never_shows_them(tmp_path, monkeypatch, capsys):
    heard = []

    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            heard.append(self.headers["Authorization"])
            self.send_error(401, explain=self.headers["Authorization"])

        def log_message(self, *_):
            pass

    monkeypatch.setitem(sys.modules, "mlflow", None)
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "hunter2pass")
    with HTTPServer(("127.0.0.1", 0), Refusing) as server, ThreadPoolExecutor() as pool:
        pool.submit(server.handle_request)
        config = MlflowConfig(tracking_uri=f"http://127.0.0.1:{server.server_port}")
        assert log_run(save_run(tmp_path / "run", at_pace(1)), config) is None
    warning = capsys.readouterr().err
    assert (heard, "401" in warning, "hunter2" in warning) == (["Bearer hunter2pass"], True, False)


def test_a_busy_port_and_a_missing_store_are_named(config):
    with closing(socket.create_server(("127.0.0.1", 0))) as busy, pytest.raises(UserError, match="--port"):
        serve_ui(config, busy.getsockname()[1])
    with pytest.raises(UserError, match="no MLflow store"):
        serve_ui(MlflowConfig(tracking_uri="sqlite:///absent.db"))


def test_a_port_that_another_protocol_takes_while_mlflow_starts_is_named(config):
    class NotHttp(StreamRequestHandler):
        def handle(self):
            self.rfile.readline()
            self.wfile.write(b"\x00\x00\x18\x04\n")

    with TCPServer(("127.0.0.1", 0), NotHttp) as other, ThreadPoolExecutor() as pool:
        pool.submit(other.serve_forever, 0.05)
        try:
            with pytest.raises(UserError, match="already in use"):
                _serve(Store.of(config), other.server_address[1], "the link")
        finally:
            other.shutdown()
