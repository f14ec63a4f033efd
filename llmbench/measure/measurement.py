"""A set of requests and the time over which they are measured: what every metric is computed from."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from llmbench.config.client import ClientConfig
from llmbench.config.slo import Slos
from llmbench.core.records import Provenance, Record, Sample
from llmbench.measure.cost import Bill, Prices
from llmbench.measure.latencies import MIN_BUFFERED_SHARE, find_delivery, latencies_ms, task_times_ms
from llmbench.measure.recovery import Recovery, recovery_in
from llmbench.measure.replicas import UnevenReplica, find_uneven_replica
from llmbench.measure.run import Run
from llmbench.measure.slo import is_met, judge
from llmbench.measure.speculation import Speculation, speculation_of
from llmbench.measure.table import Floats, Mask, RequestTable, ratio
from llmbench.measure.tabulation import tabulate
from llmbench.measure.telemetry import Telemetry, series_by_name
from llmbench.measure.windows import Window, share_within, span, steady_window

PERCENTILES = {"median": 50, "p90": 90, "p95": 95, "p99": 99}


def measure_records(
    records: Iterable[Record],
    config: Mapping[str, Any],
    provenance: Provenance | None = None,
    samples: Iterable[Sample] = (),
) -> "Measurement":
    """`config` is a saved config, or any part of one, such as `{"slo": {"ttft_ms": 500}}`."""
    skip_s, slos = config.get("measure", {}).get("skip_s"), Slos.of(config)
    table = tabulate(records, skip_s)
    measured = ~table.has("skipped", True)
    if provenance and provenance.blocks:  # a round that a kill cut short has records and no block
        measured &= np.isin(table["round"], [block.round for block in provenance.blocks])
    if provenance and provenance.judged_s:
        start_s, end_s = provenance.judged_s
        measured &= ~(table.stopped | (table["scheduled_s"] < start_s) | (table["scheduled_s"] > end_s))
    delivery = find_delivery(table, provenance.workers if provenance else [])
    latencies = latencies_ms(table, delivery) | {"task": task_times_ms(table, measured)}
    judgement = judge(table, latencies, delivery.unpaced, slos)
    run = Run(
        table,
        slos,
        provenance,
        series_by_name(samples),
        skip_s,
        measured,
        delivery,
        latencies,
        judgement,
        config.get("client", {}).get("max_failure_rate", ClientConfig.max_failure_rate),
    )
    windows, shares = _measured_time(run)
    return Measurement(
        run, table.select(measured), table, shares, windows, Prices.of(config.get("engine", {}))
    )


def _measured_time(run: Run) -> tuple[dict[int | None, Window], Floats]:
    table = run.table
    if run.blocks:
        starts_s = [(block, block.started_s + block.lead_in_s) for block in run.blocks]
        return {
            block.round: Window(at_s, at_s + block.span_s) for block, at_s in starts_s
        }, run.measured.astype(float)
    if run.skip_s is not None:
        window = steady_window(table, run.skip_s)
        return {None: window}, share_within(table, window)
    whole = span(table)
    return {None: whole} if whole else {}, np.ones(len(table))


@dataclass(frozen=True, eq=False)
class Measurement:
    """A whole run, one of its groups, or some of its rounds."""

    run: Run
    requests: RequestTable
    """The measured requests. Counts, latencies and the SLO are computed from them."""
    traffic: RequestTable
    """The requests whose output may have arrived in the windows, measured or not. Throughputs count them."""
    shares: Floats
    """For every record of the run, the share of its output that arrived in the windows."""
    windows: dict[int | None, Window]
    """The measured time of each round. A run without rounds has one window, under None."""
    prices: Prices
    group: tuple[str, Any] | None = None
    """A kind of group and the records' value for it, such as `("stage", 2)`."""
    has_all_rounds: bool = True
    _statistics: dict[str, dict[str, float]] = field(default_factory=dict, init=False)

    @property
    def rounds(self) -> list[int]:
        return [number for number in self.windows if number is not None]

    def of_rounds(self, rounds: Collection[int]) -> "Measurement":
        is_chosen = np.isin(self.run.round_numbers, np.fromiter(rounds, np.int64), kind="table")
        requests, traffic = (each.select(is_chosen[each.rows]) for each in (self.requests, self.traffic))
        windows: dict[int | None, Window] = {
            each: self.windows[each] for each in rounds if each in self.windows
        }
        return replace(self, requests=requests, traffic=traffic, windows=windows, has_all_rounds=False)

    def groups(self, kind: str) -> dict[str, "Measurement"]:
        """Each group's rates are over its own part of the run's time."""
        requests, prices, found = dict(self.requests.split(kind)), self.prices.of_group(kind), {}
        if kind == "stage" and self.run.stages:
            return {stage.name: self._stage(index, requests) for index, stage in enumerate(self.run.stages)}
        for value, traffic in self.traffic.split(kind):
            if value in requests:
                own, windows = span(traffic), self.windows
                if own and None in windows:
                    windows = {None: windows[None].within(own)}
                group = Measurement(
                    self.run, requests[value], traffic, self.shares, windows, prices, (kind, value)
                )
                found[str(value)] = group
        return found

    def _stage(self, index: int, requests: dict[int, RequestTable]) -> "Measurement":
        """A stage's rates count what arrived during it, whichever stage had sent the request."""
        stage, own = (
            self.run.stages[index],
            requests.get(index) or self.requests.select(np.zeros(0, np.int64)),
        )
        window = Window(max(stage.start_s, self.run.skip_s or 0), stage.end_s)
        if (whole := span(self.traffic)) and self.run.provenance and self.run.provenance.state != "finished":
            window = window.within(Window(0, whole.end_s))
        shares = share_within(self.run.table, window)
        return Measurement(self.run, own, self.traffic, shares, {None: window}, self.prices, ("stage", index))

    @cached_property
    def duration_s(self) -> float | None:
        return sum(window.length_s for window in self.windows.values()) if self.windows else None

    @property
    def is_whole_run(self) -> bool:
        """Figures that are taken once for a run, such as the client's CPU time, apply only to the whole run."""
        return self.has_all_rounds and not self.group

    @cached_property
    def shares_its_time(self) -> bool:
        """Whether requests outside this group were in flight while it was measured."""
        table, window = self.run.table, self.windows.get(None)
        others = np.ones(len(table), bool)
        others[self.traffic.rows] = False
        if window is not None:
            others &= (table["scheduled_s"] < window.end_s) & (table["ended_s"] > window.start_s)
        return bool(others.any())

    def count(self, status: str) -> int:
        return int(self.requests.has("status", status).sum())

    def known(self, column: str) -> Floats:
        """A column's values for the completed requests that have one."""
        values = self.requests[column]
        return values[self.requests.ok & np.isfinite(values)]

    def total(self, column: str) -> int | None:
        return int(values.sum()) if len(values := self.known(column)) else None

    def mean(self, column: str) -> float | None:
        return float(values.mean()) if len(values := self.known(column)) else None

    def delivered(self, column: str | None = None) -> float | None:
        """How much of a column, or how many requests, the server completed in the measured time."""
        ok, shares = self.traffic.ok, self.shares[self.traffic.rows]
        if column is None:
            return float(shares[ok].sum())
        amounts = (self.traffic[column] * shares)[ok]
        return None if np.isnan(amounts).all() else float(np.nansum(amounts))

    @property
    def delivered_good(self) -> float:
        """A completed request to which no limit applies is good."""
        rows, judgement = self.traffic.rows, self.run.judgement
        good = self.traffic.ok & ~judgement.bad[rows] & ~judgement.unjudged[rows]
        return float(self.shares[rows][good].sum())

    def per_second(self, amount: float | None) -> float | None:
        return amount / self.duration_s if amount is not None and self.duration_s else None

    def arrival_rate(self, column: str) -> float | None:
        """Requests a second by `scheduled_s` or `sent_s`. None in a closed loop, which has no rate of its own.

        A later turn that waits for an answer has a time that depends on the server's speed. It is counted at
        the pace of the requests that have times of their own.
        """
        requests = self.requests
        if self.run.blocks:
            return ratio(
                len(requests),
                sum(each.window_s or 0 for each in self.run.blocks if each.round in self.windows),
            )
        if not self.is_open_loop:
            return None
        if self.group and self.group[0] == "stage":
            return self.per_second(len(requests))
        times_s = requests[column][(requests["timed"] == 1) | (requests["turn"] == 0)]
        if not len(times_s := times_s[np.isfinite(times_s)]):
            return None
        requests_per_arrival = np.isfinite(requests[column]).sum() / len(times_s)
        return ratio(float((len(times_s) - 1) * requests_per_arrival), float(np.ptp(times_s)))

    @cached_property
    def is_open_loop(self) -> bool:
        """In a mix, one tenant may have an open loop while the run as a whole has not."""
        timed = self.requests["timed"][self.requests["turn"] == 0]
        return bool((self.run.provenance and self.run.provenance.open_loop) or (len(timed) and timed.all()))

    @property
    def most_in_flight(self) -> int:
        sent = np.isfinite(self.traffic["sent_s"])
        sent_s, ended_s = np.sort(self.traffic["sent_s"][sent]), np.sort(self.traffic["ended_s"][sent])
        return int((np.arange(1, len(sent_s) + 1) - np.searchsorted(ended_s, sent_s, "right")).max(initial=0))

    def latency_ms(self, name: str) -> Floats:
        """Each request's latency, or NaN. `name` is any key of `metrics.LATENCIES` except `itl`."""
        return self.run.latencies_ms[name][self.requests.rows]

    def statistics_ms(self, name: str) -> dict[str, float]:
        """`samples`, and where there are any, `mean`, `std` and each of `PERCENTILES`."""
        if name not in self._statistics:
            if name == "itl":
                samples, gaps_us = int(self.requests["gaps"].sum()), self.requests.gaps_us
                found_us = (
                    [*gaps_us.mean_and_std(), *gaps_us.percentiles(PERCENTILES.values())] if samples else []
                )
                found = [each / 1000 for each in found_us]
            else:
                known = np.isfinite(values := self.latency_ms(name))
                samples = len(values := values[known])
                if name == "first_answer":  # like ITL, it comes from a weighted sample of the replies
                    values = values.repeat(self.requests["sample_weight"][known].astype(int))
                found = (
                    [values.mean(), values.std(), *np.percentile(values, [*PERCENTILES.values()])]
                    if samples
                    else []
                )
            named = zip(("mean", "std", *PERCENTILES), map(float, found), strict=False)
            self._statistics[name] = {"samples": samples, **dict(named)}
        return self._statistics[name]

    @cached_property
    def is_buffered(self) -> bool:
        buffered = np.count_nonzero(self.run.delivery.buffered[self.requests.rows])
        return bool(buffered and buffered >= MIN_BUFFERED_SHARE * self.statistics_ms("tpot")["samples"])

    @cached_property
    def has_unshown_tokens(self) -> bool:
        return (self.mean("has_unshown_tokens") or 0) >= MIN_BUFFERED_SHARE

    @cached_property
    def is_unstreamed(self) -> bool:
        return bool(len(self.requests)) and not self.requests["streamed"].any()

    @property
    def good(self) -> Mask:
        """Which requests kept every limit of their own tenant's SLO."""
        return self.run.judgement.good[self.requests.rows]

    @property
    def bad(self) -> Mask:
        return self.run.judgement.bad[self.requests.rows]

    @property
    def unjudged(self) -> Mask:
        return self.run.judgement.unjudged[self.requests.rows]

    def over_limit(self, name: str) -> Mask:
        return self.run.judgement.over[name][self.requests.rows]

    @cached_property
    def slos(self) -> Slos:
        """A tenant's group has only its own SLO."""
        kind, value = self.group or (None, None)
        return Slos(self.run.slos.for_tenant(value)) if kind == "tenant" else self.run.slos

    @property
    def has_slo(self) -> bool:
        return self.slos.is_set

    @property
    def unmeasured_tenants(self) -> list[str]:
        """The tenants that have an SLO, but no measured request by which to judge it."""
        tenants = self.slos.tenants if self.is_whole_run else {}
        return [
            name
            for name, slo in tenants.items()
            if slo.limits_ms and not self.requests.has("tenant", name).any()
        ]

    @cached_property
    def slo_met(self) -> bool | None:
        """In a mix, every tenant must meet its own SLO. None means that the records cannot tell."""
        if not len(self.requests):
            return None if self.group else False
        tenants = dict(self.requests.split("tenant")) if self.slos.tenants else {}
        judgement = self.run.judgement
        outcomes: set[bool | None] = {None} if self.unmeasured_tenants else set()
        for tenant, table in (tenants or {None: self.requests}).items():
            if (slo := self.slos.for_tenant(tenant)).limits_ms:
                masks = (judgement.good, judgement.bad, judgement.unjudged)
                good, bad, unjudged = (int(mask[table.rows].sum()) for mask in masks)
                outcomes.add(is_met(good, bad, unjudged, slo))
        return False if False in outcomes else True if outcomes == {True} else None

    @cached_property
    def recovery(self) -> Recovery | None:
        """The recovery in a stage that follows an overload. For a whole run, the slowest of those."""
        if self.group:
            kind, index = self.group
            return recovery_in(self.run, index) if kind == "stage" and self.run.stages else None
        found = filter(None, (recovery_in(self.run, index) for index in range(len(self.run.stages))))
        return max(found, key=lambda each: np.inf if each.after_s is None else each.after_s, default=None)

    @cached_property
    def uneven_replica(self) -> UnevenReplica | None:
        return find_uneven_replica(self.run) if self.is_whole_run else None

    @cached_property
    def bill(self) -> Bill:
        return self.prices.bill(self.duration_s, self.traffic, self.shares[self.traffic.rows])

    @cached_property
    def telemetry(self) -> Telemetry:
        takes_all = self.is_whole_run and self.run.skip_s is None and not self.run.blocks
        return Telemetry(self.run.series, None if takes_all else list(self.windows.values()))

    @cached_property
    def speculation(self) -> Speculation | None:
        """From the requests' own counts, or else from the server's counters, which cover the whole run."""
        if found := speculation_of(self.requests):
            return found
        counters = self.run.provenance and self.run.provenance.counter_acceptance
        return speculation_of(self.run.table, counters) if counters and self.is_whole_run else None
