import base64
import json
import shutil
import socket
import ssl
import sys

import pytest
import trustme

from llmbench.config.compose.secrets import mask_override
from llmbench.core.redaction import mask_config
from tests import scripted
from tests.commands import attached, llmbench, new_mlflow_store
from tests.recorder.test_rows import Traffic
from tests.scripted import steady

SECRET = "s3cr3t-dummy-value"
FEW = ["workload=poisson", "workload.rate=100", "workload.num_prompts=4", "workload.output_len=2"]


def assert_nowhere(result, folder, *secrets):
    files = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    for secret in (SECRET, *secrets):
        assert secret not in result.out + result.err
        assert [path for path, content in files.items() if secret.encode() in content] == []


def echoing(call):
    """Servers do repeat a key, and the prompt, in their refusals."""
    if call.number % 2:
        return call.refuse(
            400, {"error": {"message": f"bad request: {call.body} {call.headers} at {call.path}"}}
        )
    return steady()(call)


class Planted(dict):
    """A distinct secret for each place, as in `planted["header"]`."""

    def __missing__(self, place):
        return self.setdefault(place, f"{place}-{len(self)}q7Zx")

    def found_in(self, folder, *results):
        texts = [each.out + each.err for each in results]
        texts += [path.read_text("latin-1") for path in folder.rglob("*") if path.is_file()]
        texts += [str(path) for path in folder.rglob("*")]
        return [place for place, secret in self.items() if any(secret in text for text in texts)]


def prompts(**_):
    return ["Where is the swordfish?", "Who guards the swordfish?"]


@pytest.mark.slow
def test_a_secret_in_every_place_reaches_the_server_and_no_file_message_or_store(
    serve, tmp_path, monkeypatch
):
    planted, work = Planted(), tmp_path / "work"
    for name in ("KEY", "HEADER", "FIELD"):
        monkeypatch.setenv(name, planted[f"env-{name}"])
    monkeypatch.setenv("TEAM", "search-team")
    root = f"/{planted['path'].replace('-', '')}0123456789"
    server = serve(
        echoing, pages={f"{root}/v1/models": {"data": [{"id": "scripted"}]}, "/metrics": "vllm:a 1"}
    )
    body = {
        "aws_secret_access_key": planted["aws"],
        "auth": {"key": planted["nested"]},
        "extra_headers": {"X-Any": planted["body-header"]},
        "unheard_of": [{"of_course": planted["unlisted"]}],
        "api_base": f"https://me:{planted['body-url']}@example.com/v1",
        "from_env": "${oc.env:FIELD}",
    }
    tenant = {
        "workload": {
            "_target_": f"{__name__}.prompts",
            "args": {"dsn": planted["argument"]},
            "output_len": 2,
        },
        "headers": {"X-Tenant": planted["tenant-header"]},
        "sampling": {"extra_body": {"ticket": planted["tenant-body"]}},
    }
    row = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "api_key": planted["row"]}
    (tmp_path / "batch.jsonl").write_text(f"{json.dumps({'url': '/v1/chat/completions', 'body': row})}\n" * 2)
    tenants = {"shop": tenant, "log": {"workload": {"name": "dataset", "path": f"{tmp_path}/batch.jsonl"}}}
    experiment = {
        "defaults": [{"override /workload": "mix"}],
        "workload": {"tenants": tenants},
        "sampling": {"extra_body": body, "extra_args": {"licence": planted["extra-args"]}},
        "client": {"headers": {"X-From-Env": "Token ${oc.env:HEADER}"}},
    }
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/shop.yaml").write_text(f"# @package _global_\n{json.dumps(experiment)}")
    command = [
        *("-m", "--config-dir", tmp_path, "experiment=shop", *attached(server), "engine.api_key_env=KEY"),
        f"engine.url='{server.url}{root}/v1?token={planted['query']}'",
        f"engine.metrics_urls=[{server.url.replace('//', '//me:' + planted['metrics'] + '@')}]",
        f"+client.headers.X-Route={planted['swept-a']},{planted['swept-b']}",
        f"+sampling.extra_body.typed={{inner:{planted['mapping']}}}",
        f"+hydra.job.env_set.DSN={planted['env-set']}",
        *(
            "mlflow.enabled=true",
            f"mlflow.tracking_uri={new_mlflow_store(work)}",
            "+mlflow.tags.team=${oc.env:TEAM}",
            f"+mlflow.tags.deploy_token={planted['tag']}",
        ),
    ]
    planted["path"] = root[1:]
    sweep = llmbench(*command, folder=work / "sweep")
    exports = [f"--{kind}={work}/comparison.{kind}" for kind in ("markdown", "csv", "html")]
    results = [
        sweep,
        llmbench("compare", work / "sweep", *exports),
        llmbench("compare", work / "sweep", "--json"),
        llmbench("report", work / "sweep/0", "slo.ttft_ms=1"),
        llmbench(*command[1:-7], "--cfg", "job", "--resolve"),
        again := llmbench("rerun", work / "sweep/0", folder=work / "again"),
    ]

    sent = "".join(f"{call.body} {call.headers} {call.path}" for call in server.calls)
    assert [place for place in planted if planted[place] not in sent] == [
        "argument",
        "metrics",
        "env-set",
        "tag",
    ], sweep.err
    assert planted.found_in(work, *results) == []
    assert ("bad request" in sweep.out + sweep.err, len(list(work.rglob("mlflow.json")))) == (True, 3)
    assert ("sampling.extra_body.auth.key" in again.err, "from_env" in again.err) == (True, False)
    assert "search-team" in (work / "sweep/0/config.yaml").read_text()
    comment = (work / "comparison.markdown").read_text()
    assert ("swordfish" in comment, "bad request" in comment, "HTTP 400" in comment) == (False, False, True)
    assert len({each["label"] for each in json.loads(results[2].out)["variants"]}) == 2


