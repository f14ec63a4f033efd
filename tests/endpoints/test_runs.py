"""Each API through the command line, against a scripted server."""

import json
import re
import time
from email.utils import formatdate
from pathlib import Path

import pytest

from llmbench.endpoints import ENDPOINTS, endpoint_at
from tests.commands import attached, llmbench
from tests.endpoints.replies import GENERATING, Answer, embeddings, ranking
from tests.endpoints.test_requests import CHATTING, SCHEMA, TOOLS

pytestmark = pytest.mark.slow
SYNTHETIC = ["workload=poisson", "workload.rate=inf", "workload.num_prompts=2", "workload.input_len=20"]
KEY = "sk-0123456789abcdef"


def answering(answer=None, missing_results=0):
    answer = answer or Answer(prompt_tokens=300, cached_tokens=0)

    def script(call):
        endpoint = endpoint_at(call.path)
        if not ENDPOINTS[endpoint].generates:
            count = len(call.body.get("documents") or call.body["input"]) - missing_results
            call.refuse(200, (ranking if "query" in call.body else embeddings)(count, 300))
        elif call.body["stream"]:
            for data in answer.events(endpoint):
                call.send(data)
            call.send(b"", last=True)
        else:
            call.refuse(200, answer.whole(endpoint))

    return script


