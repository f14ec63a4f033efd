"""The simulated server, against arithmetic and against a server that takes every step."""

import random

import numpy as np
import pytest
from msgspec.structs import replace

from llmbench.predict.loads import load_of, replay
from llmbench.predict.model import Model, work_of
from llmbench.predict.server import Clock, PrefixCache, Request, Server
from tests import queueing
from tests.predict.scripted_servers import linear_model


def served(model, *arrivals, cache=None, aborts=()):
    clock, ended = Clock(), []
    server = Server(model, clock, ended.append, cache, times_tokens=True)
    for at_s, request in arrivals:
        clock.at(at_s, server.send, request)
    for at_s, request in aborts:
        clock.at(at_s, server.abort, request)
    clock.run()
    assert len(ended) == len(set(ended)) == len(arrivals)
    return server


def token_times(request):
    return np.concatenate(request.token_s).tolist()


@pytest.mark.parametrize("prefills_first", [False, True])
def test_jumping_gives_the_times_of_a_server_that_takes_every_step(prefills_first):
    stepping = queueing.Model(slots=6, per_sequence_s=0, context_s=2e-5, prefills_first=prefills_first)
    records = queueing.open_loop(stepping, 3, 40, input_len=(10, 200), output_len=(1, 60))
    load = load_of("", [replace(each, timed=True) for each in records])
    model = linear_model(0.05, 0, 0.0001 + 2e-5, 2e-5, requests=6, prefills_first=prefills_first)
    seen = replay(model, load)
    assert seen.ttft_s == pytest.approx(load.ttft_s)
    assert seen.e2el_s == pytest.approx(load.e2el_s)


def test_a_long_prompt_is_computed_in_chunks_between_the_tokens_of_others():
    running, long = Request(1, 6), Request(250, 1)
    served(linear_model(1, 0, 0.01, budget=101), (0, running), (0.5, long))
    assert token_times(running) == pytest.approx([1.01, 3.01, 5.01, 6.51, 7.51, 8.51])
    assert long.first_s == pytest.approx(6.51)


def test_a_server_that_plans_ahead_takes_a_request_up_one_step_later():
    for plans_ahead, first_s in ((False, 4), (True, 5)):
        late = Request(1, 1)
        served(linear_model(1, 0, 0, plans_ahead=plans_ahead), (0, Request(1, 20)), (2.5, late))
        assert late.first_s == pytest.approx(first_s)


def test_a_full_cache_preempts_the_newest_request_which_then_computes_its_tokens_again():
    old, new = Request(40, 30), Request(40, 30)
    server = served(linear_model(1, 0, 0.01, kv=100), (0, old), (0.1, new))
    assert server.preemptions == 1
    gap = int(np.argmax(np.diff(token_times(new))))
    assert token_times(new)[gap + 1] == pytest.approx(old.last_s + 1 + 0.01 * (40 + gap + 1))


def test_a_server_that_reserves_admits_only_what_will_fit():
    old, new = Request(40, 30), Request(40, 30)
    server = served(linear_model(1, 0, 0, kv=100, reserves_kv=True), (0, old), (0.1, new))
    assert (server.preemptions, new.first_s) == (0, old.last_s + 1)


def test_speculation_gives_several_tokens_a_step():
    request = Request(1, 11, gain=2.5)
    served(linear_model(1, 0, 0), (0, request))
    assert token_times(request) == pytest.approx([1, 2, 3, 4, 5])


def test_the_prefix_cache_skips_what_it_holds_and_drops_the_oldest_from_its_end():
    def prompt(*keys):
        return Request(30, 1, prefix=[(key, 10 * place) for place, key in enumerate(keys, 1)])

    sent = [prompt(1, 2, 3), prompt(1, 2, 4), prompt(5, 6, 7), prompt(1, 2, 3)]
    served(linear_model(0.01, 0, 0.01), *enumerate(sent), cache=PrefixCache(45))
    assert [each.cached for each in sent] == [0, 20, 0, 10]
    assert sent[1].first_s == pytest.approx(1.11)


@pytest.mark.parametrize("seed", range(40))
def test_under_any_rules_every_request_ends_once_and_the_log_explains_the_time(seed):
    draw = random.Random(seed)
    limits = {"requests": 5, "budget": 64, "kv": 500}
    rules = {name: draw.choice([None, value]) for name, value in limits.items()}
    rules |= {name: draw.random() < 0.5 for name in ("reserves_kv", "prefills_first", "plans_ahead")}
    costs = linear_model().costs
    model = Model(
        type(costs).of(np.array([draw.uniform(0, 1e-4) for _ in costs.vector])), linear_model(**rules).rules
    )
    requests = [
        Request(draw.randint(1, 600), draw.randint(1, 80), gain=draw.choice([1, 1.7])) for _ in range(40)
    ]
    arrivals = [(draw.uniform(0, 100), each) for each in requests]
    aborts = [(at_s + draw.uniform(0, 5), each) for at_s, each in arrivals[:8]]
    server = served(model, *arrivals, aborts=aborts)
    log = server.log
    assert work_of(log) @ model.costs.vector == pytest.approx(log[:, 1] - log[:, 0])
    assert (log[1:, 0] >= log[:-1, 1]).all()
    assert (server.running, server.in_flight, server.held_tokens) == (0, 0, pytest.approx(0, abs=1e-6))
    assert (log[:, 3] + log[:, 6]).max() <= (rules["requests"] or 40)
    for request in requests[8:]:
        assert request.made >= request.output - 1e-6
        assert token_times(request) == sorted(token_times(request))
        assert (token_times(request)[0], token_times(request)[-1]) == pytest.approx(
            (request.first_s, request.last_s)
        )
