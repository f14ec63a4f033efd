import json
import time
from collections import Counter
from itertools import cycle
from types import SimpleNamespace

import pytest

from llmbench.config.client import ClientConfig
from llmbench.config.engine import LimitsConfig, SpeculativeConfig
from llmbench.config.sampling import SamplingConfig
from llmbench.core.errors import UserError
from llmbench.core.plan import Conversation, Lane, Plan, Source, Turn
from llmbench.engines.control import Response
from llmbench.engines.preflight import preflight_plan
from llmbench.engines.preflight import server as server_probes
from llmbench.engines.preflight.prober import Prober
from tests.endpoints.replies import Answer

SETTINGS = {
    "frequency_penalty": 0.1,
    "presence_penalty": 0.1,
    "repetition_penalty": 1.1,
    "logit_bias": {5: -1},
    "ignore_eos": True,
    "min_tokens": 100,
    "truncate_prompt_tokens": 200,
}
ALL_APPLIED = dict.fromkeys(SETTINGS, "applied")


SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}]


def plan_of(endpoint="chat", adapters=(), **turn):
    turns = (Turn("Hi", 4, endpoint=endpoint, **{"stream": True} | turn),)
    conversations = tuple(Conversation(str(each), turns, adapter=each) for each in [None, *adapters])
    return Plan.of(Lane(conversations, Source("test", "test")))


def findings(engine, sampling, adapters=(), endpoint="chat"):
    return preflight_plan(engine, plan_of(endpoint, adapters), SamplingConfig(**sampling), {})


def outcomes(engine, sampling=SETTINGS, adapters=(), endpoint="chat"):
    return {each.setting: each.outcome for each in findings(engine, sampling, adapters, endpoint)}


def test_with_no_setting_in_use_nothing_is_sent(serve_toy, opened):
    toy = serve_toy()
    assert outcomes(opened(url=toy.url), {"temperature": 0.7, "top_p": 0.9}) == {}
    assert toy.bodies == []


@pytest.mark.parametrize("endpoint", ["chat", "completions"])
def test_a_good_server_shows_every_setting_applied(serve_toy, opened, endpoint):
    engine = opened(url=serve_toy(adapters=("a",), speculates=True).url)
    found = outcomes(engine, SETTINGS | {"extra_args": {"depth": 1}}, ["a"], endpoint)
    assert found == ALL_APPLIED | dict.fromkeys(["extra_args", "adapter a", "speculation"], "applied")


def test_one_penalty_costs_under_a_hundred_tokens_and_the_next_job_one(serve_toy, opened):
    toy = serve_toy()
    engine = opened(url=toy.url)
    for penalty, most_tokens in ((0.5, 99), (1.0, 1)):
        toy.bodies.clear()
        engine.fresh_cache()
        assert outcomes(engine, {"frequency_penalty": penalty}) == {"frequency_penalty": "applied"}
        assert 0 < sum(body["max_completion_tokens"] for body in toy.bodies) <= most_tokens


def test_the_probes_of_several_settings_share_their_plain_requests(serve_toy, opened):
    toy = serve_toy(adapters=("a",))
    found = outcomes(opened(url=toy.url), {"repetition_penalty": 1.1, "extra_args": {"depth": 1}}, ["a"])
    assert set(found.values()) == {"applied"}
    # For each setting its own value and five tries, and five without.
    assert len(toy.bodies) == 3 * (1 + 5) + 5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("traits", "tries"),
    [({"noise": 0.1}, 20), ({"noise": 0.5}, 60), ({"takes_turns": 2}, 2), ({"takes_turns": 3}, 3)],
)
def test_noise_is_not_taken_for_an_effect(serve_toy, opened, monkeypatch, traits, tries):
    """The toy is called directly, which makes hundreds of seeded preflights quick."""
    settings = {"frequency_penalty": 0.5, "logit_bias": {5: -1}, "ignore_eos": True, "extra_args": {"a": 1}}
    toy = serve_toy(adapters=("a",), ignores=(*settings, "vllm_xargs", "model"), **traits)
    engine, found = opened(url=toy.url), Counter()

    def answer(path, body, *_):
        status, events = toy.post(json.loads(body))
        return Response(status, events.encode())

    monkeypatch.setattr(engine.control, "request", answer)
    for toy.seed in range(tries):
        engine.probe_replies.clear()
        found.update(outcomes(engine, settings, ["a"]).values())
    assert found["not_shown"] >= tries
    assert found["applied"] <= found.total() // 100


