import numpy as np
import pytest
from msgspec.structs import replace

from llmbench.measure.tabulation import tabulate
from tests.measure.made_records import assert_metrics, checks_of, served, summary_of


def untimed(record):
    first, rest = record.chunk_ms[:3], record.chunk_ms[3:]
    fields = {"untimed_chunks": len(rest), "last_untimed_chunk_ms": rest[-1], "first_answer_ms": None}
    return replace(record, chunk_ms=first, chunks_timed=False, **fields)


def one_in(weight, records):
    return [
        untimed(each) if index % weight else replace(each, sample_weight=weight)
        for index, each in enumerate(records)
    ]


def steady(count, gap_ms, **fields):
    return [served(at, (50 + gap_ms * np.arange(41)).tolist(), **fields) for at in range(count)]


def test_a_sample_whose_share_changes_with_the_load_gives_the_figures_of_all_replies():
    light, heavy = steady(30, 10, first_answer_ms=100), steady(80, 30, first_answer_ms=300)
    whole, sampled = summary_of(light + heavy), summary_of(light + one_in(8, heavy))
    for key in ("median_itl_ms", "mean_itl_ms", "std_itl_ms", "mean_first_answer_ms", "mean_decode_tpot_ms"):
        assert sampled[key] == pytest.approx(whole[key])
    assert_metrics(sampled, median_itl_ms=30, num_itl_samples=40 * 40, timed_stream_share=40 / 110)
    assert (whole["timed_stream_share"], checks_of(sampled)) == (1, checks_of(whole))


def test_the_timeline_holds_the_tokens_of_replies_that_were_not_timed():
    records = steady(16, 23)
    whole, sampled = (tabulate(each).columns.tokens_by_bin for each in (records, one_in(4, records)))
    assert sampled == pytest.approx(whole)


def test_a_group_with_too_few_timed_replies_has_no_itl():
    records = one_in(8, steady(96, 10, category="many") + steady(16, 10, category="few", first_answer_ms=60))
    groups = summary_of(records)["groups"]["category"]
    assert_metrics(groups["many"], median_itl_ms=10)
    assert_metrics(groups["few"], median_itl_ms=None, median_first_answer_ms=None, median_tpot_ms=10)
    assert "only 2 of these replies" in groups["few"]["unknown"]["median_itl_ms"]


def test_chunks_that_the_client_read_late_give_neither_a_gap_of_zero_nor_a_long_one():
    chunk_ms = [*range(50, 500, 10), 520, 520, 520, 530]
    summary = summary_of([served(0, chunk_ms, merged_chunks=2, late_chunks=[45, 46, 47])])
    assert_metrics(summary, mean_itl_ms=10, std_itl_ms=0, num_itl_samples=45)


def test_a_stall_that_the_server_ends_with_a_burst_is_one_long_gap():
    summary = summary_of([served(0, [50, 60, 100, 100, 100, 110], merged_chunks=2, late_chunks=[])])
    assert_metrics(summary, mean_itl_ms=20, num_itl_samples=3)


@pytest.mark.parametrize("late_chunks", [list(range(1, 31)), None], ids=["today", "saved earlier"])
def test_itl_is_unknown_when_the_client_read_many_chunks_late(late_chunks):
    chunk_ms = [50, *np.repeat(range(80, 380, 30), 3).tolist()]
    summary = summary_of([served(0, chunk_ms, merged_chunks=20, late_chunks=late_chunks)])
    assert_metrics(summary, median_itl_ms=None, p99_itl_ms=None, median_tpot_ms=10)
    assert "too late" in summary["unknown"]["median_itl_ms"]


@pytest.mark.parametrize(
    ("check", "chunk_ms", "fields"),
    [
        ("early_first_chunk", [5, *range(400, 800, 10)], {}),
        ("late_finish", range(50, 450, 10), {"output_tokens": 41, "e2el_ms": 900}),
    ],
)
def test_checks_on_the_pace_of_a_stream_work_on_a_sample(check, chunk_ms, fields):
    assert check in checks_of(summary_of(one_in(8, [served(at, chunk_ms, **fields) for at in range(80)])))
