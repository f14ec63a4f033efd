import json
import shlex
from urllib.parse import quote

import pytest
from omegaconf import OmegaConf

from llmbench.config.compose.secrets import mask_override
from llmbench.config.masking import comparable, config_to_save, masked_keys
from llmbench.core.redaction import MASK, Secrets, body_without_secrets, mask_config, without_quotes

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
        "++workload.category=math_reasoning",
        "answers.scorer=contains",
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


UNLISTED = {
    "sampling": {
        "extra_body": {
            "aws_secret_access_key": f"{SECRET}1",
            "token": "swordfish",
            "auth": {"key": f"{SECRET}2"},
            "extra_headers": {"X-Anything": "letmein"},
            "ticket": [{"for": f"{SECRET}3"}],
            "callback": f"https://example.com/hooks/{SECRET}4/run",
        },
        "extra_args": {"licence": "hunter2"},
        "tools": [{"type": "mcp", "server_url": f"https://example.com/s/{SECRET}5/mcp"}],
    },
    "engine": {
        "url": "https://example.com/0123456789abcdef0123/v1",
        "env": {"DSN": f"{SECRET}6"},
        "args": [
            "--gate",
            f"{SECRET}7",
            f"--ticket={SECRET}8",
            "--loader",
            f'{{"sas": "{SECRET}9"}}',
            "--pw",
            "YWJjZGVmZ2hpamts==",
        ],
        "command": ["docker", "run", "-e", f"LICENCE={SECRET}a", "vllm/vllm-openai:v0.35.0"],
    },
    "workload": {"args": {"dsn": f"{SECRET}b"}},
}
PLANTED = [
    *(f"{SECRET}{each}" for each in "123456789ab"),
    "swordfish",
    "letmein",
    "hunter2",
    "0123456789abcdef0123",
    "YWJjZGVmZ2hpamts",
]


def test_text_under_a_name_that_nobody_listed_is_masked_and_so_is_its_echo():
    saved, echo = str(mask_config(UNLISTED)), Secrets.of_config(UNLISTED).mask(str(UNLISTED))
    assert [each for each in PLANTED if each in saved + echo] == []
    assert "vllm/vllm-openai:v0.35.0" in saved
    assert len(masked_keys(mask_config(UNLISTED))) == len(config_to_save(UNLISTED, {})["masked"]) == 13


def test_settings_stay_readable():
    config = {
        "sampling": {
            "extra_body": {
                "reasoning_effort": "high",
                "service_tier": "priority",
                "chat_template_kwargs": {"enable_thinking": False},
                "grammar": 'root ::= "***" [a-z]+',
                "structured_outputs": {
                    "json": {"type": "object", "properties": {"password": {"const": "x" * 20}}}
                },
            }
        },
        "engine": {
            "url": "https://example.com/openai/deployments/gpt-4o-mini-2024-07-18?api-version=2024-10-21",
            "env": {
                "VLLM_ATTENTION_BACKEND": "FLASH_ATTN_VLLM_V1",
                "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
            },
            "args": shlex.split(
                "--quantization compressed-tensors --kv-cache-dtype=fp8_e4m3 --max-num-batched-tokens 131072 -ctk q8_0 "
                """--mmproj /models/mmproj-f16.gguf --compilation-config '{"level": 3}' --seed -1"""
            ),
            "command": ["python3.11", "-m", "sglang.launch_server"],
        },
        "mlflow": {"tags": {"commit": "3b18e512dba79e4c8300dd08aeb37f8e728b8dad"}},
    }
    assert (config_to_save(config, {}), masked_keys(config)) == (config, [])


@pytest.mark.parametrize(
    "key",
    [
        "+sampling.extra_body.ticket={}",
        "+engine.env.DSN='{}'",
        "engine.args=[--gate,{}]",
        "engine.args='--gate {} --seed 1'",
        "+sampling.extra_body={{a:{{b:{}}}}}",
        "+workload.dsn={}",
        "+answers.scorer.judge={}",
        "+sampling.extra_body.properties.columns={}",
        "+sampling.tools=[{{type:mcp,pin:{}}}]",
        "+workload.tenants={{a:{{sampling:{{extra_body:{{ticket:{}}}}}}}}}",
        "+engine.env.A=a,{}",
        "+engine.env.A=${{oc.env:A,{}}}",
    ],
)
def test_an_override_hides_text_under_a_name_that_nobody_listed(key):
    assert SECRET not in mask_override(key.format(SECRET))


