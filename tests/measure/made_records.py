"""Records and summaries with chosen figures."""

from dataclasses import asdict

import pytest

from llmbench.config.slo import SloConfig
from llmbench.core.records import Provenance, Record, WorkerStats
from llmbench.measure.measurement import measure_records
from llmbench.measure.summary import summarise


def served(at_s, chunk_ms, *, wait_s=0.0, late_s=0.0, connect_s=0.0, **fields):
    chunk_ms, sent_s = list(chunk_ms), at_s + wait_s + late_s + connect_s
    times = {"scheduled_s": at_s, "ready_s": at_s + wait_s, "started_s": sent_s - connect_s, "sent_s": sent_s}
    times |= {"ended_s": sent_s + chunk_ms[-1] / 1000, "ttft_ms": chunk_ms[0], "e2el_ms": chunk_ms[-1]}
    fields = {"output_tokens": len(chunk_ms), "token_source": "usage"} | fields
    return Record(str(at_s), "ok", chunk_ms=chunk_ms, **times | fields)


def summary_of(records, slo=None, samples=(), config=None, **facts):
    measurement = measurement_of(records, slo, samples, config, **facts)
    return summarise(measurement, measurement.run.provenance)


def checks_of(summary):
    return {check["name"]: check["message"] for check in summary["checks"]}


def measurement_of(records, slo=None, samples=(), config=None, **facts):
    plain = {
        "started_unix_s": 0,
        "command": [],
        "versions": {},
        "hardware": {},
        "engine": {},
        "data": {"name": "made"},
    }
    plain |= {
        "plan_hash": "",
        "planned_requests": len(records),
        "open_loop": True,
        "synthetic": False,
        "state": "finished",
    }
    config = {"slo": asdict(slo or SloConfig())} | (config or {})
    return measure_records(records, config, Provenance(**plain | facts), samples)


def assert_metrics(summary, **expected):
    assert {key: summary[key] for key in expected} == pytest.approx(expected)


def worker(clock="kernel", cpu_s=1.0, delay_ms=0.5, **fields):
    return [WorkerStats("host", clock, cpu_s, 10.0, delay_ms, delay_ms, **fields)]


def bursts(first_ms, gap_ms, *sizes):
    return [first_ms + gap_ms * burst for burst, size in enumerate(sizes) for _ in range(size)]
