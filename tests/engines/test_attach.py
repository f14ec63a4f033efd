import asyncio
import base64
import socketserver
import ssl
import subprocess
import sys
import threading
import time

import pytest
import trustme

from llmbench.config.client import ClientConfig
from llmbench.core.errors import UserError
from llmbench.engines.process import free_port

SECRET = "dummy-secret-value"


def names(checks):
    return [check.name for check in checks]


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
    with pytest.raises(UserError, match="cannot choose an adapter on the messages API"):
        engine.require_adapters("messages", False)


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


def test_ollamas_default_tag_need_not_be_typed(serve_toy, opened):
    toy = serve_toy(routes={"/v1/models": (200, {"data": [{"id": "smol:latest"}, {"id": "big:8b"}]})})
    engine = opened("openai", url=toy.url, model="smol")
    assert (engine.model, engine.checks) == ("smol:latest", [])


def test_a_gateway_that_fails_without_a_key_is_said_to_need_one(serve_toy, opened):
    with pytest.raises(UserError, match=r"engine\.api_key_env"):
        opened("openai", url=serve_toy(routes={"/v1/models": (500, "Internal Server Error")}).url)


def test_an_adapter_is_no_model_since_sglang_would_run_the_base(serve_toy, opened):
    with pytest.raises(UserError, match="adapter_mix"):
        opened("sglang", url=serve_toy(owner="sglang", adapters=("a",)).url, model="a")


@pytest.mark.parametrize(("name", "owner"), [("openai", "vllm"), ("vllm", "sglang"), ("vllm", "llamacpp")])
def test_the_wrong_dialect_is_pointed_out(serve_toy, opened, name, owner):
    (check,) = opened(name, url=serve_toy(owner=owner).url).checks
    assert f"Use engine={owner}" in check.message


def test_the_users_context_length_holds_beside_a_longer_one_that_is_listed(serve_toy, opened):
    assert opened("openai", url=serve_toy().url, max_model_len=99).max_model_len == 99


def test_one_server_under_two_addresses_is_not_two_replicas(serve_toy, opened):
    url = serve_toy().url
    with pytest.raises(UserError, match="the same API"):
        opened(url=[url, f"{url}/v1"])


def test_https_to_a_plain_port_suggests_http(opened):
    class Refuser(socketserver.StreamRequestHandler):
        def handle(self):
            self.request.recv(9999)
            self.wfile.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    with socketserver.TCPServer(("127.0.0.1", 0), Refuser) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        with pytest.raises(UserError, match="try http://"):
            opened(url=f"https://127.0.0.1:{server.server_address[1]}")


def test_a_closed_port_is_a_plain_error(opened):
    url = f"http://127.0.0.1:{free_port(None)}"
    with pytest.raises(UserError, match=r"did not answer.*set engine\.startup_timeout_s"):
        opened(url=url)
    with pytest.raises(UserError, match=r"not ready within engine\.startup_timeout_s=0\.01"):
        opened(url=url, startup_timeout_s=0.01)


@pytest.mark.parametrize(("name", "path"), [("vllm", "/health"), ("openai", "/v1/models")])
def test_a_startup_timeout_waits_for_an_attached_server_that_is_still_starting(serve_toy, opened, name, path):
    toy, failures = serve_toy(), [(503, "Loading model"), None]  # first it hangs up
    toy.routes[path] = lambda _: failures.pop() if failures else toy.get(path)
    assert (opened(name, url=f"{toy.url}/v1", startup_timeout_s=60).model, failures) == ("toy", [])


@pytest.mark.parametrize(("piece", "message"), [(b"x", "within 0.1 s"), (b"x" * 2**20, "16 MiB")], ids=len)
def test_an_endless_reply_is_cut_off(serve_toy, opened, piece, message):
    def pour(handler):
        handler.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
        while True:
            handler.wfile.write(piece)
            time.sleep(0.002)

    client = ClientConfig(connect_timeout_s=0.1 if len(piece) == 1 else 60)
    with pytest.raises(UserError, match=message):
        opened(url=serve_toy(routes={"/v1/models": pour}).url, client=client)


@pytest.mark.parametrize("lists_models", [True, False])
@pytest.mark.parametrize(
    ("given", "base"),
    [
        ("/v1beta/openai/", "/v1beta/openai"),
        ("/v1/openai/chat/completions", "/v1/openai"),
        ("/api/paas/v4", "/api/paas/v4"),
        ("", ""),
        ("/team", "/team/v1"),
        ("/v2/team", "/v2/team/v1"),
        ("/team/v1/embeddings", "/team/v1"),
    ],
)
def test_a_url_is_a_servers_root_or_the_sdks_base(serve_toy, opened, given, base, lists_models):
    toy = serve_toy(owner="someone", api_prefix=base, lists_models=lists_models)
    engine = opened("openai", url=toy.url + given, model="toy")
    assert engine.target.api_address("/chat/completions") == f"{toy.url}{base}/chat/completions"
    assert (engine.checks, toy.bodies) == ([], [])


def test_a_server_that_a_gateway_mounts_under_an_apis_name_is_the_one_measured(serve_toy, opened):
    toy = serve_toy(routes={"/embeddings/v1/models": (200, {"data": [{"id": "embedder"}]})})
    engine = opened("openai", url=f"{toy.url}/embeddings")
    assert (engine.model, engine.target.url) == ("embedder", f"{toy.url}/embeddings")
    assert opened("openai", url=f"{toy.url}/rerank").target.url == toy.url