@pytest.mark.slow
def test_credentials_in_the_url_and_the_tracking_uri_stay_out(serve, tmp_path):
    server, basic = serve(echoing), base64.b64encode(f"me:{SECRET}".encode()).decode()
    with socket.create_server(("127.0.0.1", 0)) as ours:
        closed_port = ours.getsockname()[1]
    url = server.url.replace("//", f"//me:{SECRET}@")
    store = f"mlflow.tracking_uri='http://me:{SECRET}-store@127.0.0.1:{closed_port}'"
    result = llmbench(
        *attached(server), *FEW, f"engine.url='{url}'", "mlflow.enabled=true", store, folder=tmp_path
    )
    assert server.calls[0].headers["Authorization"] == f"Basic {basic}"
    assert (result.summary["completed"], "llmbench log" in result.err) == (2, True)
    assert_nowhere(result, tmp_path, basic)


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["sys.exit(1)", "runpy.run_path(scripted, run_name='__main__')"])
def test_the_secrets_that_a_launched_server_prints_stay_out_of_its_log(tmp_path, ending):
    planted, program = Planted(), tmp_path / "server.py"
    program.write_text(
        f"import os, runpy, sys; scripted = {scripted.__file__!r}; print(sys.argv, os.environ['DSN']); {ending}"
    )
    launch = [
        *(
            "engine=vllm",
            "engine.model=toy",
            "workload.endpoint=chat",
            "preflight=false",
            "mlflow.enabled=false",
        ),
        f"engine.command=[{sys.executable},{program},'PIN={planted['command']}']",
        f'engine.args=[--api-key,{planted["key"]},--gate,{planted["flag"]},\'--loader={{"sas":"{planted["json"]}"}}\']',
        f"+engine.env.DSN={planted['env']}",
    ]
    result = llmbench(*FEW, *launch, folder=tmp_path / "run")
    assert (result.status == 0) == ("runpy" in ending), result.err
    assert "--gate" in (tmp_path / "run/engine.log").read_text()
    assert planted.found_in(tmp_path / "run", result) == []


