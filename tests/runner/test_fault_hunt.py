"""Each fault, at a random strength and a random moment, in every kind of study: no pass and no sizing comes out.

The margins and the SLO are so wide that nothing but a fault can stop a pass, however busy the machine is.
"""

import json
import os
import random
from itertools import cycle, islice

import pytest

import llmbench as api
from tests.commands import attached, llmbench
from tests.flawed import Flawed

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("short_blocks", "short_probes")]

LOAD = ["workload=poisson", "workload.input_len=200", "workload.output_len=8", "client.max_failure_rate=0.01"]
CLOSED = [*LOAD, "workload.concurrency=8", "workload.num_prompts=40"]
PAIRED = ["-m", "verdict=paired", "verdict.margin_pct=0.00001", "sampling.top_k=1,2"]
SEARCH = [
    *LOAD,
    "search=concurrency",
    "search.start=8",
    "search.max=8",
    "search.max_probes=2",
    "slo.e2el_ms=60000",
]
SEARCH += ["search.target_rate=1000", "engine.usd_per_hour=1"]
TRIALS = ["-m", "hydra/sweeper=optuna", "hydra.sweeper.n_trials=1", "objective=output_throughput"]
# Set it to stage other faults in each kind of study, at other strengths and moments.
SEED = int(os.environ.get("LLMBENCH_HUNT_SEED", "0"))

FAULTS = {
    "crash": lambda draws: {"is_down": True},
    "cut answers": lambda draws: {"answer_share": draws.uniform(0.1, 0.75)},
    "cut prompts": lambda draws: {"prompt_share": draws.uniform(0.1, 0.6)},
    "blanks": lambda draws: {"blank_share": draws.uniform(0.6, 1)},
    "failures": lambda draws: {"failing_share": draws.uniform(0.4, 0.9)},
}


def passes_gate(folder):
    return llmbench("compare", folder, "--gate", "median_e2el_ms:1e12").status == 0


def has_sizing(folder):
    found = api.open_sweep(folder).capacity
    return any(found[key] is not None for key in ("replicas", "usd_per_hour", "usd_per_1000_requests"))


def ranks_the_variant(folder):
    return has_sizing(folder / "1") or "top_k=2" in (
        json.loads((folder / "choice.json").read_text())["best"] or ""
    )


# For each kind of study: its command, and whether its folder vouches for the server with top_k=2.
STUDIES = {
    "grid": (["-m", *CLOSED, "repeat=0,1,2", "sampling.top_k=1,2"], passes_gate),
    "paired": ([*PAIRED, *CLOSED, "verdict.budget_s=1.5"], passes_gate),
    "paired open loop": ([*PAIRED, *LOAD, "workload.rate=150", "verdict.budget_s=2"], passes_gate),
    "trials": (
        [*TRIALS, *CLOSED, "sampling.top_k=2", "seed=range(9)"],
        lambda path: bool(api.open_sweep(path).best),
    ),
    "search": ([*SEARCH, "sampling.top_k=2"], has_sizing),
    "searches": (["-m", *SEARCH, "sampling.top_k=1,2"], ranks_the_variant),
}


def vouches(study, server, folder):
    if study == "trials":
        pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    command, judge = STUDIES[study]
    result = llmbench(*command, *attached(server), folder=folder)
    assert result.status in (0, 1), result.err
    return judge(folder)


def staged():
    """Two faults for each kind of study. Three successive seeds give every pair of a study and a fault."""
    faults = islice(cycle(FAULTS), 2 * SEED % len(FAULTS), None)
    return [(study, next(faults)) for study in STUDIES for _ in range(2)]


@pytest.mark.parametrize(("study", "fault"), staged())
def test_a_fault_leaves_no_pass_and_no_sizing(study, fault, serve, tmp_path):
    draws = random.Random(f"{study} {fault} {SEED}")
    healthy_requests = iter(range(draws.randrange(25)))
    script = Flawed(**FAULTS[fault](draws))
    script.applies = lambda call: call.body["top_k"] == 2 and next(healthy_requests, None) is None
    assert not vouches(study, serve(script), tmp_path)
    assert script.struck


@pytest.mark.parametrize("study", STUDIES)
def test_a_healthy_server_passes_and_is_sized(study, serve, tmp_path):
    assert vouches(study, serve(Flawed()), tmp_path)
