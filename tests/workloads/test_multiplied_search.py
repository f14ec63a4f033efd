"""A capacity search that varies `workload.multiply`, on a simulated server in virtual time."""

from dataclasses import dataclass

import numpy as np
import pytest

from llmbench.capacity.searched_load import SearchedLoad, Trace
from llmbench.config.slo import SloConfig
from llmbench.workloads.shaping import multiplied
from tests.capacity.test_search import SLOTS, Case, Request, caveats, holds, run_search, true_capacity

# A quiet minute, and then a burst at five times its rate.
RECORDED_S = np.concatenate([np.arange(0, 60, 1.0), np.arange(60, 66, 0.2)])


@dataclass(frozen=True)
class Multiplied(Case):
    def arrivals(self, load, duration_s, seed):
        at_s = multiplied(RECORDED_S, load, None, seed)[1]
        return [
            (66 * lap + each, Request(64, 2))
            for lap in range(max(round(duration_s / 66), 1))
            for each in at_s
        ]

    searched = SearchedLoad(90 / 66, trace=Trace(66, RECORDED_S, (np.ones(90),)), keeps_pace=True)


@pytest.mark.parametrize(("target_rate", "is_low"), [(1, True), (90 / 66, False)])
def test_the_search_finds_the_multiple_and_says_if_the_target_is_below_the_window(target_rate, is_low):
    case = Multiplied(SLOTS, SloConfig(ttft_ms=1000), search="multiply")
    result = run_search(case, target_rate=target_rate)
    assert holds(result, true_capacity(case, 1, 16, 1))
    assert all(
        probe.duration_s == pytest.approx(66, abs=2)
        for probe in result.probes
        if probe.evidence.is_whole_trace
    )
    assert (result.speedup, "part_of_trace" in caveats(result)) == (None, False)
    assert (result.replicas, "target_below_window" in caveats(result)) == (1, is_low)
