import base64
import json
import ssl
import subprocess
import sys
import time

import pytest
import trustme

from llmbench.config.client import ClientConfig
from llmbench.config.sampling import SamplingConfig
from llmbench.engines.process import free_port
from llmbench.errors import UserError

SECRET = "dummy-secret-value"


def names(checks):
    return [check.name for check in checks]


def salt(engine):
    return json.loads(engine.request_format(SamplingConfig(), "completions").encode("Hi", 1))["cache_salt"]


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
def test_the_model_its_context_and_its_adapters_are_discovered(serve_toy, opened, suffix):
    toy = serve_toy(adapters=("a", "b"), speculates=True, routes={"/version": (200, {"version": "1.2"})})
    engine = opened(url=toy.url + suffix)
    assert (engine.model, engine.tokenizer, engine.max_model_len) == ("toy", "org/toy", 512)
    assert (engine.adapters, engine.speculates, engine.checks) == (["a", "b"], True, [])
    assert (engine.describe()["version"], engine.target.url, toy.bodies) == ("1.2", toy.url, [])


def test_sglang_tells_its_speculation_and_its_key_is_left_behind(serve_toy, opened):
    about = {
        "version": "1.0.1",
        "speculative_algorithm": "EAGLE",
        "tokenizer_path": "org/t",
        "api_key": SECRET,
    }
    engine = opened("sglang", url=serve_toy(owner="sglang", routes={"/server_info": (200, about)}).url)
    assert (engine.speculates, engine.tokenizer) == (True, "org/t")
    assert SECRET not in str(engine.describe())


def test_llamacpp_adapters_with_one_file_name_stay_apart(serve_toy, opened):
    loaded = [{"path": "x/adapter.gguf"}, {"path": "sql.gguf"}, {"path": "y/adapter.gguf"}]
    engine = opened("llamacpp", url=serve_toy(owner="llamacpp", routes={"/lora-adapters": (200, loaded)}).url)
    assert engine.adapters == ["adapter-0", "sql", "adapter-2"]


@pytest.mark.parametrize("name", ["llamacpp", "openai"])
def test_no_connection_to_llamacpp_is_used_twice(serve_toy, opened, name):
    assert opened(name, url=serve_toy(owner="llamacpp").url).target.headers == {"Connection": "close"}
    assert opened("openai", url=serve_toy().url).target.headers == {}


def test_a_server_with_several_models_needs_one_named(serve_toy, opened):
    toy = serve_toy(routes={"/v1/models": (200, {"data": [{"id": "x"}, {"id": "y"}]})})
    with pytest.raises(UserError, match=r"Set engine.model.*\(x, y\)"):
        opened("openai", url=toy.url)
    assert opened("openai", url=toy.url, model="y").checks == []
    assert names(opened("openai", url=toy.url, model="z").checks) == ["unlisted_model"]


def test_a_server_without_a_list_of_models_needs_one_named(serve_toy, opened):
    toy = serve_toy(routes={"/v1/models": (404, "")})
    with pytest.raises(UserError, match=r"set engine\.model"):
        opened("openai", url=toy.url)
    assert opened("openai", url=toy.url, model="toy", max_model_len=99).max_model_len == 99


def test_an_adapter_is_no_model_since_sglang_would_run_the_base(serve_toy, opened):
    with pytest.raises(UserError, match="adapter_mix"):
        opened("sglang", url=serve_toy(owner="sglang", adapters=("a",)).url, model="a")


@pytest.mark.parametrize(("name", "owner"), [("openai", "vllm"), ("vllm", "sglang"), ("vllm", "llamacpp")])
def test_the_wrong_dialect_is_pointed_out(serve_toy, opened, name, owner):
    (check,) = opened(name, url=serve_toy(owner=owner).url).checks
    assert f"Use engine={owner}" in check.message


def test_a_closed_port_is_a_plain_error(opened):
    with pytest.raises(UserError, match="did not answer"):
        opened(url=f"http://127.0.0.1:{free_port(None)}")


@pytest.mark.parametrize(("piece", "message"), [(b"x", "within 0.5 s"), (b"x" * 2**20, "16 MiB")], ids=len)
def test_an_endless_reply_is_cut_off(serve_toy, opened, piece, message):
    def pour(handler):
        handler.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
        while True:
            handler.wfile.write(piece)
            time.sleep(0.005)

    client = ClientConfig(connect_timeout_s=0.5 if len(piece) == 1 else 60)
    with pytest.raises(UserError, match=message):
        opened(url=serve_toy(routes={"/v1/models": pour}).url, client=client)


