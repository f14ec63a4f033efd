"""The API over real HTTP, on a tiny model with adapters, n-gram speculation and logits processors."""

import asyncio
import json
import time

import aiohttp
import openai
import psutil
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from tests.embedded.support import (
    BOS,
    EOS,
    byte_tokenizer,
    call,
    outputs,
    reference_model,
    request,
    running_server,
    wait_until,
)

# The OpenAI client calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

TOKENIZER = byte_tokenizer()
A, B = TOKENIZER.encode("ab", add_special_tokens=False)
LETTERS = dict.fromkeys(map(str, range(A, A + 26)), 100)
HELLO = [{"role": "user", "content": "Hello"}]
CONTEXT = 8000


@pytest.fixture(scope="module")
def url(tiny_model, tiny_adapters):
    flags = [
        *("--model", tiny_model, "--served-model-name=tiny", "--device=cpu", "--dtype=float32"),
        *(f"--max-model-len={CONTEXT}", "--max-batch=4", f"--lora=plain={tiny_adapters['plain']}"),
        *("--speculative-method=ngram", "--speculative-tokens=3", "--ngram-min=1"),
        "--logits-processor=llmbench.embedded.processors:NoRepeatNGram",
        "--logits-processor=tests.embedded.faulty_processor:FailAfter",
    ]
    with running_server(*flags) as (url, _):
        yield url


@pytest.fixture
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def complete(url, **fields):
    body = {"model": "tiny", "prompt": "Hi", "max_tokens": 8, "temperature": 0, "return_token_ids": True}
    status, text = call(f"{url}/v1/completions", body | fields)
    if status != 200 or not fields.get("stream"):
        return status, json.loads(text)
    *events, done, tail = text.split("\n\n")
    assert (done, tail) == ("data: [DONE]", "")
    return status, [json.loads(event.removeprefix("data: ")) for event in events]


def choice(url, **fields):
    status, reply = complete(url, **fields)
    assert status == 200, reply
    return reply["choices"][0]


def metrics(url):
    return {
        sample.name.removeprefix("vllm:") + sample.labels.get("position", ""): sample.value
        for family in text_string_to_metric_families(call(f"{url}/metrics")[1])
        for sample in family.samples
    }


def test_the_openai_client_gets_the_same_chat_reply_streamed_and_whole(client):
    params = {
        "model": "tiny",
        "messages": HELLO,
        "max_completion_tokens": 12,
        "seed": 1,
        "logit_bias": LETTERS,
    }
    whole = client.chat.completions.create(**params)
    role, *chunks, usage = client.chat.completions.create(
        **params, stream=True, stream_options={"include_usage": True}
    )
    assert role.choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.choices[0].message.content
    assert len(whole.choices[0].message.content) == whole.usage.completion_tokens == 12
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (usage.choices, usage.usage) == ([], whole.usage)
    assert whole.usage.prompt_tokens_details.cached_tokens == 0


def test_probabilities_equal_those_of_transformers_before_any_bias_and_under_speculation(url, tiny_model):
    prompt = [A, B] * 4
    fields = {"prompt": prompt, "logprobs": 3, "logit_bias": {A: 100}, "max_tokens": 12}
    _, reply = complete(url, **fields)
    assert reply["metrics"]["speculative_decoding"]["num_accepted_draft_tokens"] > 0
    with torch.no_grad():
        logits = reference_model(tiny_model)(torch.tensor([prompt + [A] * 11])).logits
    expected = logits[0, -12:].log_softmax(-1)
    found = reply["choices"][0]["logprobs"]
    assert (found["tokens"], found["text_offset"]) == (["a"] * 12, list(range(12)))
    assert found["token_logprobs"] == pytest.approx(expected[:, A].tolist(), abs=1e-4)
    _, events = complete(url, **fields, stream=True)
    assert [at for each in events for at in each["choices"][0]["logprobs"]["text_offset"]] == list(range(12))


def test_the_openai_client_gets_the_likeliest_tokens_of_a_chat_reply(client, tiny_model):
    params = {"model": "tiny", "messages": HELLO, "max_tokens": 1, "temperature": 0}
    assert client.chat.completions.create(**params).choices[0].logprobs is None
    [first] = (
        client.chat.completions.create(**params, logprobs=True, top_logprobs=5).choices[0].logprobs.content
    )
    prompt = TOKENIZER.encode("<s>user: Hello\nassistant:", add_special_tokens=False)
    with torch.no_grad():
        top = reference_model(tiny_model)(torch.tensor([prompt])).logits[0, -1].log_softmax(-1).topk(5)
    assert [each.logprob for each in first.top_logprobs] == pytest.approx(top.values.tolist(), abs=1e-4)
    assert [each.token for each in first.top_logprobs] == [TOKENIZER.decode(each) for each in top.indices]
    assert (first.token, first.logprob) == (first.top_logprobs[0].token, first.top_logprobs[0].logprob)


