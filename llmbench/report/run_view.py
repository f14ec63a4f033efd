"""The page of one run."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from llmbench.comparison.variants import flatten
from llmbench.core.records import Metrics, Record, Stage
from llmbench.measure.measurement import PERCENTILES
from llmbench.measure.metrics import GROUP_KINDS, METRICS, SHARE, SHARING_KINDS
from llmbench.measure.summary import Analysis
from llmbench.report import run_charts
from llmbench.report.grid import FEW_SAMPLES, Grid, figure, joined, marked_figure, number, percent
from llmbench.report.page import Fact, Fold, Headline, Page, Section
from llmbench.report.run_answer import answer
from llmbench.report.setup_view import has_follow_ups, job_label, load_of, page_about

SHOWN_REQUESTS = 20  # this many of the first requests, of the slowest and of the failed ones
MAX_HEADLINES = 6
HEADLINES = (
    *("output_throughput", "inputs_per_s", "slo_attainment", "usd_per_million_output_tokens"),
    *("median_ttft_ms", "median_tpot_ms", "median_e2el_ms", "median_task_ms"),
    *("request_throughput", "failure_rate"),
)
MAX_GROUP_ROWS = 64
FEW_SAMPLES_NOTE = f"{FEW_SAMPLES} Too few samples for this percentile."
GROUP_NOTES = {
    "stage": "Throughput is what the server delivered during the stage. The other columns describe the requests "
    "that were scheduled in it.",
    "turn": "Turn 0 is the first request of a conversation.",
}
# Each known latency has a row. A latency that is mapped to another has a row only if the two differ.
LATENCY_ROWS = {
    "ttft": None,
    "recorded_ttft": None,
    "scheduled_ttft": "ttft",
    "first_answer": "ttft",
    "tpot": None,
    "decode_tpot": "tpot",
    "itl": None,
    "e2el": None,
    "recorded_e2el": None,
    "scheduled_e2el": "e2el",
    "task": None,
}
# A phrase is left out when the summary has no value for its key. With `{key?}`, it is left out for 0 as well.
RESULTS = {
    "Requests": [
        "{completed} completed",
        "{failed} failed",
        "{rate_limited?} of those with HTTP 429",
        "{gave_up?} given up by their users",
        "{missing?} missing",
        "in {duration} s",
        "leaving out {skipped?} that were not measured",
    ],
    "Throughput": [
        "{output_throughput} output tok/s",
        "{total_token_throughput} total tok/s",
        "{request_throughput} req/s",
        "{inputs_per_s} inputs/s",
        "{request_goodput} req/s within the SLO",
    ],
    "Output speed": [
        "{output_throughput_per_user} tok/s per user",
        "{output_throughput_per_gpu} tok/s per GPU",
    ],
    "Cost": [
        "${usd_per_million_output_tokens} per million output tokens",
        "${usd_per_million_tokens} per million tokens of input and output",
        "${usd_per_1000_good_requests} per 1,000 good requests",
    ],
    "Traffic": [
        "{offered_request_rate} req/s offered",
        "{sent_request_rate} req/s sent",
        "up to {max_concurrent_requests} in flight",
    ],
    "Connections": ["{resent?} requests were sent again because the server had closed an idle connection"],
    "Input tokens": ["{total_input_tokens} served", "{asked_input_tokens} asked for"],
    "Output tokens": ["{total_output_tokens} served", "{asked_output_tokens} asked for"],
    "Prefix cache": [
        "{cached_token_share} of the input was cached",
        "the server counted {prefix_cache_hit_rate} hits",
        "an unlimited cache would serve {ideal_prefix_reuse?}",
    ],
    "Answers": ["{valid_share} fit their JSON schema or tools"],
    "Server": [
        "running requests peaked at {max_running?}",
        "the queue peaked at {max_queued?}",
        "KV cache up to {max_kv_cache_usage?} full",
        "{preemptions?} preemptions",
    ],
    "GPU": [
        "{mean_gpu_utilization} busy",
        "up to {max_gpu_memory_gib} GiB",
        "{mean_gpu_power_w} W",
        "{gpu_energy_j} J in all",
        "{joules_per_output_token} J per output token",
    ],
}
# A column is left out when no group has a value for it. Those of `OPTIONAL_COLUMNS` need a value other than 0.
GROUP_COLUMNS = {
    "slo_met": "SLO met",
    "slo_attainment": "within SLO",
    "offered_request_rate": "offered req/s",
    "completed": "ok",
    "failed": "failed",
    "gave_up": "gave up",
    "output_throughput": "output tok/s",
    "output_throughput_per_user": "tok/s per user",
    "inputs_per_s": "inputs/s",
    "median_ttft_ms": "TTFT median",
    "p99_ttft_ms": "TTFT p99",
    "median_tpot_ms": "TPOT median",
    "median_itl_ms": "ITL median",
    "median_e2el_ms": "E2E median",
    "median_task_ms": "task median",
    "valid_share": "valid",
}
OPTIONAL_COLUMNS = ("gave_up",)
SHOWN_ONLY_BY = {
    "output_throughput": tuple(kind for kind in GROUP_KINDS if kind not in SHARING_KINDS),
    "offered_request_rate": ("stage", "tenant"),
    "slo_met": ("tenant",),
    "output_throughput_per_user": ("category", "adapter", "turn", "endpoint", "replica"),
    "median_task_ms": ("tenant", "category"),
}


def run_page(analysis: Analysis) -> Page:
    summary, provenance = analysis.summary, analysis.provenance
    findings = [f"{each.setting} {each.outcome.replace('_', ' ')}" for each in provenance.preflight]
    notes = [("" if place else "Notes", note) for place, note in enumerate(provenance.data.get("notes", ()))]
    label, load = job_label(analysis.folder.path), load_of(analysis)
    title = f"{label}: {load}" if label else load[0].upper() + load[1:]
    page = page_about([analysis], title, commands=[provenance.command])
    page.answer, page.headlines = answer(analysis), _headlines(summary)
    page.checks = [each for each in summary.checks if each.name != "uneven_replica"]  # the answer says it
    page.setup += [*_stated(("Preflight", joined(*findings))), *notes]
    page.sections = [
        section(analysis) for section in (_imported_sections(analysis) if provenance.imported else SECTIONS)
    ]
    if provenance.prediction is None:
        return page

    from llmbench.report.prediction_view import as_prediction

    return as_prediction(page, analysis)


def _headlines(summary: Metrics) -> list[Headline]:
    metrics = [METRICS[key] for key in HEADLINES if summary.get(key) is not None][:MAX_HEADLINES]
    return [
        Headline(each.label, marked_figure(each, summary), each.unit.replace(SHARE, "")) for each in metrics
    ]


def _totals(analysis: Analysis) -> Section:
    return Section("Totals", facts=_result_facts(analysis.summary))


def _errors(analysis: Analysis) -> Section:
    errors = [(f"{each['count']:,} x", each["message"]) for each in analysis.summary["errors"]]
    return Section("Errors", facts=errors, is_private=True)


def _latencies(analysis: Analysis) -> Section:
    grids = [_latency_grid(analysis.summary)] if analysis.summary["completed"] else []
    return Section("Latency distributions", grids, charts=lambda: run_charts.distribution_charts(analysis))


def _breakdowns(analysis: Analysis) -> Section:
    summary = analysis.summary
    grids = list(_group_grids(analysis)) if summary["completed"] else []
    groups = {kind: _shown_groups(summary, kind, run_charts.MAX_BARS) for kind in run_charts.CHARTED_GROUPS}
    return Section("Breakdowns", grids, charts=lambda: run_charts.group_charts(groups))


def _timeline(analysis: Analysis) -> Section:
    note = run_charts.timeline_note(analysis)
    return Section("Request timeline", charts=lambda: run_charts.timeline_charts(analysis), note=note)


def _over_time(analysis: Analysis) -> Section:
    return Section(
        "Latency, load and server state over time",
        charts=lambda: [*run_charts.slo_charts(analysis), *run_charts.time_charts(analysis)],
    )


def _speculation(analysis: Analysis) -> Section:
    summary = analysis.summary
    grids = list(_speculation_grids(summary))
    return Section("Speculative decoding", grids, charts=lambda: run_charts.acceptance_charts(summary))


def _requests(analysis: Analysis) -> Section:
    table = analysis.table

    def folds() -> list[Fold]:
        slowest, failed = np.argsort(-table["e2el_ms"]), np.flatnonzero(table.failed)
        rows = {*range(SHOWN_REQUESTS), *slowest[:SHOWN_REQUESTS].tolist(), *failed[:SHOWN_REQUESTS].tolist()}
        return [_request_fold(record) for record in analysis.folder.read_records(rows)]

    note = (
        "These are the first requests, the slowest, and the first that failed. requests.jsonl has them all."
    )
    return Section(
        "Prompts and answers", folds=folds, note=note * (len(table) > SHOWN_REQUESTS), is_private=True
    )


def _request_fold(record: Record) -> Fold:
    facts = _stated(
        ("Prompt", record.prompt or "(synthetic tokens)"),
        ("Answer", record.text or ""),
        ("Error", record.error or ""),
        ("Invalid", record.invalid_reason or ""),
    )
    times = joined(
        record.ttft_ms is not None and f"TTFT {number(record.ttft_ms)} ms",
        record.output_tokens and f"{number(record.output_tokens)} tokens",
        f"{number(record.e2el_ms)} ms in all",
    )
    return Fold(request_name(record), facts, times if record.status == "ok" else "")


def _settings(analysis: Analysis) -> Section:
    config, provenance = analysis.config, analysis.provenance

    def folds() -> list[Fold]:
        # A logit bias of thousands of entries stays one setting, and is cut like any long text.
        sampling = config["sampling"] | {"logit_bias": str(config["sampling"]["logit_bias"])}
        parts: dict[str, Any] = {
            "Config": config | {"sampling": sampling},
            "Engine": provenance.engine,
            "Hardware": provenance.hardware,
            "Versions": provenance.versions,
        }
        return [
            Fold(name, [(key, str(value)) for key, value in flatten(each)]) for name, each in parts.items()
        ]

    return Section("Every setting", folds=folds, is_private=True)


SECTIONS = (
    _totals,
    _errors,
    _latencies,
    _breakdowns,
    _timeline,
    _over_time,
    _speculation,
    _requests,
    _settings,
)


def _imported_sections(analysis: Analysis) -> list[Callable[[Analysis], Section]]:
    """Another tool's file has no prompts and no server state, and may not say when each request was sent."""
    has_times = np.isfinite(analysis.table["sent_s"]).any()
    return [_totals, _errors, _latencies, *([_timeline] if has_times else []), _settings]