def test_each_run_gets_a_new_salt(serve_toy, opened):
    engine, salts = opened(url=serve_toy().url), set()
    for _ in range(3):
        assert engine.fresh_cache() == []
        salts |= {salt(engine), salt(engine)}
    assert len(salts) == 3


def test_a_cache_that_cannot_be_cleared_is_a_warning(serve_toy, opened):
    url = serve_toy(owner="someone").url
    assert names(opened("openai", url=url).fresh_cache()) == ["prefix_cache"]
    assert opened("openai", url=url, extensions=["cache_salt"]).fresh_cache() == []


def test_an_attached_llamacpp_has_its_slots_erased_once_it_has_served(serve_toy, opened):
    unused = (200, "# TYPE\nllamacpp:prompt_tokens_total 0\n")
    toy = serve_toy(
        owner="llamacpp", routes={"/slots": (200, [{"id": 0}]), "/slots/0": (200, {}), "/metrics": unused}
    )
    engine = opened("llamacpp", url=toy.url)
    assert engine.fresh_cache() == []
    toy.routes["/metrics"] = (200, "# TYPE\nllamacpp:prompt_tokens_total 12\n")
    assert "--cache-ram 0" in engine.fresh_cache()[0].message
    assert toy.seen[-1][0] == "/slots/0?action=erase"


def test_a_key_and_headers_reach_the_server_and_no_description(serve_toy, opened, monkeypatch):
    monkeypatch.setenv("MY_KEY", SECRET + "\n")
    toy = serve_toy()
    client = ClientConfig(headers={"X-Team": SECRET})
    engine = opened(url=f"{toy.url}/v1?code={SECRET}", api_key_env="MY_KEY", client=client)
    for path, headers in toy.seen:
        assert path.endswith(f"?code={SECRET}")
        assert (headers["Authorization"], headers["X-Team"]) == (f"Bearer {SECRET}", SECRET)
    assert SECRET not in f"{engine.describe()} {engine.target} {engine.config}"


def test_credentials_in_the_address_become_a_header(serve_toy, opened):
    toy = serve_toy()
    engine = opened(url=toy.url.replace("://", "://me:p%40ss@"))
    assert toy.seen[0][1]["Authorization"] == f"Basic {base64.b64encode(b'me:p@ss').decode()}"
    assert engine.describe()["url"] == toy.url


def test_a_refusal_that_echoes_the_key_is_masked(serve_toy, opened, monkeypatch):
    monkeypatch.setenv("MY_KEY", SECRET)
    toy = serve_toy(routes={"/v1/models": (401, {"error": {"message": f"wrong key {SECRET}"}})})
    with pytest.raises(UserError, match=r"wrong key \*\*\*.*api_key_env"):
        opened(url=toy.url, api_key_env="MY_KEY")


def test_a_missing_key_or_two_keys_are_refused(serve_toy, opened, monkeypatch):
    url = serve_toy().url
    with pytest.raises(UserError, match="must be set"):
        opened(url=url, api_key_env="MY_KEY")
    monkeypatch.setenv("MY_KEY", SECRET)
    with pytest.raises(UserError, match="keep one"):
        opened(url=url, api_key_env="MY_KEY", client=ClientConfig(headers={"authorization": "x"}))


def test_tls_works_with_a_custom_authority_and_not_without(serve_toy, opened, tmp_path):
    authority, tls, pem = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), tmp_path / "ca.pem"
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    url = serve_toy(tls=tls).url
    with pytest.raises(UserError, match=r"Set client\.ca_file"):
        opened(url=url)
    for text in ("", "no certificate"):
        pem.write_text(text)
        with pytest.raises(UserError, match="no certificate in PEM"):
            opened(url=url, client=ClientConfig(ca_file=str(pem)))
    authority.cert_pem.write_to_path(pem)
    assert opened(url=url, client=ClientConfig(ca_file=str(pem))).model == "toy"


def test_attaching_imports_nothing_heavy():
    code = "import sys, llmbench.engines.preflight, llmbench.engines.telemetry; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "transformers", "numpy", "huggingface_hub"} & set(loaded.split())