def test_custom_arguments_in_extra_body_reach_a_logits_processor(client):
    def text(**extra_body):
        return (
            client.completions.create(
                model="tiny", prompt="Hi", temperature=0, logit_bias={A: 100, B: 50}, extra_body=extra_body
            )
            .choices[0]
            .text
        )

    assert text() == "a" * 16
    assert text(vllm_xargs={"no_repeat_ngram_size": 3}).startswith("aaabaa")


def test_the_openai_client_sees_models_and_errors(client, tiny_model):
    base, adapter = client.models.list().data
    assert (base.id, base.owned_by, base.root, base.max_model_len) == (
        "tiny",
        "llmbench",
        tiny_model,
        CONTEXT,
    )
    assert (adapter.id, adapter.parent) == ("plain", "tiny")
    with pytest.raises(openai.NotFoundError, match="`absent` does not exist"):
        client.completions.create(model="absent", prompt="Hi")
    with pytest.raises(openai.BadRequestError, match="at least one message"):
        client.chat.completions.create(model="tiny", messages=[])


def test_version_names_the_settings_in_effect(url):
    reply = json.loads(call(f"{url}/version")[1])
    settings = {"device": "cpu", "dtype": "float32", "max_batch": 4, "threads": 1}
    assert reply == {"version": reply["version"], **settings}


def test_the_chat_template_and_its_first_token_are_applied_once(url):
    expected = TOKENIZER.encode("user: Hello\nassistant:")
    assert expected.count(BOS) == 1
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    for body in ({"messages": HELLO}, {"messages": parts}, {"prompt": "user: Hello\nassistant:"}):
        reply = json.loads(call(f"{url}/tokenize", body)[1])
        assert reply == {"count": len(expected), "max_model_len": CONTEXT, "tokens": expected}
    body = {"messages": HELLO, "max_tokens": 1, "return_token_ids": True}
    assert json.loads(call(f"{url}/v1/chat/completions", body)[1])["prompt_token_ids"] == expected


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"frequency_penalty": -1.5},
        {"presence_penalty": -2},
        {"repetition_penalty": 0.3},
        {"temperature": 1.5, "seed": 3, "top_k": 9},
        {"temperature": 1.5, "seed": 3, "top_p": 0.5},
        {"temperature": 1.5, "seed": 3, "min_p": 0.3},
    ],
)
def test_settings_and_the_adapter_reach_the_engine(url, tiny_engine, settings):
    served = choice(url, prompt=[1, 2, 3], model="plain", lora_path="plain", max_tokens=24, **settings)
    assert [served["token_ids"]] == outputs(tiny_engine, [request([1, 2, 3], 24, "plain", **settings)])


def test_nulls_neutral_values_and_unknown_fields_change_nothing(url):
    neutral = {"top_k": -1, "n": 1, "logprobs": None, "stop": None, "logit_bias": None, "vllm_xargs": {}}
    assert choice(url, **neutral, prompt=["Hi"], cache_salt="x", unheard_of=1) == choice(url)


def test_a_stop_string_is_cut_from_the_text_but_not_before_min_tokens(url):
    stopped = choice(url, logit_bias={A: 100}, stop="aaa")
    assert (stopped["text"], stopped["finish_reason"], stopped["stop_reason"]) == ("", "stop", "aaa")
    assert len(choice(url, logit_bias={A: 100}, stop=["aaa"], min_tokens=5)["token_ids"]) == 6


def test_a_token_without_text_still_has_its_event(url):
    _, events = complete(url, logit_bias={EOS: 100}, ignore_eos=True, max_tokens=2, stream=True)
    assert [(e["choices"][0]["text"], e["choices"][0]["token_ids"]) for e in events] == [("", [EOS])] * 2


def test_truncation_keeps_the_end_of_a_long_prompt(url):
    prompt = [index % 256 for index in range(100_000)]
    assert choice(url, prompt=prompt, truncate_prompt_tokens=5)["prompt_token_ids"] == prompt[-5:]
    kept = choice(url, prompt=prompt, truncate_prompt_tokens=5, truncation_side="right")
    assert kept["prompt_token_ids"] == prompt[:5]