@pytest.mark.parametrize(
    ("override", "masked"),
    [
        ("+workload.tenants={a:{headers:{X:abc},slo:{ttft_ms:5}}}", "{a:{headers:{X:***},slo:{ttft_ms:5}}}"),
        ("engine.args='--seed 1 --api-key abc --stop \"a, b\"'", "[--seed,'1',--api-key,***,--stop,'a, b']"),
        ("+client.headers.X=a,b", "***,***"),
        (
            "engine.url=[http://me:abc@127.0.0.1:1,http://127.0.0.1:2]",
            "[http://***@127.0.0.1:1,http://127.0.0.1:2]",
        ),
    ],
)
def test_a_masked_override_keeps_all_but_its_secrets(override, masked):
    assert mask_override(override).partition("=")[2] == masked


def test_configs_that_differ_in_a_masked_setting_stay_distinct_but_a_new_key_changes_nothing():
    def saved(ticket, key):
        config = {
            "engine": {"args": ["--gate", ticket, "--api-key", key]},
            "client": {"headers": {"X-Key": key}},
        }
        return comparable(config_to_save(config, {}))

    assert saved(SECRET, "old-key") == saved(SECRET, "new-key") != saved(f"{SECRET}2", "old-key")


def test_a_header_that_an_earlier_release_masked_equals_any_value_beside_it():
    before, now = (
        {"client": {"headers": {"X": MASK}}},
        config_to_save({"client": {"headers": {"X": "a"}}}, {}),
    )
    assert comparable(before, now) == comparable(now, before)


def test_a_value_from_the_environment_is_saved_as_its_expression_but_a_models_name_is_shown(monkeypatch):
    monkeypatch.setenv("WORD", "sesame")
    monkeypatch.setenv("MODEL", "org/model")
    written = {
        "engine": {"model": "${oc.env:MODEL}", "url": "http://me:${oc.env:WORD}@127.0.0.1"},
        "client": {"headers": {"Authorization": "Bearer ${oc.env:WORD}"}},
        "sampling": {
            "extra_body": {"format": "${oc.env:WORD}", "copy": "${.format}", "model": "${oc.env:MODEL}"}
        },
    }
    config = OmegaConf.to_container(OmegaConf.create(written), resolve=True)
    saved = config_to_save(config, written)
    assert ("sesame" in str(saved), saved["engine"]) == (False, written["engine"] | {"model": "org/model"})
    assert (saved["client"], saved["sampling"]["extra_body"]["format"]) == (
        written["client"],
        "${oc.env:WORD}",
    )
    assert Secrets.of_config(config, written).mask("sesame for org/model") == "*** for org/model"
    for override in ("+client.headers.A=${oc.env:WORD}", "engine.url=http://me:${oc.env:WORD}@127.0.0.1"):
        assert mask_override(override) == override


def test_a_logged_body_keeps_its_schemas_and_its_routing_but_no_secret():
    schema = {
        "type": "object",
        "properties": {"key": {"type": "string", "description": "Which record to look up"}},
    }
    tools = [{"type": "function", "function": {"name": "look_up_a_record", "parameters": schema}}]
    body = {
        "tools": tools,
        "user": "customer-123456",
        "api_base": f"https://me:{SECRET}@example.com/v1",
        "data_sources": [{"type": "azure_search", "parameters": {"authentication": {"key": SECRET}}}],
        "mcp_servers": [{"url": f"https://example.com/s/{SECRET}/mcp?t={SECRET}"}],
    }
    kept = body_without_secrets(body)
    assert (SECRET in str(kept), "customer" in str(kept), kept["tools"]) == (False, False, tools)
    assert (
        kept["user"]
        == body_without_secrets(body)["user"]
        != body_without_secrets({"user": "other-123456"})["user"]
    )
    assert body_without_secrets(kept) == kept


@pytest.mark.parametrize(
    "saved",
    [
        "9 of 9 requests failed, mostly with: HTTP 500: my prompt",
        "The run is partial: the server stopped answering (my prompt).",
        "The run is partial: The engine ended with status 1. The end of its log:\nmy prompt",
    ],
)
def test_a_servers_words_are_left_out_of_a_message_that_an_earlier_release_saved(saved):
    public = without_quotes(saved)
    assert ("my prompt" in public, public.startswith(saved[:30])) == (False, True)
