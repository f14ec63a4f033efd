"""Profiles the servers of `tests.queueing` in simulated time. They share no code with the model."""

import numpy as np
from msgspec.structs import replace

from llmbench.predict.model import PROMPT_BANDS, RUNNING_BANDS, Costs, Model, Rules
from llmbench.predict.probes import Profiler
from llmbench.predict.profile import Profile, Range, Trial
from tests.queueing import Request, Simulation


def lengths(input_len, output_len, count=2000, seed=0):
    """Each length is (low, high)."""
    random = np.random.default_rng(seed)
    return tuple(random.integers(low, high + 1, count) for low, high in (input_len, output_len))


def serve(simulations, probe):
    """Several simulations stand for replicas behind one address, which take the requests in turn."""
    requests = [Request(*each) for each in zip(probe.prompts.tolist(), probe.outputs.tolist(), strict=True)]
    records, count = [], len(simulations)
    for place, simulation in enumerate(simulations):
        if probe.at_s is None:
            users = len(range(place, probe.users, count))
            records += simulation.closed_loop(users, requests[place :: min(count, probe.users)])
        else:
            arrivals = list(zip(probe.at_s.tolist(), requests, strict=True))[place::count]
            records += (replace(each, timed=True) for each in simulation.open_loop(arrivals))
    return records


def profiled(models, prompts, outputs, **options):
    profiler, simulations = (
        Profiler(prompts, outputs, **options),
        [Simulation(each, is_remote=True) for each in models],
    )
    while probe := profiler.choose():
        profiler.learn(probe, serve(simulations, probe))
    return profiler.profile(), profiler.spent_s


def linear_model(step_s=0.05, running_s=0.001, prompt_token_s=0.0001, context_s=0.0, delay_s=0.0, **rules):
    """The first running request is part of `step_s`."""
    running, prompt = [running_s] * len(RUNNING_BANDS), [prompt_token_s] * len(PROMPT_BANDS)
    return Model(Costs(delay_s, step_s, context_s, 0, 0, 0, 0, running, prompt), Rules(**rules))


def exact_profile(model, **fields):
    """A profile that is sure of this model, over a wide range."""
    defaults = {
        "source": "probes",
        "requests": 100,
        "mean_prompt_tokens": 100,
        "mean_output_tokens": 20,
        "range": Range(20_000, 22_000, 1000, 10**7),
        "prefix_cache": False,
        "trials": [Trial("2 users", 10, {"mean_e2el_ms": 100.0}, {"mean_e2el_ms": 102.0}, 0.98)],
        "error_pct": {"mean_e2el_ms": 2.0},
        "speed_error": 0.02,
        "ttft_error": 0.0,
        "alternatives": [model.costs] * 2,
    }
    return Profile(model=model, **defaults | fields)