@pytest.fixture
def run(serve, tmp_path):
    def run_against(script, *overrides, rows=None, workload=SYNTHETIC):
        server = serve(script)
        if rows:
            (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
            workload = ["workload=dataset", f"workload.path={tmp_path / 'rows.jsonl'}"]
        result = llmbench(
            *attached(server, "openai"), *workload, *overrides, folder=tmp_path / str(server.server_port)
        )
        result.calls = server.calls
        return result

    return run_against


def tenant_for_each(endpoints, keys):
    """A mix measures several APIs in one run."""
    workload = f"name:poisson,rate:inf,num_prompts:2,input_len:20,{keys}"
    tenants = (f"+workload.tenants.{each}={{workload:{{{workload},endpoint:{each}}}}}" for each in endpoints)
    return ["workload=mix", *tenants]


@pytest.mark.parametrize("stream", [True, False])
def test_each_generating_api_is_measured_with_no_local_tokenizer(run, stream):
    result = run(answering(), workload=tenant_for_each(GENERATING, f"stream:{stream}"))
    summary = result.summary
    assert (result.status, summary["total_input_tokens"], summary["total_output_tokens"]) == (0, 2400, 24)
    assert all(each["e2el_ms"] > 0 and bool(each.get("ttft_ms")) == stream for each in result.records)
    assert [summary[key] is None for key in ("median_ttft_ms", "median_tpot_ms")] == [not stream] * 2
    assert {call.path for call in result.calls} == {"/v1" + ENDPOINTS[each].path for each in GENERATING}


@pytest.mark.parametrize("endpoint", ["embeddings", "rerank"])
def test_a_batch_reports_inputs_and_tokens_a_second(run, endpoint):
    result = run(answering(), f"workload.endpoint={endpoint}", "workload.batch_size=4")
    summary = result.summary
    assert (result.status, summary["total_inputs"], summary["total_input_tokens"]) == (0, 8, 600)
    assert summary["inputs_per_s"] == pytest.approx(4 * summary["request_throughput"])
    assert (summary["median_ttft_ms"], summary["output_throughput"]) == (None, None)


def test_a_batch_that_comes_back_short_is_a_failure(run):
    result = run(answering(missing_results=1), "workload.endpoint=embeddings", "workload.batch_size=4")
    assert {each["error"] for each in result.records} == {
        "the reply held 3 results, and the request asked for 4"
    }


@pytest.mark.parametrize("override", ["workload.stream=false", "workload.endpoint=embeddings"])
def test_a_limit_on_what_cannot_be_measured_is_an_error(run, override):
    result = run(answering(), override, "slo.ttft_ms=100")
    assert (result.status, result.calls) == (2, [])
    assert "slo.ttft_ms" in result.err


def test_a_whole_reply_to_a_streamed_request_names_the_override(run):
    result = run(lambda call: call.refuse(200, Answer().whole("chat")), "workload.endpoint=chat")
    assert result.summary["completed"] == 0
    assert "workload.stream=false" in result.records[0]["error"]


def test_the_messages_api_gets_its_own_authentication_and_nothing_saves_the_key(run, monkeypatch):
    monkeypatch.setenv("THE_KEY", KEY)
    result = run(answering(), "workload.endpoint=messages", "engine.api_key_env=THE_KEY")
    headers = {name.lower(): value for name, value in result.calls[0].headers.items()}
    assert (headers["x-api-key"], headers["anthropic-version"]) == (KEY, "2023-06-01")
    assert not [
        path for path in result.folder.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()
    ]


@pytest.mark.parametrize("endpoint", CHATTING)
def test_a_live_answer_is_the_next_turns_history(run, endpoint):
    result = run(answering(), f"workload.endpoint={endpoint}", rows=[{"turns": ["one", "two"]}])
    sent = ENDPOINTS[endpoint].read_request(result.calls[1].body).prompt
    assert [each["content"] for each in sent] == ["one", "Héllo 世界", "two"]


def test_images_are_all_different_and_stay_out_of_the_run_folder(run):
    result = run(answering(), workload=tenant_for_each(CHATTING, "images:2,image_size:64"))
    prompts = [ENDPOINTS[endpoint_at(call.path)].read_request(call.body).prompt for call in result.calls]
    contents = [prompt[-1]["content"] for prompt in prompts]
    urls = {
        part["image_url"]["url"] for content in contents for part in content if part["type"] == "image_url"
    }
    assert (len(urls), [each["images"] for each in result.records]) == (12, [2] * 6)
    saved = b"".join(path.read_bytes() for path in result.folder.rglob("*") if path.is_file())
    assert not [url for url in urls if url[-80:].encode() in saved]


def test_the_share_of_valid_answers_is_reported(run, tmp_path):
    def script(call):
        answering(Answer(texts=('{"city": ', '"Oslo"}' if call.number else "3}")))(call)

    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    overrides = [
        "workload.endpoint=chat",
        "workload.num_prompts=4",
        f"sampling.json_schema={tmp_path}/schema.json",
    ]
    result = run(script, *overrides)
    assert (result.summary["completed"], result.summary["valid_share"]) == (4, 0.75)
    assert "output_length" not in result.checks


def test_a_rows_tools_are_sent_beside_the_runs_extra_body_and_its_calls_are_checked(run):
    rows = [{"messages": [{"role": "user", "content": "Weather?"}], "tools": TOOLS}]
    result = run(
        answering(Answer(texts=(), arguments=('{"town"', ":1}"))), "+sampling.extra_body.x=1", rows=rows
    )
    assert result.calls[0].body.items() >= {"x": 1, "tools": TOOLS}.items()
    assert result.records[0].items() >= {"status": "ok", "tool_calls": 1, "valid": False}.items()


def test_a_refused_field_is_named_and_can_be_left_out(run):
    def script(call):
        if "temperature" in call.body:
            return call.refuse(400, {"error": {"message": "Unsupported value", "param": "temperature"}})
        return answering()(call)

    refused = run(script, "workload.endpoint=chat")
    assert "sampling.omit=[temperature]" in refused.out + refused.err
    assert run(script, "workload.endpoint=chat", "sampling.omit=[temperature]").summary["completed"] == 2


def test_a_429_is_reported_apart_with_its_wait_and_never_retried(run):
    headers = ["7", formatdate(time.time() + 3600, usegmt=True), "soon"]
    result = run(
        lambda call: call.refuse(429, {"error": "slow down"}, {"Retry-After": headers[call.number]}),
        "workload.num_prompts=3",
    )
    assert (result.summary["rate_limited"], len(result.calls)) == (3, 3)
    waits_s = sorted(filter(None, (each.get("retry_after_s") for each in result.records)))
    assert waits_s == [7, result.summary["max_retry_after_s"]]
    assert 3000 <= waits_s[1] <= 3600


def test_a_chat_only_providers_refusal_names_the_override(run):
    refused = run(lambda call: call.refuse(404, {"error": {"message": "This is a chat model"}}))
    assert "workload.endpoint=chat" in refused.out + refused.err


def test_a_redirect_gives_its_address_without_the_query(run):
    result = run(lambda call: call.refuse(307, b"", {"Location": "/elsewhere/v1/completions?key=1"}))
    assert "redirects to /elsewhere/v1/completions. " in result.records[0]["error"]


def test_the_manuals_new_api_needs_only_its_module_and_one_entry(run, monkeypatch):
    module = {}
    exec(
        re.search(
            r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/endpoints.md").read_text(), re.S
        )[1],
        module,
    )
    monkeypatch.setitem(ENDPOINTS, "classify", module["ENDPOINT"])
    result = run(answering(), "workload.endpoint=classify", "workload.batch_size=3")
    assert (result.summary["total_inputs"], result.calls[0].path) == (6, "/v1/classify")


def test_a_log_that_mixes_apis_replays_each_row_to_its_own(run):
    bodies = {
        "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}]},
        "/v1/embeddings": {"input": ["a", "b"]},
        "/v1/messages": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9},
        "/v1/rerank": {"query": "q", "documents": ["a", "b", "c"]},
        "/v1/responses": {"input": "Hi"},
    }
    result = run(answering(), rows=[{"url": url, "body": body} for url, body in bodies.items()])
    assert sorted(call.path for call in result.calls) == list(bodies)
    assert (result.summary["completed"], result.summary["total_inputs"]) == (5, 5)


def test_each_tenant_has_its_own_api_model_sampling_and_key(run):
    other = "workload:{name:poisson,rate:inf,num_prompts:1,endpoint:messages},sampling:{temperature:0.5},model:big"
    tenants = [
        "+workload.tenants.a={workload:{name:poisson,rate:inf,num_prompts:1,endpoint:chat}}",
        f"+workload.tenants.b={{{other},headers:{{Authorization:'Bearer {KEY}'}}}}",
    ]
    calls = run(answering(), *tenants, workload=["workload=mix"]).calls
    sent = {
        call.path: (call.body["model"], call.body["temperature"], call.headers.get("x-api-key"))
        for call in calls
    }
    assert sent == {"/v1/chat/completions": ("scripted", 0, None), "/v1/messages": ("big", 0.5, KEY)}
