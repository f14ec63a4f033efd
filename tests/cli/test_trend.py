import json
import shutil
from random import Random

import pytest

import llmbench as api
from tests.commands import llmbench, new_mlflow_store
from tests.report.saved_runs import HOSTILE, at_pace, failure, save_run

DAY_S = 86_400
GATE = {"output_throughput": 5}


def save_nights(root, paces, settings=None, *, first=0, name="202612{:02}", records=at_pace, **provenance):
    """Each pace is how many times slower than usual a night was. Returns the folders, whose names are digits."""
    folders = []
    for day, pace in enumerate(paces, first):
        folders.append(root / name.format(day + 1))
        config = {"mlflow.tags": {"commit": f"c{day + 1}"}} | (settings or {})
        noisy = pace * Random(day).gauss(1, 0.01)
        save_run(folders[-1], records(noisy), config, started_unix_s=1.7e9 + day * DAY_S, **provenance)
    return folders


@pytest.fixture(scope="module")
def month(tmp_path_factory):
    """An upgrade of the server costs 12% on the 13th night, and the 25th mends it."""
    root, upgraded = tmp_path_factory.mktemp("nights"), {"name": "embedded", "model": "tiny", "version": "2"}
    before = save_nights(root, [1] * 12)
    return before + save_nights(root, [1 / 0.88] * 12 + [1] * 3, first=12, engine=upgraded)


def test_a_step_is_placed_by_time_with_its_size_and_what_else_changed(month, tmp_path):
    page = tmp_path / "trend.html"
    result = llmbench(
        "trend", *reversed(month[:24]), "--metrics", "output_throughput", "--json", "--html", page
    )
    (change,) = json.loads(result.out)["changes"]
    assert (result.status, change["metric"], change["first_run"]) == (0, "output_throughput", "20261213")
    assert change["low_pct"] < -12 < change["high_pct"] < -10
    assert [(each["what"], each["before"], each["after"]) for each in change["also_changed"]] == [
        ("server.version", "1", "2"),
        ("tag.commit", "c12", "c13"),
    ]
    assert "server.version from 1 to 2" in page.read_text()


def test_the_gate_keeps_failing_until_the_regression_is_mended_or_accepted(month):
    statuses = {count: api.trend(*month[:count], gate=GATE).status for count in (12, 13, 18, 24, 25)}
    assert statuses == {12: "passed", 13: "regression", 18: "regression", 24: "regression", 25: "passed"}
    for count, accepted, status in (
        (13, "20261213", 0),
        (24, month[12], 0),
        (24, "20261220", 0),
        (24, "20261205", 1),
    ):
        result = llmbench("trend", *month[:count], "--gate", "output_throughput:5", "--accept", accepted)
        assert result.status == status
    assert "--accept 20261213" in result.out
    assert (
        "none of those that are followed" in llmbench("trend", *month, "--gate=failed", "--accept=monday").err
    )


@pytest.mark.parametrize(
    ("paces", "status"),
    [
        ([1.3] * 6 + [1] * 6 + [1.15] * 3, "regression"),  # an earlier gain pays for no later loss
        ([1 + night / 150 for night in range(20)], "regression"),
        ([1] * 6 + [0.5] + [1] * 4, "passed"),  # one lucky night sets no standard
        ([1] * 8 + [1.025] * 8, "passed"),
        ([1, 1.3, 0.8, 1.2, 0.75, 1.25, 0.9, 1], "cannot_tell"),
        ([1, 1], "cannot_tell"),
    ],
)
def test_the_gate_holds_today_against_the_best_level(tmp_path, paces, status):
    trend = api.trend(*save_nights(tmp_path, paces), gate=GATE)
    assert trend.status == status
    if status == "regression":
        assert (
            api.trend(tmp_path, gate=GATE, accept=trend.to_dict()["gate"][0]["run_to_accept"]).status
            == "passed"
        )


@pytest.mark.parametrize(
    ("tonight", "status", "words"),
    [
        ({"records": lambda pace: at_pace(pace, tokens=5)}, 3, "It did less work"),
        ({"records": lambda _: [failure(each) for each in range(9)]}, 1, "9 of its 9 requests failed"),
        ({"state": "killed"}, 3, "The run is partial"),
        (None, 3, "is newer, and holds no result"),
    ],
)
def test_a_spoilt_night_does_not_pass_on_the_earlier_ones(month, tmp_path, tonight, status, words):
    if tonight is None:
        (tmp_path / "tonight").mkdir()
    else:
        save_nights(tmp_path, [1], first=12, **tonight)
    result = llmbench("trend", *month[:12], tmp_path, "--gate", "median_ttft_ms:5")
    assert result.status == status
    assert words in result.out


def test_only_one_workload_on_one_set_up_is_a_series_and_a_prediction_is_in_none(tmp_path):
    save_nights(tmp_path, [1] * 5)
    save_nights(
        tmp_path, [2] * 5, {"engine.model": HOSTILE}, name="other-{}", first=0, hardware={"cpu": "slow"}
    )
    save_nights(tmp_path, [3] * 5, {"workload.concurrency": 64}, name="loaded-{}", first=5)
    (predicted,) = save_nights(tmp_path, [9], first=6)
    summary = json.loads((predicted / "summary.json").read_text())
    (predicted / "summary.json").write_text(json.dumps(summary | {"predicted": True}))
    shutil.copytree(tmp_path / "20261201", tmp_path / "copy")
    (tmp_path / "trend.html").touch()
    trend = api.trend(*tmp_path.iterdir(), markdown=tmp_path / "trend.md").to_dict()
    assert ([len(each["runs"]) for each in trend["series"]], trend["changes"]) == ([5, 5, 5], [])
    assert trend["left_out"] == ["20261207 is a prediction, and no measurement."]
    assert "<script>" not in (tmp_path / "trend.md").read_text()


def test_a_nights_repeats_are_one_point_and_each_variant_has_its_series(tmp_path):
    for night in range(1, 9):
        for job, (repeat, dtype) in enumerate(
            [(0, "float16"), (0, "float32"), (1, "float16"), (1, "float32")]
        ):
            pace = (1 + repeat / 100) * (1.5 if night > 5 and dtype == "float32" else 1)
            save_run(
                tmp_path / str(night) / str(job), at_pace(pace), {"repeat": repeat, "engine.dtype": dtype}
            )
        (tmp_path / str(night) / "sweep.json").write_text('{"swept": ["repeat", "engine.dtype"]}')
    changes = api.trend(tmp_path, metrics="median_ttft_ms").changes
    assert changes[["series", "first_run"]].to_numpy().tolist() == [["dtype=float32", "6"]]


def test_an_mlflow_experiment_gives_the_same_trend_as_its_folders(month, tmp_path):
    uri, nights = new_mlflow_store(tmp_path), month[9:15]
    for night in nights:
        assert llmbench("log", night, "--tracking-uri", uri, "--experiment", "nightly").status == 0
    changes = api.trend(experiment="nightly", tracking_uri=uri).to_dict()["changes"]
    assert changes == api.trend(*nights).to_dict()["changes"] != []
    assert "has no experiment called 'weekly'" in llmbench("trend", "weekly", "--tracking-uri", uri).err
