"""Every metric, defined once. The summary, comparisons, reports and MLflow all read this table.

A new metric is one entry here.
"""

import difflib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from llmbench.core.errors import UserError
from llmbench.measure import timed_sample
from llmbench.measure.measurement import PERCENTILES, Measurement
from llmbench.measure.table import ratio

Better = Literal["higher", "lower"]

GROUP_KINDS = ("stage", "tenant", "endpoint", "replica", "category", "adapter", "turn")
# These groups have no load of their own, so their tokens a second would show only their share of the workload.
SHARING_KINDS = ("category", "adapter", "turn")
FAILED_STATUSES = ("error", "timeout", "empty", "cancelled")
LIMITS = {"ttft": "TTFT", "tpot": "TPOT", "e2el": "end-to-end"}
SHARE = "share"  # the unit of a value from 0 to 1, which reports show as a percentage

BUFFERED = (
    "Replies arrived in bursts, so the times of their chunks are not the model's. See the check `buffering`."
)
UNSHOWN = "The usage counts tokens that were generated before the stream began, and does not say how many."
NOT_STREAMED = "The replies were not streamed, so only their end-to-end time is known."


@dataclass(frozen=True)
class Metric:
    key: str
    label: str
    unit: str
    better: Better | None
    """None for a figure that describes the run and is neither good nor bad."""
    compute: Callable[[Measurement], Any]
    applies: Callable[[Measurement], object] = lambda m: True
    """Where this is false, the summary leaves the key out."""
    unknown: Callable[[Measurement], str | None] = lambda m: None
    """Gives a reason where the records cannot tell the value. The summary then holds null and that reason."""
    in_groups: bool = True
    group: tuple[str, str] | None = None
    """The kind and name of the group, for a key such as `groups.tenant.chat.p95_ttft_ms`."""

    @property
    def title(self) -> str:
        return f"{self.label} ({self.unit})" if self.unit not in ("", SHARE) else self.label

    @property
    def label_in_sentence(self) -> str:
        """The label "Median TTFT" becomes "median TTFT", and "GPU energy" stays as it is."""
        return self.label[0].lower() + self.label[1:] if self.label[1:2].islower() else self.label

    @property
    def own_key(self) -> str:
        """The key without its group."""
        return self.key.rpartition(".")[2]

    def applies_to(self, measurement: Measurement) -> bool:
        return (self.in_groups or not measurement.group) and bool(self.applies(measurement))

    def value(self, measurement: Measurement) -> Any:
        """Computes this metric and no other. None where it does not apply or cannot be known."""
        if self.group and not measurement.group:
            group = measurement.groups(self.group[0]).get(self.group[1])
            return group and self.value(group)
        is_known = self.applies_to(measurement) and not self.unknown(measurement)
        return self.compute(measurement) if is_known else None

    def read(self, summary: Mapping[str, Any]) -> Any:
        """The metric's value in a saved summary, or None."""
        return self._holder(summary).get(self.own_key)

    def why_unknown(self, summary: Mapping[str, Any]) -> str | None:
        reason: str | None = self._holder(summary).get("unknown", {}).get(self.own_key)
        return reason

    def _holder(self, summary: Mapping[str, Any]) -> Mapping[str, Any]:
        return summary["groups"].get(self.group[0], {}).get(self.group[1], {}) if self.group else summary


def find_metric(name: str) -> Metric:
    """Takes a key of the summary, or `groups.KIND.NAME.KEY`."""
    if not name.startswith("groups."):
        if name not in METRICS:
            close = difflib.get_close_matches(name, METRICS, n=3)
            hint = f" Did you mean {' or '.join(close)}?" if close else ""
            raise UserError(f"There is no metric called {name!r}.{hint} docs/metrics.md lists them all")
        return METRICS[name]
    kind, _, rest = name.removeprefix("groups.").partition(".")
    group, _, key = rest.rpartition(".")  # a group's name may hold dots
    if kind not in GROUP_KINDS or not group:
        raise UserError(
            f"{name!r} names no group's metric. Write groups.KIND.NAME.METRIC, such as "
            f"groups.tenant.chat.p95_ttft_ms, where KIND is one of {', '.join(GROUP_KINDS)}"
        )
    metric = find_metric(key)
    if not metric.in_groups:
        raise UserError(f"{key} is measured only for a whole run, so {name} does not exist. Use {key}")
    return replace(metric, key=name, label=f"{metric.label} of {kind} {group}", group=(kind, group))