def request_name(record: Record) -> str:
    name = f"Request {record.conversation or record.id}" + (
        f", follow-up {record.turn}" if record.turn else ""
    )
    status = record.status.replace("_", " ") if record.status != "ok" else None
    labels = joined(record.tenant, record.category, record.adapter and f"adapter {record.adapter}", status)
    return f"{name} ({labels})" if labels else name


def _result_facts(summary: Metrics) -> list[Fact]:
    def filled(phrase: str) -> str:
        (placeholder, key, hides_zero), *_ = re.findall(r"({(\w+)(\??)})", phrase)
        if (value := summary.get(key)) is None or (hides_zero and not value):
            return ""
        return phrase.replace(placeholder, figure(METRICS[key], summary) if key in METRICS else number(value))

    return _stated(*((label, joined(*map(filled, phrases))) for label, phrases in RESULTS.items()))


def _stated(*facts: Fact) -> list[Fact]:
    return [fact for fact in facts if fact[1]]


def _latency_grid(summary: Metrics) -> Grid:
    statistics = ["mean", *PERCENTILES]
    rows = [
        [
            run_charts.LATENCY_NAMES[name],
            *(marked_figure(METRICS[f"{each}_{name}_ms"], summary) for each in statistics),
        ]
        for name, beside in LATENCY_ROWS.items()
        if summary.get(f"mean_{name}_ms") is not None and (not beside or _differs(summary, name, beside))
    ]
    note = joined(_footnote(rows), summary["unknown"].get("median_tpot_ms"), separator=" ")
    return Grid("Latency (ms)", ["", *statistics], rows, note)


