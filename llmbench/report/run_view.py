"""What is said of one run, on the terminal and in its report alike."""

import re
from collections.abc import Iterator

from llmbench.analysis.metrics import PERCENTILES, has_enough_samples
from llmbench.analysis.summary import Analysis
from llmbench.config.slo import SloConfig
from llmbench.records import Metrics
from llmbench.report.grid import Grid, number, percent

MAX_GROUP_ROWS = 64
FEW_SAMPLES = "*"
FEW_SAMPLES_NOTE = "* Too few samples for this percentile."
LATENCY_NAMES = {"ttft": "TTFT", "tpot": "TPOT", "itl": "ITL", "e2el": "End-to-end"}
# Each is shown where it differs from the latency beside it.
OTHER_LATENCIES = {
    "scheduled_ttft": ("TTFT from schedule", "ttft"),
    "scheduled_e2el": ("End-to-end from schedule", "e2el"),
    "first_answer": ("First answer token", "ttft"),
}
# A phrase, up to its comma, is left out when the summary lacks its key.
RESULTS = {
    "Requests": "{completed} completed, {failed} failed, {missing} missing, in {duration} s",
    "Throughput": "{output_throughput} output tok/s, {total_token_throughput} total tok/s, "
    "{request_throughput} req/s",
    "Load": "{offered_request_rate} req/s offered, {sent_request_rate} req/s sent, "
    "at most {max_concurrent_requests} in flight",
    "Input tokens": "{total_input_tokens} served, {asked_input_tokens} asked, {cached_token_share} cached, "
    "{ideal_prefix_reuse} ideal reuse",
    "Output tokens": "{total_output_tokens} served, {asked_output_tokens} asked",
    "Server": "at most {max_running} running, at most {max_queued} queued, KV cache up to "
    "{max_kv_cache_usage}, {prefix_cache_hit_rate} prefix hits, {preemptions} preemptions",
    "GPU": "{mean_gpu_utilization} busy, at most {max_gpu_memory_gib} GiB, {mean_gpu_power_w} W, "
    "{gpu_energy_j} J, {output_tokens_per_joule} output tok/J",
}
GAUGES = ("max_running", "max_queued", "preemptions")  # counts, which Prometheus gives as floats
SHARE_ENDINGS = ("_share", "_reuse", "_usage", "_hit_rate", "_utilization")

Fact = tuple[str, str]


def setup_facts(analysis: Analysis) -> list[Fact]:
    engine, data = analysis.provenance.engine, analysis.provenance.data
    time_unit = data.get("time_unit") and f"time unit {data['time_unit']}"
    digest = data.get("digest") and f"SHA-256 {data['digest'][:12]}"
    verdicts = [f"{each.setting} {each.outcome.replace('_', ' ')}" for each in analysis.provenance.preflight]
    server = _joined(engine.get("name"), engine.get("version"), separator=" ")
    return _stated(
        ("Engine", _joined(server, engine.get("model"))),
        ("Data", _joined(data["name"], f"format {data.get('format')}", time_unit, digest)),
        *(("", note) for note in data.get("notes", ())),
        ("Preflight", _joined(*verdicts)),
    )


def result_facts(analysis: Analysis) -> list[Fact]:
    shown = {
        key: percent(value) if key.endswith(SHARE_ENDINGS) else number(int(value) if key in GAUGES else value)
        for key, value in analysis.summary.items()
        if isinstance(value, int | float) and (value or key not in ("missing", "preemptions"))
    }

    def filled(phrase: str) -> str:
        is_known = all(key in shown for key in re.findall(r"{(\w+)}", phrase))
        return phrase.format_map(shown) if is_known else ""

    facts = [(label, _joined(*map(filled, phrases.split(", ")))) for label, phrases in RESULTS.items()]
    return _stated(*facts, ("SLO", _slo(analysis)))