@pytest.mark.parametrize(("name", "api"), [("prod", "/chat/completions"), ("chat", ""), ("embeddings", "")])
def test_an_azure_deployment_needs_only_its_url_and_key(serve_toy, opened, monkeypatch, name, api):
    monkeypatch.setenv("MY_KEY", SECRET)
    toy = serve_toy(api_prefix=f"/openai/deployments/{name}", lists_models=False)
    base, query = toy.url + toy.api_prefix, "?api-version=2024-10-21"
    engine = opened("openai", url=base + api + query, api_key_env="MY_KEY")
    assert engine.model == name
    assert engine.target.api_address("/chat/completions") == f"{base}/chat/completions{query}"
    assert {headers["api-key"] for _, headers in toy.seen} == {SECRET}


def test_a_server_with_only_embeddings_is_found_at_its_root(serve_toy, opened):
    toy = serve_toy(lists_models=False, routes={"/embeddings": (422, {"error": "no input"})})
    assert (
        opened("openai", url=toy.url, model="m").target.api_address("/embeddings") == f"{toy.url}/embeddings"
    )


@pytest.mark.parametrize("listing", [{"data": [{"id": "models/m"}, {"id": "models/n"}]}, [{"id": "m"}]])
def test_providers_lists_of_models_raise_no_warning(serve_toy, opened, listing):
    engine = opened("openai", url=serve_toy(routes={"/v1/models": (200, listing)}).url, model="m")
    assert (engine.model, engine.checks) == ("m", [])


def test_anthropics_list_of_models_gets_the_headers_that_it_wants(serve_toy, opened, monkeypatch):
    def models(handler):
        is_known = handler.headers["x-api-key"] == SECRET and handler.headers["anthropic-version"]
        return (200, {"data": [{"id": "m"}]}) if is_known else (401, "")

    monkeypatch.setenv("MY_KEY", SECRET)
    assert (
        opened("openai", url=serve_toy(routes={"/v1/models": models}).url, api_key_env="MY_KEY").model == "m"
    )


def test_a_redirect_is_not_followed_and_its_address_is_given(serve_toy, opened):
    elsewhere = serve_toy()
    moved = (308, "", ("Location", f"{elsewhere.url}/v1/models?key={SECRET}"))
    with pytest.raises(UserError, match=rf"redirects to {elsewhere.url}/v1/models\?key=\*\*\*"):
        opened(url=serve_toy(routes={"/v1/models": moved}).url)
    assert elsewhere.seen == []


def test_an_engine_opens_inside_a_running_event_loop(serve_toy, opened):
    async def in_a_notebook():
        return opened(url=serve_toy().url).model

    assert asyncio.run(in_a_notebook()) == "toy"


def test_sglang_tells_the_settings_that_it_chose_itself(serve_toy, opened):
    about = {
        "speculative_algorithm": "NGRAM",
        "max_running_requests": None,
        "disable_overlap_schedule": True,
        "tp_size": 2,
        "internal_states": [{"effective_max_running_requests_per_dp": 24}] * 2,
    }
    toy = serve_toy(owner="sglang", routes={"/server_info": (200, about)})
    described = opened("sglang", url=toy.url).describe()
    wanted = {"max_model_len": 512, "max_batch": 48, "tensor_parallel": 2, "overlap_scheduling": False}
    assert (described["settings"], described["pads_drafts"]) == (wanted, True)


def test_vllm_tells_its_cache_settings(serve_toy, opened):
    labels = 'cache_dtype="fp8",enable_prefix_caching="False",kv_cache_size_tokens="93184"'
    toy = serve_toy(routes={"/metrics": (200, f"vllm:cache_config_info{{{labels}}} 1.0")})
    wanted = {
        "max_model_len": 512,
        "kv_cache_dtype": "fp8",
        "prefix_caching": False,
        "kv_cache_tokens": 93184,
    }
    assert opened(url=toy.url).describe()["settings"] == wanted


@pytest.mark.parametrize(
    ("algorithm", "limits"), [(None, (512, 506)), ("NGRAM", (512, 506)), ("EAGLE", (508, 502))]
)
def test_sglang_takes_fewer_tokens_than_its_context(serve_toy, opened, algorithm, limits):
    about = {
        "speculative_algorithm": algorithm,
        "speculative_num_steps": 3,
        "speculative_num_draft_tokens": 4,
    }
    engine = opened("sglang", url=serve_toy(owner="sglang", routes={"/server_info": (200, about)}).url)
    assert (engine.max_request_tokens, engine.max_input_tokens) == limits


def test_replicas_must_serve_one_model_and_should_be_alike(serve_toy, opened):
    def replica(model="toy", context=512):
        card = {"id": model, "owned_by": "vllm", "max_model_len": context}
        return serve_toy(routes={"/v1/models": (200, {"data": [card]})}).url

    urls = [replica(), replica()]
    alike = opened(url=urls)
    assert (alike.checks, alike.describe()["replicas"], [each.url for each in alike.targets]) == (
        [],
        urls,
        urls,
    )
    unlike = opened(url=[urls[0], replica(context=256)])
    assert (names(unlike.checks), unlike.max_model_len) == (["replicas_differ"], 256)
    with pytest.raises(UserError, match=r"model is toy at .* and other at"):
        opened(url=[urls[0], replica("other")])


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


@pytest.mark.slow
def test_attaching_imports_nothing_heavy():
    code = "import sys, llmbench.engines.preflight, llmbench.engines.telemetry; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "transformers", "numpy", "huggingface_hub"} & set(loaded.split())