def _differs(summary: Metrics, name: str, beside: str) -> bool:
    pairs = [(summary[f"{each}_{name}_ms"], summary[f"{each}_{beside}_ms"]) for each in ("median", "p99")]
    return any(value and base and value - base > max(2, 0.02 * base) for value, base in pairs)


def _footnote(rows: list[list[str]]) -> str:
    return FEW_SAMPLES_NOTE if any(cell.endswith(FEW_SAMPLES) for row in rows for cell in row[1:]) else ""


def _shown_groups(summary: Metrics, kind: str, limit: int = MAX_GROUP_ROWS) -> dict[str, Metrics]:
    """The largest groups of one kind, in their own order. Empty where one group is the whole run."""

    def size(metrics: Metrics) -> int:
        return int(metrics["completed"] + metrics["failed"] + metrics["gave_up"])

    groups: dict[str, Metrics] = summary["groups"][kind]
    if [size(group) for group in groups.values()] == [size(summary)]:
        return {}
    largest = set(sorted(groups, key=lambda name: -size(groups[name]))[:limit])
    return {name: group for name, group in groups.items() if name in largest}


def _group_grids(analysis: Analysis) -> Iterator[Grid]:
    """The table of endpoints is left out if it would repeat another, as when each tenant has its own endpoint."""
    summary, seen = analysis.summary, []
    for kind, all_groups in summary["groups"].items():
        groups = _shown_groups(summary, kind)
        figures = {(each["completed"], each["failed"], each["mean_e2el_ms"]) for each in groups.values()}
        if not groups or (kind == "endpoint" and figures in seen):
            continue
        seen.append(figures)
        keys = [key for key in GROUP_COLUMNS if _has_column(key, kind, list(groups.values()))]
        rows = [
            [name, *(marked_figure(METRICS[key], group) for key in keys)] for name, group in groups.items()
        ]
        if kind == "stage":
            unit = "conversations/s" if has_follow_ups(summary) else "req/s"
            described = {stage.name: _stage_in_words(stage, unit) for stage in analysis.provenance.stages}
            rows = [[described.get(name, name), *cells] for name, *cells in rows]
        left_out = len(all_groups) - len(rows)
        urls = analysis.provenance.engine.get("replicas", ()) if kind == "replica" else ()
        note = joined(
            _footnote(rows),
            GROUP_NOTES.get(kind),
            *(_recovery_in_words(name, group) for name, group in groups.items()),
            *(f"Replica {index} is {url}." for index, url in enumerate(urls) if str(index) in groups),
            left_out and f"summary.json has {left_out:,} more, all smaller.",
            separator=" ",
        )
        yield Grid(f"By {kind} (latencies in ms)", [kind, *(GROUP_COLUMNS[key] for key in keys)], rows, note)