def test_noise_late_in_a_reply_does_not_hide_an_early_effect(serve_toy, opened):
    toy = serve_toy()
    generate = toy._generate
    toy._generate = lambda *request: ([*generate(*request)[0][:-1], len(toy.bodies)], "length")
    assert outcomes(opened(url=toy.url), {"repetition_penalty": 1.1}) == {"repetition_penalty": "applied"}


@pytest.mark.parametrize(
    ("sampling", "ignores", "outcome"),
    [
        ({"json_schema": SCHEMA}, (), "applied"),
        ({"json_schema": SCHEMA}, ("response_format",), "ignored"),
        ({"json_schema": SCHEMA | {"required": ["other"]}}, (), "not_shown"),
        ({"tools": TOOLS}, ("tool_choice",), "applied"),
        ({"tools": TOOLS}, ("tools",), "ignored"),
        ({"tools": TOOLS, "tool_choice": "look_up"}, (), "applied"),
        ({"tools": TOOLS, "tool_choice": "required"}, ("tool_choice",), "ignored"),
    ],
)
def test_a_schema_or_tools_must_show_in_the_answer(serve_toy, opened, sampling, ignores, outcome):
    assert outcomes(opened(url=serve_toy(ignores=ignores).url), sampling) == {next(iter(sampling)): outcome}


def test_a_schema_is_probed_on_a_responses_api_that_takes_no_limit_under_16(serve_toy, opened):
    def respond(handler):
        is_refused = json.loads(handler.sent)["max_output_tokens"] < 16
        answer = b"".join(Answer(texts=('{"n": 1}',)).events("responses")).decode()
        return (400, {"error": "Expected a value >= 16"}) if is_refused else (200, answer)

    engine = opened("openai", url=serve_toy(routes={"/v1/responses": respond}).url)
    assert outcomes(engine, {"json_schema": SCHEMA}, endpoint="responses") == {"json_schema": "applied"}


def test_a_setting_that_only_rows_have_is_probed_and_warned_of(serve_toy, opened):
    plan = plan_of(sampling={"frequency_penalty": 0.5, "presence_penalty": 0, "ignore_eos": True})
    engine = opened(url=serve_toy(ignores=("frequency_penalty",)).url)
    penalty, length = preflight_plan(engine, plan, SamplingConfig(), {})
    assert (penalty.setting, penalty.outcome, length.outcome) == ("frequency_penalty", "not_shown", "applied")
    assert "ignored the value in the file's rows" in penalty.detail


def test_each_tenant_is_probed_with_its_own_sampling_and_headers(serve_toy, opened):
    toy, plan = serve_toy(), plan_of()
    engine = opened(url=toy.url)
    tenants = {
        name: SimpleNamespace(sampling=SamplingConfig(**own), model=None, headers={"X-Tenant": name})
        for name, own in (("chat", {}), ("batch", {"ignore_eos": True}))
    }
    toy.seen.clear()
    (found,) = preflight_plan(
        engine,
        Plan(tuple(Lane(plan.conversations, plan.source, tenant=name) for name in tenants)),
        SamplingConfig(),
        tenants,
    )
    assert (found.setting, found.outcome) == ("ignore_eos of tenant batch", "applied")
    assert {headers["X-Tenant"] for _, headers in toy.seen} == {"batch"}


