"""What each kind of result says on its page, whatever shows it."""

import re

import pytest

from llmbench.comparison.comparison import compare
from llmbench.comparison.speedup import Speedup
from llmbench.core.sweep_folder import SweepFolder
from llmbench.report.comparison_view import progress_line
from llmbench.report.markdown import markdown_of
from llmbench.report.progress import say_brief
from llmbench.report.run_charts import slo_charts
from llmbench.report.views import page_of, show
from llmbench.results import open_result
from tests.released.folders import copy_of
from tests.report.saved_runs import failure, record, save_run, save_sweep

LOADS = {
    "run": "an open loop at 4 req/s",
    "mix": "a mix of batch and chat",
    "grid": "a closed loop of 2 concurrent users",
    "paired": "a closed loop of 2 concurrent users",
    "curve": "a closed loop of 1, 2 and 4 concurrent users",
    "search": r"an open loop, in \d probes at 2 to [\d.]+ req/s",
    "searches": r"an open loop, in \d+ probes at 1.56 to [\d.]+ req/s",
    "trials": "a closed loop of 1, 2 and 3 concurrent users",
}


@pytest.fixture
def saved(tmp_path):
    return lambda name: open_result(copy_of(name, tmp_path / name))


@pytest.mark.parametrize("name", LOADS)
def test_every_page_says_what_was_run(saved, name):
    page = page_of(saved(name))
    facts = dict(page.setup)
    assert re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d UTC", facts["Date"])
    assert (facts["Model"], page.title.endswith(" on queueing")) == ("queueing", True)
    assert "at http://127.0.0.1:" in facts["Server"]
    assert "the client ran on" in facts["Hardware"]
    assert re.fullmatch(LOADS[name], facts["Load"])
    has_price = name in ("run", "search", "searches")
    assert facts["Prices"] == ("$2.00 an hour for each replica" if has_price else "none given")
    given = {"run": "workload.rate=4", "mix": "workload=mix", "curve": "workload.concurrency=1,2,4"}
    given |= {"search": "search=rate", "trials": ""}  # that release did not save a sweeper's command
    assert given.get(name, "frequency_penalty=0,0.5") in page.command


@pytest.mark.parametrize("name", ["grid", "paired", "search", "searches"])
def test_no_two_jobs_of_a_study_have_one_title(saved, name):
    titles = [page_of(each).title for each in saved(name).children]
    assert len(set(titles)) == len(titles) > 1


def test_the_command_is_the_one_that_was_given_without_its_folder(saved):
    folder = SweepFolder(saved("paired").path)
    listing = open_result(folder.path).listing
    listing.command = ["-m", "verdict=paired", "sampling.stop='a b',c", "hydra.sweep.dir=taken"]
    folder.write_listing(listing)
    command = page_of(open_result(folder.path)).command
    assert command == """llmbench -m verdict=paired 'sampling.stop='"'"'a b'"'"',c'"""


def test_a_study_that_failed_or_was_stopped_says_so_below_its_answer(saved):
    assert "stopped before its end" in page_of(saved("paired-interrupted")).answer[1]
    folder = SweepFolder(saved("grid").path)
    assert not any("failed" in each for each in page_of(open_result(folder.path)).answer)
    listing = open_result(folder.path).listing
    listing.failures = ["Job 5 failed: out of memory"]
    folder.write_listing(listing)
    page = page_of(open_result(folder.path))
    assert page.answer[1].startswith("A part of this study failed")
    assert page.sections[0].folds()[0].facts == [("Failure 1", "Job 5 failed: out of memory")]
    assert "out of memory" not in markdown_of(page)


def test_a_change_has_one_word_and_a_speed_up_says_whether_it_is_decided(tmp_path):
    comparison = compare(save_sweep(tmp_path, [({"seed": 0}, 1), ({"seed": 1}, 1)]))
    comparison.comparisons[0].verdict, comparison.comparisons[0].decision = (
        "no_clear_difference",
        "equivalent",
    )
    comparison.speedups = [
        Speedup(
            variant="seed=1",
            overall=1.33,
            groups={"qa": 1.92, "rag": 1.5, "math": 0.7, "translation": 1.1},
            acceptance_length=2.4,
            equal_output_share=None,
            group_intervals={"qa": (0.19, 19.13), "rag": (1.2, 1.9), "math": (0.6, 0.8)},
            group_questions={"qa": 2, "rag": 30, "math": 25, "translation": 1},
        )
    ]
    grids = {section.title: section.grids for section in page_of(comparison).sections}
    assert grids["Changes from the baseline"][0].rows[0][:3] == ["Output throughput", "equivalent", "+0.0%"]
    (speedups,) = grids["Speed-ups"]
    assert speedups.rows[:4] == [
        ["qa", "undecided", "(1.92×)", "0.19× to 19.13×", "2"],
        ["rag", "faster", "1.50×", "1.20× to 1.90×", "30"],
        ["math", "slower", "0.70×", "0.60× to 0.80×", "25"],
        ["translation", "undecided", "(1.10×)", "unknown", "1"],
    ]
    assert "weigh more in output throughput" in speedups.note


def test_the_chart_over_time_marks_the_limit_and_the_period_of_a_miss(tmp_path):
    records = [record(index, 900 if 20 <= index < 30 else 100) for index in range(60)]
    missed = save_run(tmp_path / "missed", records, {"slo.ttft_ms": 500})
    met = save_run(tmp_path / "met", records, {"slo.ttft_ms": 1000})
    marks = [re.findall(r">(SLO \w+)<", slo_charts(each)[0].svg) for each in (missed, met)]
    assert marks == [["SLO limit", "SLO missed"], ["SLO limit"]]


@pytest.mark.parametrize(
    ("low_pct", "high_pct", "words"), [(-93.8, 1741.9, "too early to tell"), (-9, 4, "(-9.0% to +4.0%)")]
)
def test_progress_shows_an_interval_only_once_it_says_something(tmp_path, low_pct, high_pct, words):
    comparison = compare(save_sweep(tmp_path, [({"seed": 0}, 1), ({"seed": 1}, 1)]))
    for change in comparison.comparisons:
        change.low_pct, change.high_pct = low_pct, high_pct
    line = progress_line(comparison)
    assert (words in line, "1,741" in line) == (True, False)


def test_a_warning_of_a_sweeps_jobs_is_explained_once(tmp_path, capsys):
    for seed in (0, 1):
        say_brief(
            save_run(tmp_path / str(seed), [record(0), failure(1, "out of memory")], {"seed": seed}).summary
        )
    show(open_result(tmp_path))
    out, err = capsys.readouterr()
    assert (err.count("Checks raised: failures"), "out of memory" in err) == (2, False)
    assert out.count("WARNING (failures)") == 1