def has_enough_samples(percent: float, samples: int) -> bool:
    """Whether at least one sample lies beyond the percentile. Otherwise it is little more than the maximum."""
    return samples * (100 - percent) >= 100


def _unstreamed(m: Measurement) -> str | None:
    return NOT_STREAMED if m.is_unstreamed else None


def _chunks_untimed(m: Measurement) -> str | None:
    return BUFFERED if m.is_buffered else _unstreamed(m)


def _gaps_unknown(m: Measurement) -> str | None:
    return _chunks_untimed(m) or timed_sample.why_gaps_are_unknown(m.requests)


def _first_answer_unknown(m: Measurement) -> str | None:
    return _unstreamed(m) or timed_sample.why_sample_is_too_small(m.requests)


def _pace_unknown(m: Measurement) -> str | None:
    return UNSHOWN if m.has_unshown_tokens else _chunks_untimed(m)


def _no_time(m: Measurement) -> str | None:
    if m.duration_s != 0 or m.run.skip_s is None:
        return None
    return "No steady time is left between measure.skip_s and the start of the last request."


def _no_rate(m: Measurement) -> str | None:
    if m.group and m.group[0] in SHARING_KINDS and m.shares_its_time:
        return "Its requests shared the server's time with others, so read output_throughput_per_user for its speed."
    return _no_time(m)


def _cost_unknown(m: Measurement) -> str | None:
    return _no_time(m) or m.bill.unknown


def _slo_unknown(m: Measurement) -> str | None:
    if m.slo_met is not None:
        return None
    if m.unmeasured_tenants:
        return f"Tenant {m.unmeasured_tenants[0]} has an SLO, but none of its requests was measured."
    if m.unjudged.any():
        return UNSHOWN if m.total("has_unshown_tokens") else BUFFERED
    return _unstreamed(m) or "No request could be judged against the SLO."


def _attainment_unknown(m: Measurement) -> str | None:
    return _pace_unknown(m) if m.unjudged.any() else None


def _goodput_unknown(m: Measurement) -> str | None:
    return _attainment_unknown(m) or (_no_rate(m) if m.has_slo and m.group else None)


def _all_tokens(m: Measurement) -> float | None:
    input_tokens = m.delivered("prompt_tokens")
    return input_tokens and input_tokens + (m.delivered("output_tokens") or 0)


def _has(column: str) -> Callable[[Measurement], object]:
    return lambda m: len(m.known(column))


def _samples(name: str) -> Callable[[Measurement], object]:
    return lambda m: m.statistics_ms(name)["samples"]


# The rest of the file is a table, which reads best with one metric on each line.
# fmt: off
def _counts() -> Iterator[Metric]:
    def failed_as(status: str) -> Metric:
        return Metric(f"failed_{status}", f"Failed requests ({status})", "", "lower", lambda m: m.count(status))

    def refusals(m: Measurement) -> int:
        return int((m.requests["http_status"] == 429).sum())

    def longest_retry_after_s(m: Measurement) -> float | None:
        waits_s = m.requests["retry_after_s"]
        return float(waits_s[waits_s >= 0].max()) if (waits_s >= 0).any() else None

    def failed(m: Measurement) -> int:
        return int(m.requests.failed.sum())

    def scores(m: Measurement) -> Any:
        """Failed requests count too, with their score of zero."""
        return m.requests["score"][m.requests["score"] >= 0]

    yield Metric("duration", "Duration", "s", None, lambda m: m.duration_s)
    yield Metric("completed", "Completed requests", "", None, lambda m: m.count("ok"))
    yield Metric("failed", "Failed requests", "", "lower", failed)
    yield Metric("failure_rate", "Failure rate", SHARE, "lower", lambda m: ratio(failed(m), len(m.requests)))
    yield from map(failed_as, FAILED_STATUSES)
    yield Metric("rate_limited", "Requests refused with HTTP 429", "", "lower", refusals)
    yield Metric("max_retry_after_s", "Longest Retry-After", "s", "lower", longest_retry_after_s, refusals)
    yield Metric("gave_up", "Requests given up by their users", "", "lower", lambda m: m.count("gave_up"))
    yield Metric("resent", "Requests sent twice", "", "lower", lambda m: int((m.requests["resends"] > 0).sum()))
    yield Metric("valid_share", "Valid answers", SHARE, "higher", lambda m: m.mean("valid"), _has("valid"))
    yield Metric("score", "Score", SHARE, "higher", lambda m: float(scores(m).mean()), lambda m: len(scores(m)))