def _slo(analysis: Analysis) -> str:
    summary, slo = analysis.summary, SloConfig(**analysis.config["slo"])
    if not slo.limits_ms:
        return ""
    misses = [
        f"{summary[f'slo_missed_{name}']:,} over the {LATENCY_NAMES[name]} limit of {limit:,.10g} ms"
        for name, limit in slo.limits_ms.items()
    ]
    return (
        f"{'met' if summary['slo_met'] else 'MISSED'}: {percent(summary['slo_attainment'])} of requests were "
        f"good ({percent(slo.attainment)} needed), goodput {number(summary['request_goodput'])} req/s; "
        + _joined(*misses, summary["failed"] and f"{summary['failed']:,} failed")
    )


def _joined(*parts: object, separator: str = ", ") -> str:
    return separator.join(str(part) for part in parts if part)


def _stated(*facts: Fact) -> list[Fact]:
    return [fact for fact in facts if fact[1]]


def latency(metrics: Metrics, name: str, statistic: str) -> str:
    value = metrics[f"{statistic}_{name}_ms"]
    samples = metrics[f"num_{name}_samples" if name in ("tpot", "itl") else "completed"]
    is_sound = value is None or statistic == "mean" or has_enough_samples(PERCENTILES[statistic], samples)
    return number(value) + ("" if is_sound else FEW_SAMPLES)


def latency_grid(summary: Metrics) -> Grid:
    names = LATENCY_NAMES | {
        name: label for name, (label, beside) in OTHER_LATENCIES.items() if _differs(summary, name, beside)
    }
    statistics = ["mean", *PERCENTILES]
    rows = [[label, *(latency(summary, name, each) for each in statistics)] for name, label in names.items()]
    return Grid("Latency (ms)", ["", *statistics], rows, _footnote(rows))


def _differs(summary: Metrics, name: str, beside: str) -> bool:
    pairs = [(summary[f"{each}_{name}_ms"], summary[f"{each}_{beside}_ms"]) for each in ("median", "p99")]
    return any(value and base and value - base > max(2, 0.02 * base) for value, base in pairs)


def _footnote(rows: list[list[str]]) -> str:
    return FEW_SAMPLES_NOTE if any(cell.endswith(FEW_SAMPLES) for row in rows for cell in row[1:]) else ""


def shown_groups(summary: Metrics, kind: str, limit: int = MAX_GROUP_ROWS) -> dict[str, Metrics]:
    """The largest groups of one kind, in their own order. Empty where one group is the whole run."""
    groups: dict[str, Metrics] = summary["groups"][kind]
    sizes = {name: group["completed"] + group["failed"] for name, group in groups.items()}
    if list(sizes.values()) == [summary["completed"] + summary["failed"]]:
        return {}
    largest = set(sorted(sizes, key=lambda name: -sizes[name])[:limit])
    return {name: group for name, group in groups.items() if name in largest}


def group_grids(summary: Metrics) -> Iterator[Grid]:
    latencies = [("ttft", "median"), ("ttft", "p99"), *((name, "median") for name in ("tpot", "itl", "e2el"))]
    header = [
        "ok",
        "failed",
        "output tok/s",
        "TTFT median",
        "TTFT p99",
        "TPOT median",
        "ITL median",
        "E2E median",
    ]
    has_slo = "slo_attainment" in summary
    for kind, all_groups in summary["groups"].items():
        rows = [
            [
                name,
                *(number(group[key]) for key in ("completed", "failed", "output_throughput")),
                *(latency(group, *each) for each in latencies),
                *([percent(group["slo_attainment"])] if has_slo else []),
            ]
            for name, group in shown_groups(summary, kind).items()
        ]
        if rows:
            left_out = len(all_groups) - len(rows)
            rest = left_out and f"summary.json has {left_out:,} smaller groups more."
            note = _joined(_footnote(rows), "Tok/s is over the whole run.", rest, separator=" ")
            yield Grid(f"By {kind} (ms)", [kind, *header, *["within SLO"] * has_slo], rows, note)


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
