import numpy as np
import pytest

from llmbench.analysis.capacity import Probe, conclude, next_load
from llmbench.config.run import SearchConfig
from llmbench.config.slo import SloConfig
from llmbench.records import Check
from tests.report.saved_runs import record, save_run

SLO = SloConfig(ttft_ms=500)


def search_for(capacity, name="rate", **settings):
    search, probes = SearchConfig(name, **settings), []
    while (load := next_load(search, probes)) is not None:
        probes.append(Probe(load, load <= capacity, 100))
    return conclude(search, SLO, probes)


def caveats(result):
    return [caveat.name for caveat in result.caveats]


def test_any_rate_up_to_a_thousand_times_the_start_is_found_within_a_tenth_in_ten_probes():
    for capacity in np.geomspace(0.01, 1000, 300):
        result = search_for(capacity)
        assert result.highest_met <= capacity < result.lowest_missed <= 1.1 * result.highest_met
        assert len(result.probes) <= 10
        assert result.caveats == []


def test_a_concurrency_is_searched_in_whole_numbers():
    for capacity in range(1, 300):
        result = search_for(capacity, "concurrency")
        assert all(isinstance(probe.load, int) for probe in result.probes)
        assert capacity / 1.1 <= result.highest_met <= capacity < result.lowest_missed
        assert result.caveats == []


@pytest.mark.parametrize(
    ("capacity", "settings", "bracket", "caveat"),
    [
        (100, {"max": 10}, (10, None), "no_upper_end"),
        (0, {"min": 0.5, "start": 0.1}, (None, 0.5), "no_lower_end"),
        (0, {"name": "concurrency"}, (None, 1), "no_lower_end"),
        (5, {"max_probes": 3}, (4, 16), "unfinished"),
    ],
)
def test_a_search_that_reaches_a_bound_says_so(capacity, settings, bracket, caveat):
    result = search_for(capacity, **settings)
    assert ((result.highest_met, result.lowest_missed), caveats(result)) == (bracket, [caveat])


@pytest.mark.parametrize(
    ("met", "missed", "expected"),
    [
        ({"requests": 59}, {"queue_growing": True}, []),
        ({"requests": 58}, {}, ["too_few_requests"]),
        ({"queue_growing": True}, {}, ["queue_growing"]),
        ({"max_in_flight": 3}, {"max_in_flight": 5}, ["load_not_reached"]),
        ({}, {"client_limit": True}, ["client_limit"]),
        ({}, {"slo_met": True, "partial": True}, ["partial"]),
    ],
)
def test_the_probes_at_the_brackets_ends_bring_their_caveats(met, missed, expected):
    probes = [
        Probe(1, True, 1),
        Probe(4, **{"slo_met": True, "requests": 100} | met),
        Probe(5, **{"slo_met": False, "requests": 100} | missed),
    ]
    result = conclude(SearchConfig("concurrency"), SLO, probes)
    assert (result.highest_met, result.lowest_missed, caveats(result)) == (4, 5, expected)


def test_a_probe_is_read_from_a_summary(tmp_path):
    run = save_run(
        tmp_path, [record(0), record(1, 400)], {"slo.ttft_ms": 200}, checks=[Check("client_limit", "")]
    )
    assert Probe.of(2, run.summary) == Probe(2, False, 2, 0.5, 1.0, 1, client_limit=True)
