"""Runs a capacity search against the queueing model in simulated time, and finds the truth by long runs."""

import math
from dataclasses import asdict, dataclass, field, replace

import numpy as np
from msgspec import structs

from llmbench.capacity.conclusion import conclude
from llmbench.capacity.probe_evidence import judge_probe
from llmbench.capacity.probe_plan import ProbeWatch
from llmbench.capacity.search import CapacitySearch
from llmbench.capacity.searched_load import SearchedLoad
from llmbench.capacity.state import SearchState
from llmbench.config.slo import SloConfig, Slos
from llmbench.config.study import SearchConfig
from llmbench.core.records import Record
from llmbench.core.study import conduct
from llmbench.measure.cost import Prices
from llmbench.measure.measurement import measure_records
from llmbench.workloads.arrivals import draw_times
from tests.queueing import Model, Simulation, requests

OVERHEAD_S = 2.0  # what saving a probe and starting the next one take


@dataclass(frozen=True)
class Case:
    model: Model
    slo: SloConfig
    lengths: dict = field(default_factory=dict)
    search: str = "rate"
    burstiness: float | None = None
    failure_share: float = 0.0  # of requests, at any load
    slowing_per_request: float = 0.0  # each request makes every later step longer by this share of the first

    def send(self, simulation, load, duration_s, seed):
        if self.search == "concurrency":
            return simulation.closed_loop(load, requests(seed=seed, **self.lengths), duration_s)
        return simulation.open_loop(self.arrivals(load, duration_s, seed))

    def arrivals(self, load, duration_s, seed):
        times_s = draw_times(round(2 * load * duration_s) + 20, load, self.burstiness, seed)
        return zip(times_s[times_s < duration_s].tolist(), requests(seed=seed, **self.lengths), strict=False)

    @property
    def config(self):
        return {"slo": asdict(self.slo)}

    @property
    def searched(self):
        if self.search == "concurrency":
            return SearchedLoad(None)
        return SearchedLoad(
            1.0, draw_arrivals=lambda count, rate, seed: draw_times(count, rate, self.burstiness, seed)
        )


def run_search(case, seed=0, prices=None, **settings):
    simulation = Simulation(replace(case.model, seed=seed))
    state = SearchState(SearchConfig(case.search, **settings), Slos.of(case.config), case.searched)
    search = CapacitySearch(state, 1000 * seed)
    failures = np.random.default_rng(seed)

    def take(plan):
        watch, records, began_s = ProbeWatch(plan, search.state.slos), [], simulation.now_s
        running = case.send(simulation, plan.load, plan.duration_s, plan.seed)
        simulation.may_send = lambda at_s: watch.ending(at_s) is None
        for record in running:
            record.status = "error" if failures.random() < case.failure_share else "ok"
            records.append(record)
            if case.slowing_per_request:
                model = simulation.batcher.model
                step_s = model.step_s + case.slowing_per_request * case.model.step_s
                simulation.batcher.model = replace(model, step_s=step_s)
            watch.note(record)
            if watch.ending(record.ended_s) == "cancel":
                records += _cancelled(simulation, began_s)
                running.close()
        config = case.config | {"engine": vars(prices or Prices())}
        probe = judge_probe(plan, case.searched, measure_records(records, config))
        simulation.now_s += OVERHEAD_S
        return structs.replace(probe, took_s=simulation.now_s - began_s)

    conduct(search, take)
    return conclude(search.state, prices or Prices())


def _cancelled(simulation, began_s):
    batcher, now_s = simulation.batcher, simulation.now_s - began_s
    for number, each in enumerate([*batcher.running, *batcher.waiting]):
        at_s = each.arrived_s - began_s
        yield Record(f"cut{number}", "cancelled", scheduled_s=at_s, sent_s=at_s, ended_s=now_s, **each.labels)


def holds(case, load, duration_s):
    """Whether one long run meets the SLO, judged without the product's code."""
    times = np.array(
        [
            (each.ttft_ms, (each.e2el_ms - each.ttft_ms) / max(each.output_tokens - 1, 1), each.e2el_ms)
            for each in case.send(Simulation(case.model), load, duration_s, seed=999_999)
        ]
    )
    limits = [limit or math.inf for limit in (case.slo.ttft_ms, case.slo.tpot_ms, case.slo.e2el_ms)]
    return (times <= limits).all(axis=1).mean() * (1 - case.failure_share) >= case.slo.attainment


def true_capacity(case, low, high, duration_s):
    is_whole = case.search == "concurrency"
    while high - low > (1 if is_whole else 0.005 * low):
        middle = (low + high) // 2 if is_whole else math.sqrt(low * high)
        low, high = (middle, high) if holds(case, middle, duration_s) else (low, middle)
    return low
