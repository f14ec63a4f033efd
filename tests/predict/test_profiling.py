"""Profiles of scripted servers: what they find, what they refuse, and their files."""

import json

import numpy as np
import pytest
from msgspec.structs import replace

from llmbench.core.errors import UserError
from llmbench.predict.fit import _nonnegative_solution
from llmbench.predict.forecast import doubt_of
from llmbench.predict.loads import load_of, replay
from llmbench.predict.probes import Profiler
from llmbench.predict.profile import read_profile
from llmbench.predict.selftest import profile_of_recordings
from tests.predict.scripted_servers import exact_profile, lengths, linear_model, profiled, serve
from tests.queueing import Model, Simulation, open_loop

SHAPE = {"input_len": (40, 200), "output_len": (10, 40)}
SERVERS = {
    "slots": (Model(slots=6, jitter=0.05), {"requests": 6, "kv": None, "prefills_first": False}),
    "prefills first": (Model(slots=8, prefills_first=True), {"requests": 8, "prefills_first": True}),
    "knee": (Model(slots=16, knee=5, per_sequence_s=0.01), {"requests": 16, "kv": None}),
    "kv": (Model(slots=20, kv_tokens=1500, context_s=1e-5), {"kv": pytest.approx(1500, rel=0.05)}),
}


def recording(model, rate, duration_s, seed=0, **shape):
    records = open_loop(model, rate, duration_s, seed=seed, **SHAPE | shape)
    return [replace(each, timed=True) for each in records]


@pytest.mark.slow
@pytest.mark.parametrize("name", SERVERS)
def test_probes_find_the_rules_and_predict_a_load_that_they_never_sent(name):
    server, rules = SERVERS[name]
    profile, spent_s = profiled([server], *lengths(*SHAPE.values()), budget_s=100)
    assert profile.refusal is None
    assert {key: getattr(profile.model.rules, key) for key in rules} == rules
    assert 80 < spent_s < 125
    assert profile.range.prompt_tokens >= 2 * 200
    load = load_of("", recording(server, 3, 100, seed=7))
    assert replay(profile.model, load).e2el_s.mean() == pytest.approx(load.e2el_s.mean(), rel=0.06)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("servers", "reason"),
    [([Model(slots=4), Model(slots=4, step_s=0.1)], "--replicas"), ([Model(wander=0.5, seed=1)], "wanders")],
)
def test_a_hidden_slow_replica_and_a_wildly_wandering_speed_are_refused(servers, reason):
    assert reason in profiled(servers, *lengths(*SHAPE.values()), budget_s=100)[0].refusal


def test_a_probe_that_fails_is_sent_again_and_at_last_ends_the_profile_with_the_servers_words():
    profiler = Profiler(*lengths(*SHAPE.values()))

    def send(failures):
        records = serve([Simulation(Model())], probe := profiler.choose())
        records[:failures] = [
            replace(each, status="error", error="no such model") for each in records[:failures]
        ]
        profiler.learn(probe, records)
        return probe.name

    assert [send(each) for each in (1, 0, 3, 3)] == ["one at a time"] * 2 + ["one prompt three times"] * 2
    with pytest.raises(UserError, match="`one prompt three times` failed: no such model"):
        send(3)


def test_requests_without_latencies_count_as_load():
    records = recording(Model(slots=16, per_sequence_s=0.01), 4, 50)
    thinned = [
        each if row % 3 == 0 else replace(each, ttft_ms=None, e2el_ms=None)
        for row, each in enumerate(records)
    ]
    profile = profile_of_recordings([load_of("", thinned)], {"requests": 16})
    assert profile.model.costs.decode_step_s(12, 100) == pytest.approx(0.05 + 0.12, rel=0.03)


def test_two_replicas_are_refused_as_one_and_fitted_as_two():
    halves = [recording(Model(slots=4), 3, 25, seed) for seed in (1, 2)]
    mixed = profile_of_recordings([load_of("", halves[0] + halves[1])], {"requests": 4})
    assert "8 requests ran at once, though the limit is 4" in mixed.refusal
    named = [replace(each, replica=place) for place, half in enumerate(halves) for each in half]
    assert profile_of_recordings([load_of("", named)], {"requests": 4}).refusal is None


def test_a_recording_of_one_shape_is_unsure_of_another_and_of_more_load():
    server = Model(slots=64, context_s=4e-6)
    seen = load_of("", recording(server, 2, 40, input_len=1000, output_len=40))
    profile = profile_of_recordings([seen], {})

    def doubt(rate, **shape):
        return doubt_of(
            profile, replay(profile.model, load_of("", recording(server, rate, 40, **shape))).logs
        )

    own = doubt(2, input_len=1000, output_len=40)
    assert not own.beyond
    assert doubt(2, input_len=20, output_len=40).prompts > 1.1 * own.prompts
    assert "requests at once" in doubt(5, input_len=1000, output_len=40).beyond[0]


def test_too_few_latencies_are_an_error():
    with pytest.raises(UserError, match="at least 30 completed requests, and there are 12"):
        profile_of_recordings([load_of("", recording(Model(), 2, 60)[:12])], {})


@pytest.mark.parametrize("seed", range(10))
def test_the_nonnegative_regression_agrees_with_scipy(seed):
    optimize, random = pytest.importorskip("scipy.optimize"), np.random.default_rng(seed)
    rows, targets = random.normal(size=(40, 12)) + 1, random.normal(size=40)
    ours = _nonnegative_solution(rows.T @ rows, rows.T @ targets)
    assert ours == pytest.approx(optimize.nnls(rows, targets)[0], abs=1e-8)


def test_a_profile_survives_its_file(tmp_path):
    profile = exact_profile(linear_model(requests=4))
    profile.write(tmp_path / "new" / "a.json")
    assert read_profile(tmp_path / "new" / "a.json") == profile


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:300], "is damaged, or is not a profile"),
        (lambda text: "", "is damaged, or is not a profile"),
        (lambda text: '{"format": 1, "completed": 3}', "is not a profile: .*completed"),
        (lambda text: text.replace('"step_s": 0.05', '"step_s": -1'), r"is damaged.*\$.model.costs.step_s"),
        (lambda text: text.replace('"step_s": 0.05', '"step_s": 0'), "its steps take no time"),
        (lambda text: text.replace('"requests": 4', '"requests": 0'), r"is damaged.*rules.requests"),
        (
            lambda text: json.dumps({"format": 2, "new": 1}),
            "has format 2, and this llmbench reads 1: upgrade",
        ),
        (lambda text: " " * (2 << 20), "larger than 1 MB"),
    ],
)
def test_a_damaged_or_later_profile_gets_a_clear_error(tmp_path, damage, message):
    exact_profile(linear_model(requests=4)).write(path := tmp_path / "a.json")
    path.write_text(damage(path.read_text()))
    with pytest.raises(UserError, match=message):
        read_profile(path)
