"""Where each request's time went and how busy the server was: the facts from which `causes` are judged."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from llmbench.measure.latencies import upload_ms
from llmbench.measure.replicas import UnevenReplica
from llmbench.measure.run import Run
from llmbench.measure.slo import JUDGED_LATENCY
from llmbench.measure.table import Floats, Mask
from llmbench.measure.telemetry import Telemetry
from llmbench.measure.windows import Window, count_until, time_since

SLOWER_DECODING = 1.15
SAMPLE_INTERVAL_S = 1.0


@dataclass(frozen=True)
class MissContext:
    """Each array has a value for every record of the run, since other tenants load the server too."""

    run: Run
    limit: str
    """`ttft`, `tpot`, `e2el` or `failures`."""
    missed: Mask
    """The requests that exceeded that limit."""
    uneven_replica: UnevenReplica | None

    @cached_property
    def first_s(self) -> Floats:
        """When the reply began, or when the request ended if it never did."""
        table = self.run.table
        return np.fmin(table["sent_s"] + table["ttft_ms"] / 1000, table["ended_s"])

    @cached_property
    def client_ms(self) -> Floats:
        return 1000 * (self.run.table["started_s"] - self.run.table["scheduled_s"])

    @cached_property
    def transit_ms(self) -> Floats:
        """The request's upload or one round trip, where either was measured."""
        round_trip_ms = self.run.provenance.engine.get("round_trip_ms") if self.run.provenance else None
        return np.fmax(upload_ms(self.run.table, self.run.provenance), round_trip_ms or 0)

    @cached_property
    def network_ms(self) -> Floats:
        return self.run.latencies_ms["connect"] + self.transit_ms

    @cached_property
    def server_ms(self) -> Floats:
        """From the request's arrival at the server to the start of its reply: queueing and prefill."""
        waited_ms = 1000 * (self.first_s - self.run.table["sent_s"]) - self.transit_ms
        return np.where(self.run.table.failed, np.nan, np.maximum(waited_ms, 0))

    @cached_property
    def tpot_ms(self) -> Floats:
        return self.run.latencies_ms["decode_tpot"]

    @cached_property
    def new_prompt_tokens(self) -> Floats:
        return np.maximum(self.run.table["prompt_tokens"] - np.nan_to_num(self.run.table["cached_tokens"]), 0)

    @cached_property
    def ahead(self) -> Floats:
        """How many requests were in flight when this request was sent."""
        sent_s, ended_s = self.run.table["sent_s"], self.run.table["ended_s"]
        place = np.argsort(np.argsort(sent_s, kind="stable"))
        return place - count_until(ended_s[np.isfinite(sent_s)], sent_s)

    @cached_property
    def batch(self) -> Floats:
        """The mean number of streaming requests while this request streamed, itself included."""
        ok, first_s, ended_s = self.run.table.ok, self.first_s, self.run.table["ended_s"]
        first, last = (
            time_since(first_s[ok], at_s) - time_since(ended_s[ok], at_s) for at_s in (first_s, ended_s)
        )
        return (last - first) / np.where(ended_s > first_s, ended_s - first_s, np.nan)

    @cached_property
    def telemetry(self) -> Telemetry:
        """The server's samples from the time when the missed requests were in flight."""
        start_s, end_s = self.run.table["scheduled_s"][self.missed], self.run.table["ended_s"][self.missed]
        return Telemetry(self.run.series, [Window(np.nanmin(start_s), np.nanmax(end_s) + SAMPLE_INTERVAL_S)])

    @cached_property
    def started_late(self) -> Mask:
        """Whether the wait for the reply to begin is at fault, and not the decoding after it."""
        if self.limit != "e2el":
            return np.full(len(self.missed), self.limit == "ttft")
        waited_ms = 1000 * (self.first_s - self.run.table["scheduled_s"])
        decoding_ms = 1000 * (self.run.table["ended_s"] - self.first_s)
        lost_in_decoding_ms = np.nan_to_num(
            (self.tpot_ms - least(self.tpot_ms)) * (self.run.table["output_tokens"] - 1)
        )
        return (waited_ms > decoding_ms) | (
            waited_ms - least(waited_ms) > np.fmax(lost_in_decoding_ms, self.excess_ms / 2)
        )

    @cached_property
    def excess_ms(self) -> Floats:
        """By how much the request exceeded the limit."""
        if self.limit not in JUDGED_LATENCY:
            return np.full(len(self.missed), np.nan)
        return self.run.latencies_ms[JUDGED_LATENCY[self.limit]] - self.run.judgement.limits_ms[self.limit]

    @cached_property
    def reports_queue(self) -> bool:
        queued = self.telemetry.values("queued")
        return bool(len(queued) and np.median(queued) >= 1)

    @cached_property
    def was_held(self) -> Mask:
        """Whether the server took much longer to begin this reply than it can, or said that it had a queue."""
        return self.started_late & ((self.server_ms > 2 * least(self.server_ms)) | self.reports_queue)

    @cached_property
    def decoded_slowly(self) -> Mask:
        return ~self.started_late & (self.tpot_ms > SLOWER_DECODING * least(self.tpot_ms))

    def is_due_to(self, part_ms: Floats) -> Mask:
        """Whether `part_ms` was over half of the wait, or over a quarter and enough to exceed the limit."""
        share = part_ms / np.maximum(1000 * (self.first_s - self.run.table["scheduled_s"]), 1e-9)
        return self.started_late & ((share > 0.5) | ((share > 0.25) & (part_ms > self.excess_ms)))

    def what_is_known(self) -> str:
        """The evidence to give when no cause explains the miss."""
        alone = self.missed & (self.ahead == 0) & ~(self.batch > 1.5)
        if alone.sum() >= 3:
            return (
                f"{alone.sum():,} requests missed although no other was in flight, so lowering the load will not help. "
                "The server is this slow by itself, or it is far away."
            )
        blind = "" if "queued" in self.run.series else " The server publishes no queue or KV cache figures."
        return f"Sweep the rate or the concurrency to see whether the load is at fault.{blind}"


def least(values: Floats) -> float:
    return float(np.fmin.reduce(values, initial=np.nan))


def median(values: Floats, rows: Mask) -> float:
    known = values[rows & np.isfinite(values)]
    return float(np.median(known)) if len(known) else 0.0


def correlation(first: Floats, second: Floats) -> float:
    known = np.isfinite(first + second)
    if known.sum() < 5 or not (np.ptp(first[known]) > 1e-6 and np.ptp(second[known]) > 1e-6):
        return 0.0
    return float(np.corrcoef(first[known], second[known])[0, 1])