def test_on_embeddings_only_what_applies_to_them_is_probed(serve_toy, opened):
    def embed(handler):
        body = json.loads(handler.sent)
        tokens = min(len(body["input"][0]), body.get("truncate_prompt_tokens", 999))
        vector = [0.5, float(body["model"] == "a")]
        return 200, {"data": [{"index": 0, "embedding": vector}], "usage": {"prompt_tokens": tokens}}

    toy = serve_toy(adapters=("a", "b"), speculates=True, routes={"/v1/embeddings": embed})
    found = outcomes(opened(url=toy.url), SETTINGS, ["a", "b"], "embeddings")
    # No server is known to choose an adapter on this API, so one that shows no effect stops the run.
    assert found == {"truncate_prompt_tokens": "applied", "adapter a": "applied", "adapter b": "ignored"}


def test_a_slow_upload_is_told_from_a_slow_model(serve_toy, opened, monkeypatch):
    clock = SimpleNamespace(now_s=0.0, bytes_per_s=1e6)

    def slow_link(handler):
        clock.now_s += 0.5 + len(handler.sent) / clock.bytes_per_s
        return toy.post(json.loads(handler.sent))

    toy = serve_toy(routes={"/v1/chat/completions": slow_link})
    prober = Prober(opened(url=toy.url), SamplingConfig(), "chat")
    monkeypatch.setattr(server_probes, "time", SimpleNamespace(monotonic=lambda: clock.now_s))
    assert server_probes.upload_bytes_per_s(prober, 200_000) == pytest.approx(1e6)
    clock.bytes_per_s = 1e9
    assert server_probes.upload_bytes_per_s(prober, 200_000) is None


@pytest.mark.slow
@pytest.mark.parametrize("setting", SETTINGS)
def test_a_server_that_ignores_one_setting_is_caught(serve_toy, opened, setting):
    assert outcomes(opened(url=serve_toy(ignores=(setting,)).url)) == ALL_APPLIED | {setting: "ignored"}


@pytest.mark.parametrize(("setting", "status"), list(zip(SETTINGS, cycle([400, 200]))))
def test_a_refusal_is_reported_in_the_servers_words(serve_toy, opened, setting, status):
    engine = opened(url=serve_toy(refuses=(setting,), refusal_status=status).url)
    found = findings(engine, SETTINGS)
    (stop,) = [each for each in found if each.outcome in ("rejected", "ignored")]
    assert (stop.setting, stop.outcome) == (setting, "rejected")
    assert f"{setting} is not supported here" in stop.detail


def test_min_p_has_a_verdict_only_when_it_is_refused(serve_toy, opened):
    sampling = {"min_p": 0.1, "temperature": 1}
    assert outcomes(opened(url=serve_toy().url), sampling) == {}
    assert outcomes(opened(url=serve_toy(refuses=("min_p",)).url), sampling) == {"min_p": "rejected"}


def test_a_server_that_reads_only_the_start_of_a_large_bias_is_caught(serve_toy, opened):
    sampling, limits = {"logit_bias": dict.fromkeys(range(100, 5000), -100)}, LimitsConfig(4900)
    whole = serve_toy()
    assert outcomes(opened(url=whole.url, limits=limits), sampling) == {"logit_bias": "applied"}
    assert max(len(body.get("logit_bias", ())) for body in whole.bodies) == 4900
    assert outcomes(opened(url=serve_toy(bias_entries_read=300).url), sampling) == {"logit_bias": "ignored"}


def test_a_confident_model_is_not_taken_for_a_server_that_ignores_presence(serve_toy, opened):
    assert outcomes(opened(url=serve_toy(margin=12).url)) == ALL_APPLIED | {"presence_penalty": "not_shown"}


def test_a_server_that_never_repeats_itself_proves_no_penalty_either_way(serve_toy, opened):
    unclear = {setting: "not_shown" for setting in SETTINGS if setting.endswith("penalty")}
    assert outcomes(opened(url=serve_toy(noise=1).url)) == ALL_APPLIED | unclear
    found = outcomes(opened(url=serve_toy(noise=1, ignores=("logit_bias",)).url))
    assert found["logit_bias"] == "not_shown"


