import re

import pytest

from llmbench.comparison.comparison import compare
from llmbench.comparison.curves import find_curves
from llmbench.report.curve_view import curves_answer, curves_page
from llmbench.report.terminal import print_page
from tests.queueing import Model, closed_loop
from tests.report.saved_runs import HOSTILE, at_pace, record, save_run, write_report

USERS = (1, 2, 4, 8, 16)


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    """Two servers, with 2 slots and with 8. Each step takes 50 ms, so a request that has a slot takes 200."""
    path, runs = tmp_path_factory.mktemp("sweep"), []
    for model, slots in ((HOSTILE, 2), ("large", 8)):
        for users in USERS:
            records = closed_loop(Model(slots, 0.05, 0, 0), users, 4, output_len=4)
            settings = {
                "engine.model": model,
                "workload.concurrency": users,
                "slo.ttft_ms": 100,
                "engine.gpus": 2,
            }
            runs.append(save_run(path / str(len(runs)), records, settings).folder)
    return path, compare(runs)


def test_each_other_variant_has_a_line_with_its_knee_where_the_slots_run_out(swept):
    curves = find_curves(swept[1])
    assert [[point.load for point in line.points] for line in curves.lines] == [list(USERS)] * 2
    assert [line.knee.load for line in curves.lines] == [2, 8]
    assert curves_answer(curves)[1].startswith(
        "With model=large, the SLO is met up to 8 concurrent users, and missed from 16 concurrent users. The knee is"
    )


def test_the_terminal_opens_with_the_answer_and_asks_for_no_repeats(swept, capsys):
    print_page(curves_page(find_curves(swept[1]), swept[1]))
    out = capsys.readouterr().out
    assert (out.strip().startswith("With model="), "needs repeats" in out, "\x1b" in out) == (
        True,
        False,
        False,
    )


@pytest.mark.slow
def test_the_report_draws_the_limit_and_links_each_point_to_its_run(swept):
    path, comparison = swept
    page = write_report(curves_page(find_curves(comparison), comparison), path)
    charts = re.findall(r"<svg.*?</svg>", page, re.S)
    for chart in charts:
        assert re.findall(r'href="(\d+)/report.html"', chart) == [str(number) for number in range(10)]
    assert ("SLO limit" in charts[0], "tok/s per GPU" in charts[-1], "<script" in page) == (True, True, False)


@pytest.mark.parametrize("values", [{"sampling.top_k": (1, 2, 3)}, {"workload.rate": (None, 2, 3)}])
def test_a_sweep_over_anything_but_a_number_for_the_load_is_no_curve(tmp_path, values):
    ((key, each),) = values.items()
    runs = [save_run(tmp_path / str(job), at_pace(1), {key: value}).folder for job, value in enumerate(each)]
    assert find_curves(compare(runs)) is None


def curve_output(tmp_path, capsys, records):
    settings = [{"workload.rate": rate, "slo.tpot_ms": 15} for rate in (1, 2)]
    comparison = compare(
        [save_run(tmp_path / str(job), records, each).folder for job, each in enumerate(settings)]
    )
    print_page(curves_page(find_curves(comparison), comparison))
    return capsys.readouterr().out


def test_the_rate_of_conversations_is_not_called_a_rate_of_requests(tmp_path, capsys):
    assert "met up to 2 conversations/s" in curve_output(tmp_path, capsys, [record(0), record(1, turn=1)])


def test_the_curve_shows_the_tpot_that_the_slo_judges(tmp_path, capsys):
    records = [record(0, tpot_ms=20, output_tokens=41, first_chunk_tokens=31)]  # vLLM's formula gives 5 ms
    cells = curve_output(tmp_path, capsys, records).split()
    assert ("20.0" in cells, "5.00" in cells, "missed" in cells) == (True, False, True)


def test_a_curve_that_never_bends_claims_no_knee(tmp_path):
    runs = [
        save_run(
            tmp_path / str(users), closed_loop(Model(), users, 2), {"workload.concurrency": users}
        ).folder
        for users in (1, 2, 4)
    ]
    assert curves_answer(find_curves(compare(runs)))[0].startswith(
        "There is no knee up to 4 concurrent users"
    )