def _stage_in_words(stage: Stage, rate_unit: str) -> str:
    """A mix whose tenants have different stages has no one load for a stage, so only its start is given."""
    loads = (stage.concurrency, stage.to_concurrency) if stage.rate is None else (stage.rate, stage.to_rate)
    load = " to ".join(f"{each:g}" for each in loads if each is not None)
    unit = rate_unit if stage.rate is not None else "user" if load == "1" else "users"
    return f"{stage.name}: {f'{load} {unit} ' * bool(load)}from {stage.start_s:g} s"


def _recovery_in_words(stage: str, metrics: Metrics) -> str:
    if "time_to_recover_s" not in metrics:
        return ""
    if (after_s := metrics["time_to_recover_s"]) is None:
        return f"In stage {stage}, the server did not recover from the overload."
    return f"The server recovered from the overload {number(after_s)} s after stage {stage} began."


def _has_column(key: str, kind: str, groups: list[Metrics]) -> bool:
    values = [group[key] for group in groups if group.get(key) is not None]
    return kind in SHOWN_ONLY_BY.get(key, [kind]) and (
        any(values) if key in OPTIONAL_COLUMNS else bool(values)
    )


def _speculation_grids(summary: Metrics) -> Iterator[Grid]:
    if "spec_decode_draft_tokens" not in summary:
        return
    groups = [("overall", summary), *_shown_groups(summary, "category").items()]
    groups = [(name, group) for name, group in groups if "spec_decode_draft_tokens" in group]
    columns = {
        "num_drafts": "drafts",
        "draft_tokens": "draft tokens",
        "accepted_tokens": "accepted tokens",
        "acceptance_rate": "accepted %",
        "acceptance_length": "acceptance length",
        "tokens_per_step": "tokens per step",
    }
    rows = [[name, *(number(group[f"spec_decode_{key}"]) for key in columns)] for name, group in groups]
    note = "Acceptance length is 1 + accepted / drafts. Tokens per step also counts steps with no draft."
    yield Grid("Speculation", ["", *columns.values()], rows, note)
    rates = [(name, group["spec_decode_per_position_acceptance_rates"]) for name, group in groups]
    if positions := max(len(each or ()) for _, each in rates):
        rows = [[name, *map(percent, each + [0] * (positions - len(each)))] for name, each in rates if each]
        yield Grid("Acceptance by draft position", ["", *map(str, range(1, positions + 1))], rows)
