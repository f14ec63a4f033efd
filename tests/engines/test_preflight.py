import time

import pytest

from llmbench.config.client import ClientConfig
from llmbench.config.engine import LimitsConfig, SpeculativeConfig
from llmbench.config.sampling import SamplingConfig
from llmbench.engines.preflight import run_preflight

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


def outcomes(engine, sampling=SETTINGS, adapters=(), endpoint="chat"):
    verdicts = run_preflight(engine, SamplingConfig(**sampling), endpoint, adapters)
    return {verdict.setting: verdict.outcome for verdict in verdicts}


def test_with_no_setting_in_use_nothing_is_sent(serve_toy, opened):
    toy = serve_toy()
    assert outcomes(opened(url=toy.url), {"temperature": 0.7, "top_p": 0.9}) == {}
    assert toy.bodies == []


@pytest.mark.parametrize("endpoint", ["chat", "completions"])
def test_a_good_server_shows_every_setting_applied(serve_toy, opened, endpoint):
    engine = opened(url=serve_toy(adapters=("a",), speculates=True).url)
    found = outcomes(engine, SETTINGS | {"extra_args": {"depth": 1}}, ["a"], endpoint)
    assert found == ALL_APPLIED | dict.fromkeys(["extra_args", "adapter a", "speculation"], "applied")


def test_one_penalty_costs_a_few_dozen_tokens(serve_toy, opened):
    toy = serve_toy()
    outcomes(opened(url=toy.url), {"frequency_penalty": 0.5})
    assert sum(body["max_completion_tokens"] for body in toy.bodies) <= 32


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_server_that_ignores_one_setting_is_caught(serve_toy, opened, setting):
    assert outcomes(opened(url=serve_toy(ignores=(setting,)).url)) == ALL_APPLIED | {setting: "ignored"}


@pytest.mark.parametrize("status", [400, 200])
@pytest.mark.parametrize("setting", SETTINGS)
def test_a_refusal_is_reported_in_the_servers_words(serve_toy, opened, setting, status):
    engine = opened(url=serve_toy(refuses=(setting,), refusal_status=status).url)
    verdicts = run_preflight(engine, SamplingConfig(**SETTINGS), "chat", [])
    (stop,) = [verdict for verdict in verdicts if verdict.outcome in ("rejected", "ignored")]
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
    assert outcomes(opened(url=serve_toy(noisy=True).url)) == ALL_APPLIED | unclear
    found = outcomes(opened(url=serve_toy(noisy=True, ignores=("logit_bias",)).url))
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


def test_custom_arguments_that_change_nothing_are_a_warning(serve_toy, opened):
    engine = opened(url=serve_toy(ignores=("vllm_xargs",)).url)
    assert outcomes(engine, {"extra_args": {"depth": 1}}) == {"extra_args": "not_shown"}


@pytest.mark.parametrize(("method", "outcome"), [("draft", "ignored"), ("ngram", "not_shown")])
def test_still_counters_are_proof_only_where_a_draft_was_certain(opened, toy_command, method, outcome):
    engine = opened(
        command=toy_command, args=["speculation"], speculative=SpeculativeConfig(method, 3, "small")
    )
    assert outcomes(engine, {}) == {"speculation": outcome}
