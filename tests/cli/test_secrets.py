import base64
import socket
import ssl
import sys

import pytest
import trustme

from llmbench.config.compose.secrets import mask_override
from llmbench.core.redaction import mask_config
from tests.commands import attached, llmbench, new_mlflow_store
from tests.scripted import steady

SECRET = "s3cr3t-dummy-value"
FEW = ["workload=poisson", "workload.rate=100", "workload.num_prompts=4", "workload.output_len=2"]


def assert_nowhere(result, folder, *secrets):
    files = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    for secret in (SECRET, *secrets):
        assert secret not in result.out + result.err
        assert [path for path, content in files.items() if secret.encode() in content] == []


def echoing(call):
    """Servers do repeat a key in their refusals."""
    if call.number % 2:
        return call.refuse(401, {"error": {"message": f"bad credentials: {call.headers} at {call.path}"}})
    return steady()(call)


@pytest.mark.slow
def test_keys_and_headers_reach_the_wire_of_every_job_and_nothing_else(serve, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    new_mlflow_store(tmp_path / "outputs")
    monkeypatch.setenv("MY_KEY", f"{SECRET}-key")
    server = serve(echoing)
    secrets = ["engine.api_key_env=MY_KEY", f"+client.headers.X-Team={SECRET}-header", "mlflow.enabled=true"]
    result = llmbench("-m", *attached(server), *FEW, *secrets, "repeat=0,1")
    assert {(call.headers["Authorization"], call.headers["X-Team"]) for call in server.calls} == {
        (f"Bearer {SECRET}-key", f"{SECRET}-header")
    }
    assert (
        len(server.calls),
        "bad credentials" in result.err,
        len(list(tmp_path.glob("outputs/2*/*/*/mlflow.json"))),
    ) == (8, True, 2)
    assert_nowhere(result, tmp_path)
    (first,) = tmp_path.glob("outputs/2*/*/0")
    assert "client.headers.X-Team" in llmbench("rerun", first).err


@pytest.mark.slow
def test_credentials_in_the_url_and_the_tracking_uri_stay_out(serve, tmp_path):
    server, basic = serve(echoing), base64.b64encode(f"me:{SECRET}".encode()).decode()
    with socket.create_server(("127.0.0.1", 0)) as ours:
        closed_port = ours.getsockname()[1]
    url = server.url.replace("//", f"//me:{SECRET}@") + f"/v1?token={SECRET}-query"
    store = f"mlflow.tracking_uri='http://me:{SECRET}-store@127.0.0.1:{closed_port}'"
    result = llmbench(
        *attached(server), *FEW, f"engine.url='{url}'", "mlflow.enabled=true", store, folder=tmp_path
    )
    assert (server.calls[0].headers["Authorization"], server.calls[0].path) == (
        f"Basic {basic}",
        f"/v1/completions?token={SECRET}-query",
    )
    assert (result.summary["completed"], "llmbench log" in result.err) == (2, True)
    assert_nowhere(result, tmp_path, basic)


@pytest.mark.slow
def test_a_key_that_a_launched_server_prints_stays_out_of_its_log(tmp_path):
    program = tmp_path / "server.py"
    program.write_text("import sys; sys.exit(f'arguments: {sys.argv}')")
    launch = [
        "engine=vllm",
        f"engine.command=[{sys.executable},{program}]",
        f"engine.args=[--api-key,{SECRET}]",
    ]
    result = llmbench(*launch, *FEW, folder=tmp_path / "run")
    assert "--api-key" in result.err
    assert "--api-key" in (tmp_path / "run/engine.log").read_text()
    assert_nowhere(result, tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        [f"engine.url=http://me:{SECRET}@127.0.0.1:1/?a=b"],
        [f"client.headers.X-Key={SECRET}"],
        [f"+client.headers.X-Key={SECRET}=="],
        [f"+client.headers={{X-Key:{SECRET}}}", "--cfg", "job"],
        [f"client.headers={SECRET}"],
        [f"engine.api_key={SECRET}"],
        [f"engine.api_key_env={SECRET}"],
        ["-m", f"+client.headers.X-Key={SECRET},{SECRET}2", "seed=-1"],
        [f"http://me:{SECRET}@127.0.0.1:1"],
        ["--api-key", SECRET],
        [f"+client.headers.Authorization=Bearer {SECRET}", "seed=-1"],
        ["-m", f"engine.url=me:{SECRET}@127.0.0.1:1,http://127.0.0.1:1"],
        [f"+workload.tenants.a.headers.X-Key={SECRET}"],
        ["workload=mix", f"+workload.tenants.a={{headers:{SECRET}}}"],
    ],
)
def test_a_mistake_does_not_echo_a_secret(arguments, tmp_path):
    result = llmbench(*arguments)
    assert result.out + result.err
    assert_nowhere(result, tmp_path)


def test_ordinary_settings_are_not_masked():
    config = {
        "engine": {"tokenizer": "a/b", "args": ["--max-num-batched-tokens", "4096"], "api_key_env": "KEY"}
    }
    assert mask_config(config) == config
    assert mask_override("engine.url=http://127.0.0.1:8000/v1") == "engine.url=http://127.0.0.1:8000/v1"


@pytest.mark.slow
def test_tls_works_with_a_custom_ca(serve, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    arguments = [*attached(serve(tls=context)), *FEW]
    assert "client.ca_file" in llmbench(*arguments, folder=tmp_path / "run").err
    assert (
        llmbench(*arguments, f"client.ca_file={tmp_path}/ca.pem", folder=tmp_path / "run").summary[
            "completed"
        ]
        == 4
    )
