"""The sentences that open a run's report: the SLO's outcome and its cause, then speed, then cost."""

from llmbench.config.slo import SloConfig
from llmbench.core.records import Metrics
from llmbench.measure.causes import CAUSES
from llmbench.measure.measurement import Measurement
from llmbench.measure.metrics import LIMITS, METRICS
from llmbench.measure.summary import Analysis
from llmbench.report.grid import counted, figure, listed, number, percent

SHORT_REPLAY = (
    "This replay had far fewer tokens than its log counts, so it is lighter than the logged traffic, and it is not "
    "compared with the recorded latencies."
)


def answer(analysis: Analysis) -> list[str]:
    """Each item is a short paragraph, and the first is the answer itself."""
    summary = analysis.summary
    paragraphs = [
        *_slo(analysis),
        " ".join(filter(None, [_speed(analysis), _recorded(summary), _recovery(summary), _cost(summary)])),
    ]
    if uneven := summary.get("uneven_replica"):
        paragraphs[0] += f" Replica {uneven['name']} {uneven['finding']}. {uneven['evidence']}"
    if any(check.name == "short_replay" for check in summary.checks):
        paragraphs[0] = f"{SHORT_REPLAY} {paragraphs[0]}"
    if summary["partial"]:
        paragraphs[0] = f"The run ended early. {paragraphs[0]}"
    if tool := summary.get("measured_by"):
        paragraphs.append(f"{tool} measured this run, and llmbench imported its result.")
    return paragraphs


def slo_in_words(slo: SloConfig) -> str:
    return f"{_required_share(slo)} of requests within {_limits_in_words(slo)}"


def _required_share(slo: SloConfig) -> str:
    return f"{100 * slo.attainment:.10g}%"


def _limits_in_words(slo: SloConfig) -> str:
    return listed([f"{limit_ms:,.10g} ms {LIMITS[name]}" for name, limit_ms in slo.limits_ms.items()])


def _slo(analysis: Analysis) -> list[str]:
    summary, whole = analysis.summary, analysis.measurement
    if not whole.has_slo or not (len(whole.requests) or analysis.provenance.imported):
        return []
    if (is_met := summary["slo_met"]) is None:
        return [f"The SLO cannot be judged. {summary['unknown']['slo_met']}"]
    outcome = "met" if is_met else "missed"
    tenants = {
        name: each for name, each in whole.groups("tenant").items() if each.has_slo and whole.slos.tenants
    }
    sentences = [
        f"The SLO was {outcome} for tenant {name}: {_attainment(each)}."
        for name, each in tenants.items()
        if each.slo_met == is_met
    ] or [f"The SLO was {outcome}: {_attainment(whole)}."]
    if is_met:
        if any(check["name"] == "queue_growing" for check in summary["checks"]):
            sentences.append("But the queue was still growing, so a longer run at this load may miss it.")
        return [" ".join(sentences)]
    if not (miss := summary["slo_miss"]):
        return [" ".join(sentences)]
    whose = f" for {miss['tenant']}" if len(sentences) > 1 else ""
    cause = CAUSES.get(miss["cause"])
    sentences.append(
        f"The likely cause{whose} is {cause.label}." if cause else f"No single cause stands out{whose}."
    )
    met = [name for name, each in tenants.items() if each.slo_met]
    return [" ".join(sentences), _why_missed(analysis), *[f"The SLO was met for {listed(met)}."] * bool(met)]


def _attainment(measured: Measurement) -> str:
    """Counts come first, since a share of 94.96% would be rounded to the 95% that it misses."""
    slo, good, bad = measured.slos.run, int(measured.good.sum()), int(measured.bad.sum())
    judged = good + bad + int(measured.unjudged.sum())
    count, verb = (bad, "were not") if judged > good + bad and not measured.slo_met else (good, "were")
    return (
        f"{count:,} of {judged:,} requests ({percent(count / judged)}) {verb} within {_limits_in_words(slo)}, "
        f"and {_required_share(slo)} must be"
    )


def _why_missed(analysis: Analysis) -> str:
    miss, summary = analysis.summary["slo_miss"], analysis.summary
    tenant, limit = miss["tenant"], miss["limit"]
    metrics = summary if tenant is None else summary["groups"]["tenant"][tenant]
    limits_ms = analysis.measurement.slos.for_tenant(tenant).limits_ms
    counts = {name: metrics.get(f"slo_missed_{name}") for name in limits_ms} | {"failures": metrics["failed"]}
    what = {name: f"exceeded the {LIMITS[name]} limit" for name in limits_ms}
    what["failures"] = "did not complete" if metrics["failed_cancelled"] else "failed"
    requests = ("request" if counts[limit] == 1 else "requests") + (f" of {tenant}" if tenant else "")
    when = miss["when"][0].upper() + miss["when"][1:]
    others = [f"{count:,} {what[name]}" for name, count in counts.items() if count and name != limit]
    also = f" Also, {listed(others)}." if others else ""
    return f"{when}, {number(counts[limit])} {requests} {what[limit]}. {miss['evidence'].rstrip('.')}.{also}"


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
    requests = analysis.measurement.requests
    stopped, others = int(requests.stopped.sum()), int((requests.failed & ~requests.stopped).sum())
    failed = f" {percent(others / len(requests))} of requests failed." if others else ""
    failed += f" llmbench cancelled {counted(stopped, 'request')} when it stopped the run." if stopped else ""
    if not rates:
        return f"Requests had {listed(latencies)}.{failed}"
    return f"The server delivered {listed(rates)}{f', with {listed(latencies)}' * bool(latencies)}.{failed}"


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
        return "The server had not recovered from an overload when the load rose again or the run ended."
    return f"After an overload, the server took {number(summary['time_to_recover_s'])} s to recover."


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