@pytest.mark.slow
def test_a_study_goes_on_with_its_masked_values_alone_and_reads_the_environment_again(
    serve, tmp_path, monkeypatch
):
    monkeypatch.setenv("WORD", "sesame")
    server, ticket, key = serve(), f"sampling.extra_body.ticket={SECRET}", "client.headers.X-Key"
    secrets = [
        f"+{ticket}",
        f"+client.headers={{X-Key:{SECRET}}}",
        "+sampling.extra_body.word=${oc.env:WORD}",
    ]
    result = llmbench("-m", *attached(server), *FEW, *secrets, "repeat=0,1", folder=tmp_path / "sweep")
    shutil.rmtree(tmp_path / "sweep/1")
    assert_nowhere(result, tmp_path, "sesame")

    asked = llmbench("resume", tmp_path / "sweep").err
    assert ("sampling.extra_body.ticket" in asked, key in asked, "word" in asked) == (True, True, False)
    assert "other settings" in llmbench("resume", tmp_path / "sweep", f"++{ticket}2", f"++{key}={SECRET}").err
    resumed = llmbench("resume", tmp_path / "sweep", f"++{ticket}", f"++{key}=a-new-key")
    assert (resumed.status, server.calls[-1].headers["X-Key"]) == (0, "a-new-key"), resumed.err

    monkeypatch.setenv("WORD", "barley")
    rerun = llmbench("rerun", tmp_path / "sweep/0", f"++{ticket}", f"++{key}=abc", folder=tmp_path / "again")
    assert (server.calls[-1].body["word"], server.calls[-1].body["ticket"]) == ("barley", SECRET), rerun.err
    assert_nowhere(rerun, tmp_path, "barley")


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "asks"), [(0o600, False), (0o644, False), (0o600, True)])
def test_a_run_is_as_private_as_its_recording_and_uploads_no_text_unless_asked(serve, tmp_path, mode, asks):
    traffic = Traffic(tmp_path / "day.jsonl", text=True)
    for at_s in (0, 0.01):
        traffic.chat(at_s, [{"role": "user", "content": f"Where is swordfish {at_s}?"}], 9)
    traffic.path.chmod(mode)
    store = [f"mlflow.tracking_uri={new_mlflow_store(tmp_path / 'store')}", f"mlflow.upload_text={asks}"]
    replay = [*attached(serve(echoing)), "workload=trace", f"workload.path={traffic.path}"]
    sweep = llmbench("-m", *replay, "mlflow.enabled=true", *store, "repeat=0,1", folder=tmp_path / "sweep")
    llmbench("plan", *replay, "--export", tmp_path / "plan.jsonl")

    saved = [tmp_path / "plan.jsonl", sweep.folder, *sweep.folder.rglob("*")]
    assert {bool(each.stat().st_mode & 0o044) for each in saved} == {mode == 0o644}
    assert bool(Planted(text="swordfish").found_in(tmp_path / "store")) == asks
    (run_id,) = sweep.json("mlflow.json").values()
    assert llmbench("compare", run_id, "--tracking-uri", store[0].partition("=")[2]).status == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        [f"engine.url=http://me:{SECRET}@127.0.0.1:1/?a=b"],
        [f"client.headers.X-Key={SECRET}"],
        [f"+client.headers.X-Key={SECRET}=="],
        [f"+client.headers={{X-Key:{SECRET}}}", "--cfg", "job"],
        [f"client.headers={SECRET}"],
        [f"sampling.extra_body={SECRET}"],
        ["+sampling.extra_body.ticket=Bearer", f"{SECRET}=1"],
        [f"+sampling.tools=[{{function:{{pin:{SECRET}}}}}]"],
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
