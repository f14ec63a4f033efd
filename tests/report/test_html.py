import json
import random
import re

import pytest
from msgspec.structs import replace

from llmbench.comparison.comparison import compare
from llmbench.core.checks import Check
from llmbench.core.records import Acceptance, Sample, Stage
from llmbench.report.comparison_view import comparison_page
from llmbench.report.grid import plain
from llmbench.report.run_view import run_page
from llmbench.report.terminal import print_page
from tests.commands import blank_charts
from tests.report.browser import browser_page, needs_chromium
from tests.report.saved_runs import HOSTILE, failure, record, save_run, save_sweep, write_report

# Text that leaves its chart or touches other text, and a page that is wider than the window.
LAYOUT_FAULTS = """() => {
    const faults = document.documentElement.scrollWidth > innerWidth ? ["the page is too wide"] : [];
    for (const chart of document.querySelectorAll("figure > svg")) {
        const frame = chart.getBoundingClientRect();
        const texts = [...chart.querySelectorAll("text")].map(each => [each.textContent, each.getBoundingClientRect()]);
        texts.forEach(([text, a], place) => {
            if (a.left < frame.left - 1 || a.right > frame.right + 1 || a.top < frame.top - 2) faults.push(text);
            for (const [other, b] of texts.slice(place + 1))
                if (a.left < b.right + 1 && b.left < a.right + 1 && a.top < b.bottom - 2 && b.top < a.bottom - 2)
                    faults.push(`${text} touches ${other}`);
        });
    }
    return faults;
}"""
CHARTS = """figures => figures.map(each => [
    each.firstChild.textContent,
    each.lastElementChild.textContent,
    each.lastElementChild.getBoundingClientRect().height > 60 && !!each.querySelector('svg [style*="#0072b2"]'),
])"""


def chart_texts(path):
    """Opens a report, and gives each chart's text by its caption. It must load and run nothing, and be legible."""
    with browser_page() as page:
        faults, requests = [], []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: faults.append(message.text))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        assert (faults, requests) == ([], [path.as_uri()])
        assert page.locator("script, img").count() == 0
        assert plain(HOSTILE) in page.text_content("body")
        for width in (1280, 390):
            page.set_viewport_size({"width": width, "height": 900})
            assert page.evaluate(LAYOUT_FAULTS) == []
        charts = page.locator("figure").evaluate_all(CHARTS)
    assert all(shows_data for _, _, shows_data in charts)  # the first colour is drawn, and not just the axes
    return {caption: text for caption, text, _ in charts}


@pytest.mark.slow
@needs_chromium
def test_a_run_report_draws_its_charts_and_keeps_hostile_text_as_text(tmp_path):
    texts = dict.fromkeys(("adapter", "prompt", "text", "conversation"), HOSTILE)
    texts["category"] = "</svg><script>"  # short enough for a chart's label to keep it whole
    analysis = save_run(
        tmp_path,
        [
            record(0, 80_000, 50_000, category="日本語", acceptance=Acceptance(8, 3, 4, [2, 1])),
            record(1, 200, 60_000, **texts),
            failure(2, HOSTILE),
        ],
        {"sampling.stop": HOSTILE, "slo.ttft_ms": 150},
        [Sample(at_s, {"queued": 2, "kv_cache_usage": 0.5}) for at_s in (0, 1)],
        checks=[Check(HOSTILE, HOSTILE)],
        engine={"name": "openai", "model": "</title>" + HOSTILE},
    )
    write_report(run_page(analysis), analysis.folder.path)
    charts = chart_texts(analysis.folder.report_path)
    assert {
        "ITL",
        "Each request",
        "Server use",
        "Median TPOT by adapter",
        "Acceptance by position",
    } <= charts.keys()
    assert "TTFT (ms)" in charts["TTFT"]
    assert "queued" in charts["Load"]
    assert "</svg><script>" in charts["Median TTFT by category"]
    page = analysis.folder.report_path.read_text()
    assert page.index('class="warning"') < page.index('class="headlines"') < page.index("<figure")