def test_speculation_is_reported_alike_per_request_and_in_the_counters(url):
    before = metrics(url)
    # Two drafts of three are accepted whole. Then only one more drafted token fits the reply.
    options = {"include_usage": True, "continuous_usage_stats": True}
    _, (*steps, last) = complete(
        url, prompt=[A, A], logit_bias={A: 100}, max_tokens=11, stream=True, stream_options=options
    )
    assert [step["choices"][0]["text"] for step in steps] == ["a", "aaaa", "aaaa", "aa"]
    assert [step["usage"]["completion_tokens"] for step in steps] == [1, 5, 9, 11]
    assert last["metrics"]["speculative_decoding"] == {
        "mean_acceptance_length": 1 + 7 / 3,
        "draft_acceptance_rate": 1.0,
        "acceptance_histogram": [0, 1, 0, 2],
        "num_spec_steps": 3,
        "num_accepted_draft_tokens": 7,
        "num_draft_tokens": 7,
        "num_spec_tokens": 3,
    }
    assert {name: value - before[name] for name, value in metrics(url).items() if "_total" in name} == {
        "prompt_tokens_total": 2,
        "generation_tokens_total": 11,
        "spec_decode_num_drafts_total": 3,
        "spec_decode_num_draft_tokens_total": 7,
        "spec_decode_num_accepted_tokens_total": 7,
        "spec_decode_num_accepted_tokens_per_pos_total0": 3,
        "spec_decode_num_accepted_tokens_per_pos_total1": 2,
        "spec_decode_num_accepted_tokens_per_pos_total2": 2,
    }


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": []}, "empty"),
        ({"prompt": None}, "one text"),
        ({"prompt": ["a", "b"]}, "one text"),
        ({"prompt": [258]}, "token id 258"),
        ({"prompt": [-1]}, "token id -1"),
        ({"prompt": "x" * 2_000_001}, "characters"),
        ({"prompt": [1] * (CONTEXT - 7)}, "maximum context length is 8000"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"min_tokens": 9}, "min_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "malformed"),
        ({"top_p": 0}, "top_p must be in (0, 1]"),
        ({"top_k": -2}, "top_k"),
        ({"frequency_penalty": 3}, "frequency_penalty must be in [-2, 2]"),
        ({"presence_penalty": "high"}, "presence_penalty"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"logit_bias": {"258": 1}}, "token id 258"),
        ({"logit_bias": {"word": 1}}, "logit_bias"),
        ({"logit_bias": {"1": 101}}, "[-100, 100]"),
        ({"stop": [""]}, "stop"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"n": 2}, "`n`"),
        ({"logprobs": 21}, "logprobs"),
        ({"top_logprobs": 2}, "needs logprobs=true"),
        ({"lora_path": "plain"}, "lora_path must equal model"),
        ({"stream_options": {"include_usage": True}}, "stream=true"),
        ({"vllm_xargs": {"mine": 1}}, "No loaded logits processor takes the vllm_xargs ['mine']"),
        ({"vllm_xargs": {"no_repeat_ngram_size": {"a": 1}}}, "vllm_xargs"),
        ({"vllm_xargs": {"no_repeat_ngram_size": 0}, "stream": True}, "must be a positive integer"),
    ],
)
def test_a_bad_request_is_a_400_that_names_the_cause(url, fields, cause):
    status, reply = complete(url, **fields)
    assert (status, reply["error"]["code"], reply["error"]["type"]) == (400, 400, "BadRequestError")
    assert cause in reply["error"]["message"]


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [("/v1/completions", b"{", 400), ("/v1/completions", b'{"prompt":"\xff"}', 400), ("/absent", None, 404)],
)
def test_other_errors_have_the_same_shape(url, path, body, status):
    actual, text = call(url + path, body)
    assert actual == json.loads(text)["error"]["code"] == status


def test_a_failure_during_generation_is_an_error_and_not_a_short_reply(url):
    status, reply = complete(url, vllm_xargs={"fail_after": 2})
    assert (status, reply["error"]["type"]) == (500, "InternalServerError")
    _, events = complete(url, vllm_xargs={"fail_after": 2}, stream=True)
    assert "on purpose" in events[-1]["error"]["message"]


@pytest.mark.parametrize("stream", [True, False])
def test_a_disconnect_frees_the_slot_and_the_queue(url, stream):
    body = {"prompt": [1], "max_tokens": CONTEXT - 1, "ignore_eos": True, "stream": stream}

    def load():
        now = metrics(url)
        return now["num_requests_running"], now["num_requests_waiting"], now["kv_cache_usage_perc"] > 0

    async def hang_up():
        async with aiohttp.ClientSession() as session:
            posts = [asyncio.create_task(session.post(f"{url}/v1/completions", json=body)) for _ in range(6)]
            await asyncio.to_thread(wait_until, lambda: load() == (4, 2, True))
            for post in posts:
                post.cancel()

    before = metrics(url)["generation_tokens_total"]
    asyncio.run(hang_up())
    wait_until(lambda: load() == (0, 0, False))
    assert metrics(url)["generation_tokens_total"] - before < 3 * CONTEXT  # the six asked for twice as many


def test_hundreds_of_queued_requests_each_get_their_own_reply(url):
    async def ask(session, token):
        body = {"prompt": [token], "max_tokens": 2, "logit_bias": {token: 100}, "return_token_ids": True}
        async with session.post(f"{url}/v1/completions", json=body) as response:
            return (await response.json())["choices"][0]["token_ids"]

    async def ask_all():
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            return await asyncio.gather(*(ask(session, token) for token in range(256)))

    assert asyncio.run(ask_all()) == [[token] * 2 for token in range(256)]


def test_an_idle_engine_uses_no_cpu(url):
    complete(url)
    children = [each for each in psutil.Process().children() if each.status() != psutil.STATUS_ZOMBIE]
    (server,) = [each for each in children if url.rpartition(":")[2] in each.cmdline()]
    before_s = sum(server.cpu_times()[:2])
    time.sleep(0.5)
    assert sum(server.cpu_times()[:2]) - before_s < 0.1