def _tokens() -> Iterator[Metric]:
    def total(key: str, label: str, column: str) -> Metric:
        return Metric(key, label, "tokens", None, lambda m: m.total(column))

    def asked(key: str, label: str, column: str) -> Metric:
        def unknown(m: Measurement) -> str | None:
            is_partial = 0 < len(m.known(column)) < m.count("ok")
            return "Only some of the requests asked for an exact length." if is_partial else None

        return replace(total(key, label, column), unknown=unknown)

    def cached_share(m: Measurement) -> float | None:
        return ratio(m.total("cached_tokens"), m.total("prompt_tokens"))

    def ideal_reuse(m: Measurement) -> float | None:
        return m.run.provenance.data.get("ideal_prefix_reuse") if m.run.provenance and m.is_whole_run else None

    def of_ideal(m: Measurement) -> float | None:
        served = cached_share(m)
        return ratio(_prefix_hit_rate(m) if served is None else served, ideal_reuse(m))

    yield total("total_input_tokens", "Input", "prompt_tokens")
    yield total("total_output_tokens", "Output", "output_tokens")
    yield Metric("mean_input_tokens", "Mean input", "tokens", None, lambda m: m.mean("prompt_tokens"))
    yield Metric("mean_output_tokens", "Mean output", "tokens", None, lambda m: m.mean("output_tokens"))
    yield asked("asked_input_tokens", "Input asked for", "asked_prompt_tokens")
    yield asked("asked_output_tokens", "Output asked for", "asked_output_tokens")
    yield Metric("total_inputs", "Inputs embedded or ranked", "", None, lambda m: m.total("inputs"), _has("inputs"))
    yield total("cached_tokens", "Input served from the cache", "cached_tokens")
    yield Metric("cached_token_share", "Cached input", SHARE, "higher", cached_share)
    yield Metric("ideal_prefix_reuse", "Ideal prefix reuse", SHARE, None, ideal_reuse, in_groups=False)
    yield Metric("cache_efficiency", "Cache hits over ideal", SHARE, "higher", of_ideal, ideal_reuse, in_groups=False)


def _rates() -> Iterator[Metric]:
    def rate(key: str, label: str, unit: str, amount: Callable[[Measurement], float | None]) -> Metric:
        return Metric(key, label, unit, "higher", lambda m: m.per_second(amount(m)), unknown=_no_rate)

    def per_user(m: Measurement) -> float | None:
        return ratio(1000, m.statistics_ms("decode_tpot").get("mean"))

    def output_per_gpu(m: Measurement) -> float | None:
        return ratio(m.delivered("output_tokens"), m.prices.total_gpus)

    yield rate("request_throughput", "Request throughput", "req/s", lambda m: m.delivered())
    yield rate("output_throughput", "Output throughput", "tok/s", lambda m: m.delivered("output_tokens"))
    yield rate("input_token_throughput", "Input throughput", "tok/s", lambda m: m.delivered("prompt_tokens"))
    yield rate("total_token_throughput", "Total throughput", "tok/s", _all_tokens)
    inputs = rate("inputs_per_s", "Inputs a second", "inputs/s", lambda m: m.delivered("inputs"))
    yield replace(inputs, applies=_has("inputs"))
    yield Metric("output_throughput_per_user", "Speed per user", "tok/s", "higher", per_user, unknown=_pace_unknown)
    per_gpu = rate("output_throughput_per_gpu", "Output throughput per GPU", "tok/s", output_per_gpu)
    yield replace(per_gpu, applies=lambda m: m.prices.gpus or not m.group)
    yield Metric("offered_request_rate", "Offered load", "req/s", None, lambda m: m.arrival_rate("scheduled_s"))
    yield Metric("sent_request_rate", "Sent load", "req/s", None, lambda m: m.arrival_rate("sent_s"), in_groups=False)
    yield Metric("max_concurrent_requests", "Most in flight", "", None, lambda m: m.most_in_flight, in_groups=False)


def _latency(name: str, label: str, **fields: Any) -> tuple[str, Metric]:
    return name, Metric(name, label, "ms", "lower", _samples(name), **fields)