@pytest.mark.slow
@needs_chromium
def test_a_sweep_report_draws_each_metric_along_the_swept_number(tmp_path):
    jobs = [
        ({"repeat": repeat, "sampling.stop": stop, "workload.rate": rate}, rate + repeat / 100)
        for repeat in (0, 1)
        for stop in ("a", HOSTILE)
        for rate in (1, 2, 4)
    ]
    write_report(comparison_page(compare(save_sweep(tmp_path, jobs))), tmp_path)
    charts = chart_texts(tmp_path / "report.html")
    assert "workload.rate (arrivals/s)" in charts["Output throughput"]
    assert "stop=a" in charts["Median end-to-end"]
    assert "Output throughput (tok/s)" in charts["Median TPOT against throughput"]
    assert '<td class="bad">' in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("records", [[], [failure(0, sent_s=None, category="a"), failure(1, category="b")]])
def test_runs_with_no_good_request_have_reports(tmp_path, records):
    analysis = save_run(
        tmp_path / "0", records, {"slo.ttft_ms": 1}, state="aborted", stop_reason="the server died"
    )
    write_report(run_page(analysis), analysis.folder.path)
    write_report(comparison_page(compare([analysis.folder])), tmp_path)
    assert "the server died" in analysis.folder.report_path.read_text()
    assert "the server died" in (tmp_path / "report.html").read_text()


def test_the_command_to_copy_has_a_plain_url_and_requests_have_plain_names(tmp_path):
    records = [record(0), record(0, turn=1, category="qa")]
    with blank_charts():
        write_report(
            run_page(save_run(tmp_path, records, command=[r"engine.url=http\://host\:8000"])), tmp_path
        )
    page = (tmp_path / "report.html").read_text()
    assert "llmbench engine.url=http://host:8000<" in page
    assert "Request 0, follow-up 1 (qa)" in page


def random_record(draw, index):
    """Any mixture of what a record may lack."""
    status = draw.choice(["ok"] * 5 + ["error", "timeout", "gave_up", "cancelled"])
    made = record(
        index, draw.choice([1, 80, 900]), draw.choice([0, 10]), draw.choice([1, 2, 30]), draw.choice([0, 0.1])
    )
    made = replace(
        made, status=status, turn=draw.randrange(2), stage=draw.randrange(3), tenant=draw.choice("ab")
    )
    lacks = draw.choice([[], [], ["prompt_tokens"], ["ttft_ms", "output_tokens"]])
    if status != "ok":
        lacks = ["e2el_ms", *draw.choice([[], ["ttft_ms"], ["ttft_ms", "sent_s", "ended_s", "scheduled_s"]])]
    made = replace(made, **dict.fromkeys(lacks))
    return replace(made, streamed=status != "ok", chunk_ms=[]) if made.ttft_ms is None else made


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("seed", range(20))
def test_any_records_give_a_summary_without_nan_in_it_or_in_its_text(tmp_path, seed, capsys):
    draw = random.Random(seed)
    choices = {"slo.ttft_ms": 50, "slo.tpot_ms": 5, "slo.e2el_ms": 100, "engine.usd_per_hour": 1}
    choices |= {"measure": {"skip_s": 0.2}, "workload.tenants": {"a": {"slo": {"tpot_ms": 5}}, "b": {}}}
    settings = dict(draw.sample(list(choices.items()), draw.randrange(4)))
    stages = [Stage(str(place), place / 2, place / 2 + 0.5, draw.choice([0, 1, 9])) for place in range(3)]
    records = [random_record(draw, index) for index in range(draw.choice([1, 2, 5, 40]))]
    analysis = save_run(tmp_path, records, settings, stages=stages, open_loop=draw.random() < 0.5)
    json.dumps(analysis.summary, allow_nan=False)
    print_page(run_page(analysis))
    assert not re.search(r"\b(nan|None|inf)\b", capsys.readouterr().out)


@pytest.mark.slow
def test_a_report_of_many_requests_with_long_texts_stays_small(tmp_path):
    usual = record(0, tokens=2)
    records = (
        replace(
            usual,
            conversation=str(row),
            category=str(row % 70),
            e2el_ms=110 + row / 100,
            ended_s=row,
            prompt="<" * 10**6 * (row < 9),
            text="<" * 10**6 * (row < 9),
        )
        for row in range(20_000)
    )
    samples = [Sample(at_s, {"queued": at_s % 7}) for at_s in range(5_000)]
    analysis = save_run(tmp_path, records, {"sampling.logit_bias": dict.fromkeys(range(2000), -100)}, samples)
    write_report(run_page(analysis), analysis.folder.path)
    assert analysis.folder.report_path.stat().st_size < 1e6
    assert "Request 19999" in analysis.folder.report_path.read_text()  # the slowest
