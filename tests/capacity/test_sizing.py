"""A search answers for all its probes, and gives a sizing only for the work that was asked for."""

import json
from dataclasses import replace

import pytest
from msgspec import structs

import llmbench as api
from llmbench.capacity.choice import Candidate, choose
from llmbench.capacity.conclusion import conclude
from llmbench.capacity.state import SearchState
from llmbench.config.slo import SloConfig, Slos
from llmbench.config.study import SearchConfig
from llmbench.core.checks import Check
from llmbench.measure.cost import Prices
from llmbench.report.capacity_view import capacity_answer
from tests.commands import attached, llmbench
from tests.flawed import Flawed
from tests.queueing import Model
from tests.released.folders import FOLDERS, copy_of
from tests.simulated_search import Case, run_search

CASE = Case(Model(), SloConfig(ttft_ms=500))
SEARCH = [
    "workload=poisson",
    "workload.output_len=32",
    "slo.e2el_ms=60000",
    "search=concurrency",
    "search.start=4",
]
SEARCH += ["search.max_probes=1", "search.target_rate=200"]


@pytest.fixture(scope="module")
def probes():
    return run_search(CASE).probes


def concluded(probes, raised=None):
    """`raised` gives a probe the name of a check, or None."""
    probes = [
        structs.replace(each, checks=[Check(name, "The evidence.")])
        if raised and (name := raised(each))
        else each
        for each in probes
    ]
    state = SearchState(
        SearchConfig("rate", target_rate=50), Slos.of(CASE.config), CASE.searched, tuple(probes)
    )
    return conclude(state, Prices(usd_per_hour=1))


def names(checks):
    return [each.name for each in checks]


def test_what_the_probes_raised_reaches_the_answer_and_a_sweep_of_searches(probes):
    result = concluded(probes, lambda probe: "client_limit" if probe is not probes[0] else None)
    (check,) = [each for each in result.caveats if each.name == "client_limit"]
    assert check.message.startswith(f"In {len(probes) - 1} of {len(probes)} probes")
    assert "client_limit" in names(
        choose([Candidate("a", "0", result), Candidate("b", "1", result)]).warnings
    )


def test_a_sweep_of_unfinished_searches_says_so(probes):
    early = concluded(probes[:4])
    choice = choose([Candidate("a", "0", early), Candidate("b", "1", early)])
    assert (names(choice.warnings).count("unfinished"), choice.is_clear) == (2, False)


def test_the_signs_of_an_overload_are_a_fault_only_in_a_probe_that_met_the_slo(probes):
    on_purpose = concluded(probes, lambda probe: None if probe.passed else "client_bound")
    assert (on_purpose.replicas, on_purpose.caveats) == (
        concluded(probes).replicas,
        concluded(probes).caveats,
    )
    assert on_purpose.replicas
    assert concluded(probes, lambda probe: "client_bound" if probe.passed else None).replicas is None


def test_a_server_that_slows_as_it_runs_is_named_and_not_the_budget():
    result = run_search(replace(CASE, slowing_per_request=0.004), target_rate=50)
    assert (names(result.obstacles), result.replicas) == (["server_slowed"], None)
    assert ("unfinished" in names(result.caveats), "The server slowed" in capacity_answer(result)[0]) == (
        False,
        True,
    )


def test_a_price_for_output_alone_gives_no_cost():
    result = run_search(CASE, prices=Prices(usd_per_million_output_tokens=1), target_rate=50)
    assert (result.usd_per_hour, result.usd_per_1000_requests, bool(result.replicas)) == (None, None, True)
    assert "The cost is unknown" in " ".join(capacity_answer(result))


@pytest.mark.slow
def test_a_search_that_was_served_less_says_so_in_its_headline(serve, tmp_path, short_probes):
    result = llmbench(*attached(serve(Flawed(answer_share=0.25))), *SEARCH, folder=tmp_path)
    headline = " ".join(result.out.split()[:40])
    assert "no sizing" in headline
    assert "8.0 output tokens for each request, where 32.0 were asked for" in headline
    assert result.json("capacity.json")["replicas"] is None


@pytest.mark.slow
def test_searches_with_other_prompt_lengths_are_not_ranked(serve, tmp_path, short_probes):
    server = serve(Flawed(step_s=0))
    for length in (64, 512):
        llmbench(*attached(server), *SEARCH, f"workload.input_len={length}", folder=tmp_path / str(length))
    choice = api.compare(tmp_path / "64", tmp_path / "512").to_dict()
    assert (choice["best"], "workloads_differ" in [each["name"] for each in choice["warnings"]]) == (
        None,
        True,
    )


@pytest.mark.slow
def test_a_probe_has_one_attainment_in_the_search_and_in_its_own_report(serve, tmp_path, short_probes):
    script = Flawed(step_s=0, failing_share=1, applies=lambda call: call.number < 6)
    llmbench(*attached(serve(script)), *SEARCH, "client.max_failure_rate=1", folder=tmp_path)
    search = api.open_sweep(tmp_path)
    assert [each["attainment"] for each in search.capacity["probes"]] == [
        run.summary["slo_attainment"] for run in search.runs
    ]


@pytest.mark.slow
def test_report_judges_a_search_again_and_leaves_the_saved_answer(tmp_path):
    folder = copy_of("search", tmp_path / "search")
    saved = json.loads((FOLDERS / "search/capacity.json").read_text())
    larger = api.open_sweep(folder, "search.target_rate=2000", "engine.usd_per_hour=3").capacity
    assert larger["replicas"] == pytest.approx(2000 / larger["request_rate"], abs=1)
    assert (larger["usd_per_hour"], larger["highest_met"]) == (3 * larger["replicas"], saved["highest_met"])
    stricter = llmbench("report", folder, "slo.e2el_ms=100")
    judged = api.open_sweep(copy := folder / "judged/slo.e2el_ms=100").capacity
    assert (stricter.status, judged["highest_met"], judged["lowest_missed"], judged["replicas"]) == (
        0,
        None,
        2,
        None,
    )
    assert ("slo.e2el_ms=1500" in stricter.out, llmbench("resume", copy).status) == (False, 2)
    assert json.loads((folder / "capacity.json").read_text()) == saved


@pytest.mark.slow
def test_report_judges_a_run_again_but_not_under_another_load(tmp_path):
    folder = copy_of("run", tmp_path / "run")
    stricter = api.open_run(folder, "slo.ttft_ms=1", "engine.usd_per_hour=4").summary
    saved = api.open_run(folder).summary
    assert (saved["slo_attainment"], stricter["slo_attainment"]) == (1, 0)
    assert stricter["cost_usd"] == pytest.approx(2 * saved["cost_usd"])
    refused = llmbench("report", folder, "workload.rate=9")
    assert (refused.status, "use llmbench rerun" in refused.err) == (2, True)