LATENCIES = dict(
    [
        _latency("ttft", "TTFT", unknown=_unstreamed),
        _latency("tpot", "TPOT", unknown=_pace_unknown),
        _latency("itl", "ITL", unknown=_gaps_unknown),
        _latency("e2el", "end-to-end"),
        _latency("scheduled_ttft", "TTFT from schedule", unknown=_unstreamed),
        _latency("scheduled_e2el", "end-to-end from schedule"),
        _latency("first_answer", "time to first answer token", unknown=_first_answer_unknown),
        _latency("decode_tpot", "TPOT after the first chunk", unknown=_pace_unknown),
        _latency("task", "whole task", applies=_samples("task")),
        _latency("recorded_ttft", "recorded TTFT", applies=_samples("recorded_ttft")),
        _latency("recorded_e2el", "recorded end-to-end", applies=_samples("recorded_e2el")),
        _latency("cap_wait", "wait for a client slot", in_groups=False),
        _latency("send_lag", "send lag", in_groups=False),
        _latency("connect", "time to connect", in_groups=False),
    ]
)
"""Each latency gives six metrics, `{mean,std,median,p90,p95,p99}_NAME_ms`."""


def _latencies() -> Iterator[Metric]:
    def statistic_of(latency: Metric, statistic: str) -> Metric:
        prefixes = {"mean": "Mean", "std": "Standard deviation of", "median": "Median"}
        key, label = f"{statistic}_{latency.key}_ms", f"{prefixes.get(statistic, statistic)} {latency.label}"
        return replace(latency, key=key, label=label, compute=lambda m: m.statistics_ms(latency.key).get(statistic))

    for name, latency in LATENCIES.items():
        yield from (statistic_of(latency, statistic) for statistic in ("mean", "std", *PERCENTILES))
        if name in ("ttft", "tpot", "itl", "task"):
            yield Metric(f"num_{name}_samples", f"{latency.label} samples", "", None, _samples(name), latency.applies)


def _slo() -> Iterator[Metric]:
    def over_limit(name: str) -> Metric:
        def count(m: Measurement) -> int:
            return int(m.over_limit(name).sum())

        label, unknown = f"Requests over the {LIMITS[name]} limit", LATENCIES[name].unknown
        return Metric(f"slo_missed_{name}", label, "", "lower", count, lambda m: name in m.slos.limited, unknown)

    def goodput(m: Measurement) -> float | None:
        return m.per_second(m.delivered_good) if m.has_slo else None

    def attainment(m: Measurement) -> float | None:
        return ratio(int(m.good.sum()), int((m.good | m.bad | m.unjudged).sum()))

    def has_slo(m: Measurement) -> bool:
        return m.has_slo

    def unrecovered(m: Measurement) -> str | None:
        never = m.recovery and m.recovery.after_s is None
        return "Requests were still slow when the load rose again or the run ended." if never else None

    def recovery_s(m: Measurement) -> float | None:
        return m.recovery.after_s if m.recovery else None

    yield Metric("request_goodput", "Goodput", "req/s", "higher", goodput, unknown=_goodput_unknown)
    yield Metric("slo_attainment", "Requests within the SLO", SHARE, "higher", attainment, has_slo, _attainment_unknown)
    yield Metric("slo_met", "SLO met", "", "higher", lambda m: m.slo_met, has_slo, _slo_unknown)
    yield from map(over_limit, LIMITS)
    yield Metric("time_to_recover_s", "Time to recover", "s", "lower", recovery_s, lambda m: m.recovery, unrecovered)


def _costs() -> Iterator[Metric]:
    def cost(key: str, label: str, per: float, amount: Callable[[Measurement], float | None]) -> Metric:
        def compute(m: Measurement) -> float | None:
            return ratio(m.bill.usd, amount(m), times=per)

        return Metric(key, label, "USD", "lower", compute, lambda m: m.prices.is_set or not m.group, _cost_unknown)

    def output(m: Measurement) -> float | None:
        return m.delivered("output_tokens")

    yield cost("cost_usd", "Cost of the measured load", 1, lambda m: 1)
    yield cost("usd_per_million_output_tokens", "Cost per million output tokens", 1e6, output)
    yield cost("usd_per_million_tokens", "Cost per million tokens, input and output", 1e6, _all_tokens)
    yield cost("usd_per_1000_requests", "Cost per 1,000 requests", 1e3, lambda m: m.delivered())
    good = cost("usd_per_1000_good_requests", "Cost per 1,000 good requests", 1e3, lambda m: m.delivered_good)
    yield replace(good, unknown=lambda m: _cost_unknown(m) or _attainment_unknown(m))


