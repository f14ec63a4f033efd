"""Every kind of folder that the release saved opens whole."""

import json

import pytest

import llmbench as api
from tests.commands import llmbench
from tests.released.folders import COMMANDS, FOLDERS, copy_of, leaves

ANSWERS = ("summary.json", "comparison.json", "capacity.json", "choice.json", "trials.json")
# Sentences may be reworded, and `runs` and `folder` hold the paths that the command was given.
PROSE = {"message", "runs", "folder", "reason", "warnings"}
GROUP_RATES = {
    "request_goodput",
    "request_throughput",
    "output_throughput",
    "input_token_throughput",
    "total_token_throughput",
}


def figures(document):
    """As the changelog says, a category or a turn no longer has a throughput of its own."""
    return {
        path: value
        for path, value in leaves(document).items()
        if not PROSE & {*path}
        and path[-2:] != ("slo_miss", "evidence")
        and not ({"category", "turn"} & {*path} and path[-1] in GROUP_RATES)
    }


def assert_kept(stored, rebuilt):
    for place, change in enumerate(rebuilt["comparisons"] if "lost_slos" in rebuilt else []):
        if "misses the SLO" in (change["reason"] or ""):  # as the changelog says, that is now a regression
            stored["comparisons"][place]["decision"] = "regression"
        if change["design"] == "paired":  # as the changelog says, it gets today's interval
            saved = stored["comparisons"][place]
            assert change["low_pct"] <= saved["change_pct"] <= change["high_pct"]
            saved |= {key: change[key] for key in ("low_pct", "high_pct", "more_s")}
    stored, rebuilt = figures(stored), figures(rebuilt)
    now = {path: rebuilt.get(path, "missing") for path in stored}
    assert {
        path: (value, now[path]) for path, value in stored.items() if now[path] != pytest.approx(value)
    } == {}


def stored_json(name):
    return json.loads((FOLDERS / name).read_text())


@pytest.mark.parametrize("name", COMMANDS)
def test_report_keeps_every_stored_figure_and_rebuilds_the_summaries_from_the_records(name, tmp_path):
    folder = copy_of(name, tmp_path / name)
    stored = {path: json.loads(path.read_text()) for each in ANSWERS for path in folder.rglob(each)}
    for path in folder.rglob("summary.json"):
        path.unlink()
    result = llmbench("report", folder)
    assert (result.status, (folder / "report.html").exists()) == (0, True), result.err
    for path, document in stored.items():
        assert_kept(document, json.loads(path.read_text()))


@pytest.mark.parametrize(("name", "requests"), [("run", 6), ("mix", 8)])
def test_a_run_opens_in_python(name, requests):
    run = api.open_run(FOLDERS / name)
    assert (run.ok, len(run.requests), run.config["engine"]["name"]) == (True, requests, "vllm")
    assert_kept(stored_json(f"{name}/summary.json"), run.summary)


@pytest.mark.parametrize("name", [name for name in COMMANDS if name not in ("run", "mix", "searches")])
def test_a_sweep_or_a_search_opens_in_python_with_all_its_runs(name):
    sweep = api.open_sweep(FOLDERS / name)
    records = sorted((FOLDERS / name).glob("*/requests.jsonl"))
    assert [len(run.requests) for run in sweep.runs] == [each.read_text().count("\n") for each in records]
    if name != "search-interrupted":  # the release calls that one ok, which is not a promise to keep
        assert sweep.ok == (not name.endswith("interrupted"))


def test_the_answers_are_there_in_python():
    searches = [api.open_sweep(FOLDERS / "search"), *api.open_sweep(FOLDERS / "searches").searches]
    for search, name in zip(searches, ["search", "searches/0", "searches/1"], strict=True):
        assert_kept(stored_json(f"{name}/capacity.json"), search.capacity)
    best = api.open_sweep(FOLDERS / "trials").best[0]["values"]["output_throughput"]
    assert best == api.open_sweep(FOLDERS / "trials").summaries["output_throughput"].max()
    changes = api.open_sweep(FOLDERS / "paired").comparisons.set_index("metric")
    assert changes.loc["output_throughput", "decision"] == "regression"


@pytest.mark.parametrize("name", ["grid", "paired", "curve"])
def test_compare_gives_the_stored_comparison(name):
    result = llmbench("compare", FOLDERS / name, "--json")
    assert result.status == 0, result.err
    assert_kept(stored_json(f"{name}/comparison.json"), json.loads(result.out))


def test_compare_gives_the_stored_choice_among_searches():
    result = llmbench("compare", FOLDERS / "searches", "--json")
    assert_kept(stored_json("searches/choice.json")["candidates"], json.loads(result.out)["candidates"])
