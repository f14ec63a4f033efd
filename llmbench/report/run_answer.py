"""The sentences that open a run's report: the SLO's outcome and its cause, then speed, then cost."""

from llmbench.analysis.causes import CAUSES
from llmbench.analysis.summary import Analysis
from llmbench.config.slo import SloConfig
from llmbench.metrics import LIMITS, METRICS
from llmbench.records import Metrics
from llmbench.report.grid import figure, listed, number, percent


def answer(analysis: Analysis) -> list[str]:
    """Each item is a short paragraph, and the first is the answer itself."""
    summary = analysis.summary
    paragraphs = [
        *_slo(analysis),
        " ".join(filter(None, [_speed(analysis), _recorded(summary), _recovery(summary), _cost(summary)])),
    ]
    if summary["partial"]:
        paragraphs[0] = f"The run ended early. {paragraphs[0]}"
    return paragraphs


def slo_in_words(slo: SloConfig) -> str:
    limits = [f"{LIMITS[name]} {limit_ms:,.10g} ms" for name, limit_ms in slo.limits_ms.items()]
    return f"{100 * slo.attainment:.10g}% of requests within {listed(limits)}"


def _slo(analysis: Analysis) -> list[str]:
    summary, slos = analysis.summary, analysis.measurement.slos
    if not slos.is_set or not len(analysis.measurement.requests):
        return []
    if summary["slo_met"] is None:
        return [f"The SLO cannot be judged. {summary['unknown']['slo_met']}"]
    outcome = "met" if summary["slo_met"] else "missed"
    tenants = {name: group for name, group in summary["groups"]["tenant"].items() if "slo_met" in group}
    if not tenants:
        headline = f"The SLO was {outcome}{_share_within(summary, slos.run.attainment, ': ')}."
    else:
        named = [
            name + _share_within(group, slos.for_tenant(name).attainment, " (", ")")
            for name, group in tenants.items()
            if group["slo_met"] == summary["slo_met"]
        ]
        headline = f"The SLO was {outcome} for {'tenant' if len(named) == 1 else 'tenants'} {listed(named)}."
    return [headline, _why_missed(analysis)] if summary["slo_miss"] else [headline]


def _share_within(metrics: Metrics, needed: float, before: str, after: str = "") -> str:
    if metrics["slo_attainment"] is None:
        return ""
    return (
        f"{before}{percent(metrics['slo_attainment'])} of requests were within it, and {percent(needed)} must "
        f"be{after}"
    )


def _why_missed(analysis: Analysis) -> str:
    miss, summary = analysis.summary["slo_miss"], analysis.summary
    tenant, limit = miss["tenant"], miss["limit"]
    metrics = summary if tenant is None else summary["groups"]["tenant"][tenant]
    limits_ms = analysis.measurement.slos.for_tenant(tenant).limits_ms
    counts = {name: metrics.get(f"slo_missed_{name}") for name in limits_ms} | {"failures": metrics["failed"]}
    what = {name: f"exceeded the {LIMITS[name]} limit of {ms:,.10g} ms" for name, ms in limits_ms.items()}
    what["failures"] = "failed"
    requests = ("request" if counts[limit] == 1 else "requests") + (f" of {tenant}" if tenant else "")
    others = [f"{count:,} {what[name]}" for name, count in counts.items() if count and name != limit]
    facts = listed([f"{number(counts[limit])} {requests} {what[limit]}", *others])
    cause = CAUSES.get(miss["cause"])
    verdict = (
        f"The likely cause is {cause.label}." if cause else "The evidence does not single out one cause."
    )
    if limit == "failures":
        verdict = "A failed request misses every limit."
    return f"{miss['when'][0].upper()}{miss['when'][1:]}, {facts}. {verdict} {miss['evidence']}"


def _speed(analysis: Analysis) -> str:
    summary = analysis.summary
    if not summary["completed"]:
        return (
            f"No request completed, and {summary['failed']:,} failed."
            if summary["failed"]
            else "No request was measured."
        )
    rates = _phrases(
        summary,
        output_throughput="{} output tokens/s",
        inputs_per_s="{} inputs/s",
        **({} if summary["output_throughput"] else {"input_token_throughput": "{} input tokens/s"}),
        request_throughput="{} requests/s",
    )
    ttft = "a median TTFT of {} ms" + (" with buffering" if analysis.measurement.is_buffered else "")
    latencies = _phrases(summary, median_ttft_ms=ttft, median_tpot_ms="a median TPOT of {} ms") or _phrases(
        summary, median_e2el_ms="a median latency of {} ms"
    )
    failed = f" {percent(summary['failure_rate'])} of requests failed." if summary["failed"] else ""
    if not rates:
        return f"Requests had {listed(latencies)}.{failed}"
    return f"The server delivered {listed(rates)}, with {listed(latencies)}.{failed}"


def _recorded(summary: Metrics) -> str:
    now_ms = number(summary["median_e2el_ms"])
    medians = _phrases(
        summary,
        median_recorded_ttft_ms="a median TTFT of {} ms",
        median_recorded_e2el_ms=f"a median end-to-end time of {{}} ms (now {now_ms} ms)",
    )
    return f"When this traffic was recorded, it had {listed(medians)}." if medians else ""


def _recovery(summary: Metrics) -> str:
    if "time_to_recover_s" not in summary:
        return ""
    if summary["time_to_recover_s"] is None:
        return "It had not recovered from an overload when the load rose again or the run ended."
    return f"After an overload, it took {number(summary['time_to_recover_s'])} s to recover."


def _cost(summary: Metrics) -> str:
    per_token = _phrases(summary, usd_per_million_output_tokens="${} per million output tokens") or _phrases(
        summary, usd_per_million_tokens="${} per million tokens"
    )
    costs = per_token + _phrases(summary, usd_per_1000_good_requests="${} per 1,000 good requests")
    if costs:
        return f"At this load it costs {' or '.join(costs)}."
    return f"The cost is unknown. {reason}" if (reason := summary["unknown"].get("cost_usd")) else ""


def _phrases(summary: Metrics, **templates: str) -> list[str]:
    known = {key: text for key, text in templates.items() if summary.get(key) is not None}
    return [text.format(figure(METRICS[key], summary)) for key, text in known.items()]
