import json
from urllib.parse import quote

import pytest

from llmbench.core.redaction import MASK, Secrets, mask_config, mask_override, masked_keys

SECRET = "s3cr3t-dummy-value"


@pytest.mark.parametrize(
    "override",
    [
        f"+workload.tenants.chat.headers.X-Tenant={SECRET}",
        f"+workload.tenants.chat.headers={{X-Tenant:{SECRET}}}",
        f"+workload.tenants={{chat:{{workload:{{name:poisson}}, headers:{{X-Tenant:{SECRET}}}}}}}",
        f"+engine={{env:{{HF_TOKEN:{SECRET}}}}}",
        f"+client.headers.Authorization=Bearer {SECRET}",
        f"client.headers={SECRET}",
        f"+hydra.job.env_set.MY_KEY={SECRET}",
        f"hydra.sweeper.storage=postgresql://me:{SECRET}@127.0.0.1/trials",
        f"+sampling.extra_body.api_key={SECRET}",
        f"engine.url=[http://127.0.0.1:1,http://me:{SECRET}@127.0.0.1:2]",
        f"engine.url=[http://127.0.0.1:1?key=a,http://127.0.0.1:2?key={SECRET}]",
        f"engine.url=http://me:{SECRET}/with-a-slash@127.0.0.1:1",
        f"engine.url=me:{SECRET}@127.0.0.1:1",
        f"engine.command='docker run -e HF_TOKEN={SECRET} image'",
        rf"engine.args=--api-key\={SECRET}",
        rf"engine.url=me\:{SECRET}@127.0.0.1\:1",
        f"engine.args=[-hft,{SECRET}]",
    ],
)
def test_an_override_hides_a_secret_in_any_form(override):
    assert SECRET not in mask_override(override)
    assert mask_override(override).startswith(override.partition("=")[0])


@pytest.mark.parametrize(
    "override",
    [
        "engine.url=http://127.0.0.1:8000/accounts/@team/v1",
        "engine.url=[http://127.0.0.1:1,http://127.0.0.1:2]",
        "engine.url='http://127.0.0.1:1/openai/deployments/chat?api-version=2024-10-21'",
        "+workload.tenants.chat.workload={name:poisson,rate:2}",
        "+sampling.extra_body={bos_token:x,prompt_cache_key:y}",
        "+workload.columns.api_key=user_key",
        "engine.args=[--max-num-batched-tokens,4096]",
    ],
)
def test_an_ordinary_override_stays_readable(override):
    assert mask_override(override) == override


def test_a_saved_config_loses_its_secrets_and_can_name_them():
    config = {
        "engine": {
            "url": ["http://127.0.0.1:1", f"http://me:{SECRET}-url@127.0.0.1:2"],
            "command": ["env", f"HF_TOKEN={SECRET}-command", "vllm"],
        },
        "workload": {"tenants": {"chat": {"headers": {"X-Key": f"{SECRET}-tenant", "X-Pin": 12345678}}}},
        "sampling": {"stop": [MASK]},
    }
    saved = mask_config(config)
    assert SECRET not in str(saved)
    assert "12345678" not in str(saved)
    headers = [f"workload.tenants.chat.headers.{name}" for name in ("X-Key", "X-Pin")]
    assert (masked_keys(config), masked_keys(saved)) == ([], ["engine.url", "engine.command", *headers])
    echo = f"{SECRET}-url {SECRET}-command {SECRET}-tenant 12345678"
    assert Secrets.of_config(config).mask(echo) == "*** *** *** ***"


@pytest.mark.parametrize(
    "echo",
    [str, json.dumps, lambda key: json.dumps(key).replace("/", r"\/"), lambda key: quote(key, safe="")],
)
def test_an_echo_is_masked_however_it_is_escaped_and_wherever_it_is_cut(echo):
    key = 'abcdefgh/1234+"5678"=='
    secrets, message = Secrets.of([key]), f"bad key {echo(key)}"
    for length in range(len("bad key ") + 7, len(message) + 1):
        assert secrets.mask(message[:length]).replace('"', "") == "bad key ***"


def test_one_cookie_of_several_is_masked():
    secrets = Secrets.of_config({"engine": {}, "client": {"headers": {"Cookie": f"id={SECRET}; a=b"}}})
    assert secrets.mask(f"no session {SECRET} here") == "no session *** here"
