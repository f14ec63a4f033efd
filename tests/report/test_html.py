import json
import random
import re

import pytest
from msgspec.structs import replace

from llmbench.comparison.comparison import compare
from llmbench.core.records import Sample, Stage
from llmbench.report.comparison_view import comparison_page
from llmbench.report.run_view import run_page
from llmbench.report.terminal import print_page
from tests.commands import blank_charts
from tests.report.saved_runs import failure, record, save_run, write_report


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
