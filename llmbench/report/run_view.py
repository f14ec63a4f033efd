"""The detail of one run, as the terminal and its report both show it."""

import re
import shlex
from collections.abc import Iterator

from llmbench.core.records import Metrics, Provenance, Record, Stage
from llmbench.measure.measurement import PERCENTILES
from llmbench.measure.metrics import LATENCIES, METRICS
from llmbench.measure.summary import Analysis
from llmbench.report.grid import FEW_SAMPLES, Grid, figure, marked_figure, number, percent

MAX_GROUP_ROWS = 64
FEW_SAMPLES_NOTE = f"{FEW_SAMPLES} Too few samples for this percentile."
GROUP_NOTES = {
    "stage": "Throughput is what the server delivered during the stage. The other columns describe the requests "
    "that were scheduled in it.",
    "turn": "Turn 0 is the first request of a conversation.",
}
LATENCY_NAMES = {name: each.label[0].upper() + each.label[1:] for name, each in LATENCIES.items()}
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
    "Load": [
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
    "offered_request_rate": "offered req/s",
    "completed": "ok",
    "failed": "failed",
    "gave_up": "gave up",
    "output_throughput": "output tok/s",
    "inputs_per_s": "inputs/s",
    "median_ttft_ms": "TTFT median",
    "p99_ttft_ms": "TTFT p99",
    "median_tpot_ms": "TPOT median",
    "median_itl_ms": "ITL median",
    "median_e2el_ms": "E2E median",
    "median_task_ms": "task median",
    "valid_share": "valid",
    "slo_attainment": "within SLO",
    "slo_met": "SLO met",
}
OPTIONAL_COLUMNS = ("gave_up",)
SHOWN_ONLY_BY = {
    "offered_request_rate": ("stage", "tenant"),
    "slo_met": ("tenant",),
    "median_task_ms": ("tenant", "category"),
}

Fact = tuple[str, str]


def command_line(provenance: Provenance) -> str:
    """Hydra escapes the colons of a URL, though it reads them as they are."""
    return shlex.join(
        ["python", "-m", "llmbench", *(word.replace("\\:", ":") for word in provenance.command)]
    )


def request_name(record: Record) -> str:
    name = f"Request {record.conversation or record.id}" + (
        f", follow-up {record.turn}" if record.turn else ""
    )
    status = record.status.replace("_", " ") if record.status != "ok" else None
    labels = _joined(record.tenant, record.category, record.adapter and f"adapter {record.adapter}", status)
    return f"{name} ({labels})" if labels else name


def setup_facts(analysis: Analysis) -> list[Fact]:
    engine, data = analysis.provenance.engine, analysis.provenance.data
    time_unit = data.get("time_unit") and f"time unit {data['time_unit']}"
    digest = data.get("digest") and f"SHA-256 {data['digest'][:12]}"
    findings = [f"{each.setting} {each.outcome.replace('_', ' ')}" for each in analysis.provenance.preflight]
    server = _joined(engine.get("name"), engine.get("version"), separator=" ")
    return _stated(
        ("Engine", _joined(server, engine.get("model"))),
        ("Data", _joined(data["name"], f"format {data.get('format')}", time_unit, digest)),
        *(("", note) for note in data.get("notes", ())),
        ("Preflight", _joined(*findings)),
    )


def result_facts(summary: Metrics) -> list[Fact]:
    def filled(phrase: str) -> str:
        (placeholder, key, hides_zero), *_ = re.findall(r"({(\w+)(\??)})", phrase)
        if (value := summary.get(key)) is None or (hides_zero and not value):
            return ""
        return phrase.replace(placeholder, figure(METRICS[key], summary) if key in METRICS else number(value))

    return _stated(*((label, _joined(*map(filled, phrases))) for label, phrases in RESULTS.items()))


def _joined(*parts: object, separator: str = ", ") -> str:
    return separator.join(str(part) for part in parts if part)


def _stated(*facts: Fact) -> list[Fact]:
    return [fact for fact in facts if fact[1]]


def latency_grid(summary: Metrics) -> Grid:
    statistics = ["mean", *PERCENTILES]
    rows = [
        [LATENCY_NAMES[name], *(marked_figure(METRICS[f"{each}_{name}_ms"], summary) for each in statistics)]
        for name, beside in LATENCY_ROWS.items()
        if summary.get(f"mean_{name}_ms") is not None and (not beside or _differs(summary, name, beside))
    ]
    note = _joined(_footnote(rows), summary["unknown"].get("median_tpot_ms"), separator=" ")
    return Grid("Latency (ms)", ["", *statistics], rows, note)


def _differs(summary: Metrics, name: str, beside: str) -> bool:
    pairs = [(summary[f"{each}_{name}_ms"], summary[f"{each}_{beside}_ms"]) for each in ("median", "p99")]
    return any(value and base and value - base > max(2, 0.02 * base) for value, base in pairs)


def _footnote(rows: list[list[str]]) -> str:
    return FEW_SAMPLES_NOTE if any(cell.endswith(FEW_SAMPLES) for row in rows for cell in row[1:]) else ""


def has_follow_ups(summary: Metrics) -> bool:
    """Whether a conversation has several requests. `workload.rate` counts conversations, not requests."""
    return any(turn != "0" for turn in summary["groups"].get("turn", ()))


def shown_groups(summary: Metrics, kind: str, limit: int = MAX_GROUP_ROWS) -> dict[str, Metrics]:
    """The largest groups of one kind, in their own order. Empty where one group is the whole run."""

    def size(metrics: Metrics) -> int:
        return int(metrics["completed"] + metrics["failed"] + metrics["gave_up"])

    groups: dict[str, Metrics] = summary["groups"][kind]
    if [size(group) for group in groups.values()] == [size(summary)]:
        return {}
    largest = set(sorted(groups, key=lambda name: -size(groups[name]))[:limit])
    return {name: group for name, group in groups.items() if name in largest}


def group_grids(analysis: Analysis) -> Iterator[Grid]:
    """The table of endpoints is left out if it would repeat another, as when each tenant has its own endpoint."""
    summary, seen = analysis.summary, []
    for kind, all_groups in summary["groups"].items():
        groups = shown_groups(summary, kind)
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
        note = _joined(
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


def speculation_grids(summary: Metrics) -> Iterator[Grid]:
    if "spec_decode_draft_tokens" not in summary:
        return
    groups = [("overall", summary), *shown_groups(summary, "category").items()]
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