def _speculation() -> Iterator[Metric]:
    def of(name: str, label: str, unit: str, better: Better | None, read: Callable[[Any], Any]) -> Metric:
        return Metric(
            f"spec_decode_{name}", label, unit, better, lambda m: read(m.speculation), lambda m: m.speculation
        )

    yield of("num_drafts", "Drafts", "", None, lambda it: it.counts.drafts)
    yield of("draft_tokens", "Draft tokens", "", None, lambda it: it.counts.draft_tokens)
    yield of("accepted_tokens", "Accepted tokens", "", None, lambda it: it.counts.accepted_tokens)
    yield of("acceptance_rate", "Acceptance rate", "%", "higher", lambda it: it.acceptance_pct)
    yield of("acceptance_length", "Acceptance length", "", "higher", lambda it: it.acceptance_length)
    yield of("tokens_per_step", "Tokens per step", "", "higher", lambda it: it.tokens_per_step)


def _prefix_hit_rate(m: Measurement) -> float | None:
    return ratio(m.telemetry.growth("prefix_cache_hits"), m.telemetry.growth("prefix_cache_queries"))


def _server() -> Iterator[Metric]:
    def sampled(
        key: str, label: str, unit: str, better: Better | None, compute: Callable[[Measurement], Any]
    ) -> Metric:
        return Metric(key, label, unit, better, compute, lambda m: compute(m) is not None, in_groups=False)

    def gauge(statistic: str, name: str, label: str, unit: str, better: Better | None) -> Metric:
        def compute(m: Measurement) -> float | None:
            return m.telemetry.peak(name) if statistic == "max" else m.telemetry.mean(name)

        return sampled(f"{statistic}_{name}", label, unit, better, compute)

    def energy_j(m: Measurement) -> float | None:
        return m.telemetry.growth("gpu_energy_j")

    def per_joule(m: Measurement) -> float | None:
        return ratio(m.delivered("output_tokens"), energy_j(m))

    yield gauge("max", "running", "Most requests running", "", None)
    yield gauge("max", "queued", "Most requests queued", "", "lower")
    yield gauge("max", "kv_cache_usage", "Peak KV cache use", SHARE, "lower")
    yield gauge("max", "gpu_memory_gib", "Peak GPU memory", "GiB", "lower")
    yield gauge("mean", "gpu_utilization", "Mean GPU use", SHARE, None)
    yield gauge("mean", "gpu_power_w", "Mean GPU power", "W", "lower")
    yield sampled("preemptions", "Preemptions", "", "lower", lambda m: m.telemetry.growth("preemptions"))
    yield sampled("prefix_cache_hit_rate", "Prefix cache hit rate", SHARE, "higher", _prefix_hit_rate)
    yield sampled("gpu_energy_j", "GPU energy", "J", "lower", energy_j)
    yield sampled("output_tokens_per_joule", "Output per joule", "tok/J", "higher", per_joule)
    yield sampled("joules_per_output_token", "Energy per output token", "J", "lower", lambda m: ratio(1, per_joule(m)))


def _client() -> Iterator[Metric]:
    def of_workers(key: str, label: str, unit: str, combine: Callable[..., Any], read: Callable[[Any], Any]) -> Metric:
        def compute(m: Measurement) -> Any:
            values = [value for worker in m.run.workers if (value := read(worker)) is not None]
            return combine(values) if values and m.is_whole_run else None

        return Metric(key, label, unit, "lower", compute, in_groups=False)

    def merged_share(m: Measurement) -> float | None:
        return timed_sample.share_of_timed_chunks(m.requests, "merged_chunks")

    def timed_share(m: Measurement) -> float | None:
        return timed_sample.timed_share(m.requests)

    yield of_workers("client_cpu_s", "Client CPU time", "s", sum, lambda it: it.cpu_s)
    yield of_workers("client_cpu_share", "Busiest worker's CPU", SHARE, max, lambda it: ratio(it.cpu_s, it.wall_s))
    yield of_workers("client_p99_loop_delay_ms", "p99 client loop delay", "ms", max, lambda it: it.p99_loop_delay_ms)
    yield Metric("merged_chunk_share", "Chunks read together", SHARE, "lower", merged_share, in_groups=False)
    yield Metric("timed_stream_share", "Streams timed for ITL", SHARE, None, timed_share, in_groups=False)


METRICS: dict[str, Metric] = {
    metric.key: metric
    for family in (_counts, _tokens, _rates, _latencies, _slo, _costs, _speculation, _server, _client)
    for metric in family()
}
