"""Pages in a real browser: wide, narrow, dark, printed and copied as text."""

import re
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from llmbench.comparison.comparison import compare
from llmbench.core.checks import Check
from llmbench.core.records import Acceptance, Sample
from llmbench.report import views
from llmbench.report.comparison_view import comparison_page
from llmbench.report.grid import plain
from llmbench.report.run_view import run_page
from llmbench.results import open_result
from tests.released.folders import copy_of
from tests.report.browser import browser_page, needs_chromium
from tests.report.saved_runs import HOSTILE, failure, record, save_run, save_sweep, write_report

pytestmark = [pytest.mark.slow, needs_chromium]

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
COPY = """() => { getSelection().selectAllChildren(document.body); return getSelection().toString() }"""
# The right edge of the cell that stands furthest right.
RIGHT_EDGE = "cells => Math.max(...cells.map(each => each.getBoundingClientRect().right))"
PHONE_PX, A4_PX = 390, 718  # A4 with margins of 1 cm


@pytest.fixture(scope="module")
def browser():
    with browser_page() as page:
        yield page.context.browser


@pytest.fixture
def tab(browser):
    with browser.new_page(viewport={"width": 1280, "height": 900}) as page:
        yield page


@pytest.fixture(scope="module")
def report_of(tmp_path_factory):
    """Gives the address of the report of a folder that a release saved."""

    @cache
    def address(name):
        result = open_result(copy_of(name, tmp_path_factory.mktemp("saved") / name))
        views.write_report(result)
        return result.folder.report_path.as_uri()

    return address


def chart_texts(page, path):
    """Opens a report, and gives each chart's text by its caption. It must load and run nothing, and be legible."""
    faults, requests = [], []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())
    assert (faults, requests) == ([], [path.as_uri()])
    assert page.locator("script, img").count() == 0
    assert plain(HOSTILE) in page.text_content("body")
    for width in (1280, PHONE_PX):
        page.set_viewport_size({"width": width, "height": 900})
        assert page.evaluate(LAYOUT_FAULTS) == []
    charts = page.locator("figure").evaluate_all(CHARTS)
    assert all(shows_data for _, _, shows_data in charts)  # the first colour is drawn, and not just the axes
    return {caption: text for caption, text, _ in charts}


@pytest.mark.parametrize("name", ["mix", "paired", "curve", "search", "searches", "trials"])
def test_every_kind_of_page_fits_a_phone_and_a4_and_its_tables_copy_as_rows(tab, report_of, name):
    tab.goto(report_of(name))
    copied = tab.evaluate(COPY).splitlines()
    rows = tab.locator("table.figures tr").evaluate_all(
        "rows => rows.map(row => [...row.cells].map(each => each.textContent))"
    )
    assert rows
    lines = [[cell.strip() for cell in line.split("\t")] for line in copied]
    assert [row for row in rows if [cell.strip() for cell in row] not in lines] == []

    tab.set_viewport_size({"width": PHONE_PX, "height": 900})
    assert tab.evaluate(LAYOUT_FAULTS) == []
    assert tab.locator("table.figures td:nth-child(2)").evaluate_all(RIGHT_EDGE) <= PHONE_PX

    tab.set_viewport_size({"width": A4_PX, "height": 900})
    tab.emulate_media(media="print")
    assert tab.locator("td, th, svg").evaluate_all(RIGHT_EDGE) <= A4_PX + 1


def test_a_dark_page_has_light_text_in_its_charts_too_and_prints_on_white(tab, report_of):
    def brightness(selector, style):
        colour = tab.locator(selector).first.evaluate(f"each => getComputedStyle(each).{style}")
        return sum(map(int, re.findall(r"\d+", colour)[:3])) / 3

    tab.goto(report_of("paired"))
    tab.emulate_media(color_scheme="dark")
    assert brightness("body", "backgroundColor") < 40
    assert min(brightness(".answer", "color"), brightness("svg text", "fill")) > 200
    tab.emulate_media(media="print")
    assert brightness("body", "backgroundColor") == 255


def test_a_heading_has_an_anchor_and_a_row_leads_to_its_own_page(tab, report_of):
    tab.set_viewport_size({"width": 1280, "height": 300})
    tab.goto(report_of("curve"))
    tab.get_by_role("link", name="Load curve", exact=True).click()
    assert (tab.url.endswith("#load-curve"), tab.evaluate("scrollY") > 0) == (True, True)
    views.write_report(open_result(Path(urlsplit(tab.url).path).with_name("2")))
    tab.get_by_role("link", name="4", exact=True).click()
    expect(tab.locator("h1")).to_contain_text("concurrency=4: a closed loop of 4 concurrent users")


def test_a_run_report_draws_its_charts_and_keeps_hostile_text_as_text(tab, tmp_path):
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
    charts = chart_texts(tab, analysis.folder.report_path)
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


def test_a_sweep_report_draws_each_metric_along_the_swept_number(tab, tmp_path):
    jobs = [
        ({"repeat": repeat, "sampling.stop": stop, "workload.rate": rate}, rate + repeat / 100)
        for repeat in (0, 1)
        for stop in ("a", HOSTILE)
        for rate in (1, 2, 4)
    ]
    write_report(comparison_page(compare(save_sweep(tmp_path, jobs))), tmp_path)
    charts = chart_texts(tab, tmp_path / "report.html")
    assert "workload.rate (arrivals/s)" in charts["Output throughput"]
    assert "stop=a" in charts["Median end-to-end"]
    assert "Output throughput (tok/s)" in charts["Median TPOT against throughput"]
    assert '<td class="bad">' in (tmp_path / "report.html").read_text()