@pytest.mark.parametrize("fails_every", [1, 2, 3])
def test_an_overloaded_server_stops_nothing(serve_toy, opened, fails_every):
    assert set(outcomes(opened(url=serve_toy(fails_every=fails_every).url)).values()) <= {
        "applied",
        "not_shown",
    }


def test_a_server_that_refuses_everything_blames_no_setting(serve_toy, opened):
    assert set(outcomes(opened(url=serve_toy(refuses=("stream",)).url)).values()) == {"not_shown"}


def test_a_server_that_hangs_is_waited_for_once(serve_toy, opened):
    toy = serve_toy(routes={"/v1/chat/completions": lambda _: time.sleep(3)})
    found = outcomes(opened(url=toy.url, client=ClientConfig(idle_timeout_s=0.2)))
    assert set(found.values()) == {"not_shown"}
    assert sum("completions" in path for path, _ in toy.seen) <= 1


@pytest.mark.parametrize(
    ("traits", "outcome"),
    [
        ({}, "rejected"),
        ({"adapters": ("a",), "ignores": ("model",)}, "not_shown"),
        ({"checks_names": False, "ignores": ("model",)}, "ignored"),
    ],
)
def test_an_adapter_that_changes_nothing_stops_a_run_only_on_proof(serve_toy, opened, traits, outcome):
    assert outcomes(opened(url=serve_toy(**traits).url), {}, ["a"]) == {"adapter a": outcome}


def test_an_adapter_that_changes_nothing_stops_a_run_on_a_server_that_is_not_known_to_apply_it(
    serve_toy, opened
):
    toy = serve_toy(owner="acme", adapters=("a",), ignores=("model",))
    (finding,) = findings(opened("openai", url=toy.url), {}, ["a"])
    assert (finding.outcome, "not known to choose an adapter on the chat API" in finding.detail) == (
        "ignored",
        True,
    )


@pytest.mark.parametrize("name", ["sglang", "openai"])
def test_sglang_is_never_asked_for_an_adapter_on_responses(serve_toy, opened, name):
    engine = opened(name, url=serve_toy(owner="sglang", adapters=("a",)).url)
    engine.require_adapters("responses", names_adapters=False)
    with pytest.raises(UserError, match="would run the base model"):
        engine.require_adapters("responses", names_adapters=True)


def test_a_default_that_an_unknown_server_refuses_is_left_out_but_the_users_own_value_is_not(
    serve_toy, opened
):
    def gateway(handler):
        if "presence_penalty" in (body := json.loads(handler.sent)):
            return 400, {"error": {"message": "ollama does not support parameters: ['presence_penalty']"}}
        return toy.post(body)

    toy = serve_toy(owner="openai", routes={"/v1/chat/completions": gateway})
    engine = opened("openai", url=toy.url)
    assert outcomes(engine, {}) == {"presence_penalty": "left_out"}
    assert "presence_penalty" not in engine.request_format(SamplingConfig(), "chat").settings().fields
    assert outcomes(engine, {"presence_penalty": 0.5}) == {"presence_penalty": "rejected"}


def test_custom_arguments_that_change_nothing_are_a_warning(serve_toy, opened):
    engine = opened(url=serve_toy(ignores=("vllm_xargs",)).url)
    assert outcomes(engine, {"extra_args": {"depth": 1}}) == {"extra_args": "not_shown"}


@pytest.mark.parametrize(("method", "outcome"), [("draft", "ignored"), ("ngram", "not_shown")])
def test_still_counters_are_proof_only_where_a_draft_was_certain(
    opened, toy_command, monkeypatch, method, outcome
):
    monkeypatch.setattr("llmbench.engines.preflight.probes.COUNTER_LAG_S", 0)
    engine = opened(
        command=toy_command, args=["speculation"], speculative=SpeculativeConfig(method, 3, "small")
    )
    assert outcomes(engine, {}) == {"speculation": outcome}
