"""MLflow's UI on the right store, on loopback, with a link that opens on the runs."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from http.client import HTTPConnection, HTTPException

import psutil

from llmbench.config.rules import require_range
from llmbench.config.run import MlflowConfig
from llmbench.core.errors import UserError
from llmbench.tracking.store import UI_PORT, Store, settings

HOST = "127.0.0.1"
LOG_TAIL_CHARS = 2000


def serve_ui(config: MlflowConfig, port: int = UI_PORT) -> None:
    """Runs until Ctrl-C or SIGTERM. A tracking server has its own UI, so then only the link is printed."""
    require_range("--port", port, 1, 65535)
    store = Store.of(config)
    store.require_existing()
    if store.ui_address() is None:
        raise UserError(f"{store.name} has a UI of its own, so open the experiment there")
    with store.connect() as client:
        experiment = client.find_experiment(config.experiment)
    # An experiment's own address opens on an overview of traces, which shows no runs.
    page = f"/{experiment.id}/runs" if experiment else ""
    link = f"{store.ui_address(port)}/#/experiments{page}?workflowType=machine_learning"
    if store.is_server:
        print(f"Open {link}")
        return
    try:
        socket.create_server((HOST, port)).close()
    except OSError as fault:
        raise UserError(f"Port {port} can't be used ({fault.strerror}): choose another with --port") from None
    print(f"Starting MLflow's UI on {store.name}", flush=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        _serve(store, port, link)


def _serve(store: Store, port: int, link: str) -> None:
    command = [sys.executable, "-m", "mlflow", "ui", "--host", HOST, "--port", str(port), "--workers", "1"]
    # The URI goes by the environment, since any user of the machine can read a command line.
    variables = settings() | {
        "MLFLOW_BACKEND_STORE_URI": store.uri,
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        server = psutil.Popen(command, env=os.environ | variables, stdout=log, stderr=subprocess.STDOUT)
        try:
            while server.poll() is None and not _is_up(port):
                time.sleep(0.2)
            if server.poll() is None:
                print(f"Open {link}\nCtrl-C stops it.", flush=True)
            if server.wait():
                log.seek(0)
                raise UserError(f"MLflow's UI ended:\n{store.masked(log.read())[-LOG_TAIL_CHARS:]}")
        finally:
            with suppress(psutil.NoSuchProcess):
                for process in [server, *server.children(recursive=True)]:
                    process.terminate()


def _is_up(port: int) -> bool:
    connection = HTTPConnection(HOST, port, timeout=2)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except (OSError, HTTPException):
        return False
    finally:
        connection.close()
