"""The documented commands, flags, exit statuses and JSON fields of the release. Fields may be added."""

import csv
import json
from pathlib import Path

import pytest
import yaml

import llmbench as api
from tests.commands import FEW, attached, llmbench
from tests.queueing import Model, Queueing
from tests.released.folders import COMMANDS, FOLDERS, leaves
from tests.scripted import steady

ROOT = Path(__file__).parents[2]
ONE_PROBE = ["search.max_probes=1", "search.start=8"]
# For each kind of command, what makes it brief, and the files whose fields are pinned.
KINDS = {
    "run": (["workload.rate=400"], ["summary.json"]),
    "mix": (["workload.tenants.chat.workload.rate=400"], ["summary.json"]),
    "grid": ([], ["comparison.json", "0/summary.json"]),
    "curve": ([], ["comparison.json"]),
    "paired": (["verdict.budget_s=1"], ["comparison.json"]),
    "searches": (ONE_PROBE, ["choice.json", "0/capacity.json"]),
    "trials": ([], ["trials.json"]),
}
# What these lists hold depends on the measurement.
INCIDENTAL = {"checks", "caveats", "warnings"}


def fields(document):
    paths = (tuple(each for each in path if isinstance(each, str)) for path in leaves(document))
    return {path for path in paths if not INCIDENTAL & {*path}} | {(key,) for key in document}


def missing_fields(released, now):
    """A part that is null or empty in this measurement has lost no field."""
    present = {path[:end] for path in fields(now) for end in range(len(path) + 1)}
    filled = {path[:-1] for path in present}
    return {path for path in fields(released) if path not in present and path[:-1] in filled}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_command_exits_with_0_and_saves_the_released_fields(kind, tmp_path, monkeypatch):
    if kind == "trials":
        pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    monkeypatch.chdir(ROOT)
    brief, files = KINDS[kind]
    replaced = {each.partition("=")[0] for each in brief}
    command = [each for each in COMMANDS[kind] if each.partition("=")[0] not in replaced]
    with Queueing(Model(step_s=0.01)) as server:
        result = llmbench(*command, *brief, *attached(server), folder=tmp_path / kind)
    assert (result.status, (result.folder / "report.html").exists()) == (0, True), result.err
    for name in files:
        assert not missing_fields(json.loads((FOLDERS / kind / name).read_text()), result.json(name))


def test_a_run_saves_the_released_files_and_fields_of_a_request(serve, tmp_path):
    result = llmbench(*attached(serve()), *FEW, folder=tmp_path / "run")
    assert {each.name for each in (FOLDERS / "run").iterdir()} <= {
        each.name for each in result.folder.iterdir()
    }
    released = json.loads((FOLDERS / "run/requests.jsonl").read_text().splitlines()[0])
    assert released.keys() - {"cached_tokens"} <= result.records[0].keys()


def test_every_released_key_is_still_a_key():
    released = yaml.safe_load((FOLDERS / "run/config.yaml").read_text())
    now = yaml.safe_load(llmbench("engine=vllm", "engine.url=http://127.0.0.1:1", *FEW, "--cfg", "job").out)
    assert not missing_fields(released, now)


def test_a_run_with_too_many_failures_exits_with_1(serve, tmp_path):
    server = serve(lambda call: call.refuse(500, b"no") if call.number % 2 else steady()(call))
    assert llmbench(*attached(server), *FEW, folder=tmp_path / "strict").status == 1
    assert (
        llmbench(*attached(server), *FEW, "client.max_failure_rate=0.6", folder=tmp_path / "lax").status == 0
    )


def test_rerun_sends_the_saved_plan_again(serve, tmp_path):
    result = llmbench("rerun", FOLDERS / "grid/1", f"engine.url={serve().url}", folder=tmp_path / "again")
    saved = json.loads((FOLDERS / "grid/1/summary.json").read_text())
    assert (result.status, result.summary["plan_hash"]) == (0, saved["plan_hash"]), result.err


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["--help"], 0),
        (["workload=poisson", "--cfg", "job"], 0),
        (["workload=nothing"], 2),
        (["sampling.top_p=2"], 2),
        (["engine.lora.count=8"], 2),
        (["report", FOLDERS / "nothing"], 2),
        (["compare", FOLDERS / "paired"], 0),
        (["compare", FOLDERS / "grid/0", FOLDERS / "grid/1", "--metrics", "median_ttft_ms"], 0),
        (["compare", FOLDERS / "grid/1", "--baseline", FOLDERS / "grid/0", "--drift-pct", "5"], 0),
        (["compare", FOLDERS / "paired", "--gate", "output_throughput:90"], 0),
        (["compare", FOLDERS / "paired", "--gate", "p95_ttft_ms:10,output_throughput:3"], 1),
        (["compare", FOLDERS / "run", "--gate", "output_throughput:3"], 2),
        (["compare", FOLDERS / "paired", "--gate", "no_such_metric:3"], 2),
        (["compare", FOLDERS / "grid/0", FOLDERS / "grid/2", "--gate", "output_throughput:0.001"], 2),
        (["compare", FOLDERS / "paired-interrupted", "--gate", "output_throughput:90"], 3),
    ],
    ids=lambda value: " ".join(Path(each).name for each in value) if isinstance(value, list) else None,
)
def test_exit_status(arguments, status):
    result = llmbench(*arguments)
    assert result.status == status, result.out + result.err


def test_compare_writes_markdown_csv_and_html(tmp_path):
    flags = [each for kind in ("markdown", "csv", "html") for each in (f"--{kind}", tmp_path / kind)]
    assert llmbench("compare", FOLDERS / "paired", *flags).status == 0
    assert all("regression" in (tmp_path / kind).read_text() for kind in ("markdown", "csv", "html"))
    row = next(csv.DictReader((tmp_path / "csv").read_text().splitlines()))
    assert {"variant", "metric", "change_pct", "low_pct", "high_pct", "verdict", "decision"} <= row.keys()


def test_the_python_api_runs_compares_and_raises_as_documented(serve, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = [*attached(serve()), "workload.output_len=2", f"hydra.run.dir={tmp_path / 'run'}"]
    turns = (api.Turn("Name a river.", max_tokens=2), api.Turn("How long is it?", max_tokens=2))
    run = api.run(*arguments, conversations=[api.Conversation("rivers", turns)], quiet=True)
    assert (run.ok, run.folder, run.summary["completed"]) == (True, tmp_path / "run", 2)
    assert {"ttft_ms", "tpot_ms", "scheduled_ttft_ms", "measured", "status"} <= {*run.requests.columns}
    assert api.compare(FOLDERS / "paired", gate={"output_throughput": 3}).status == "regression"
    assert api.compare(FOLDERS / "paired", gate={"output_throughput": 90}).status == "passed"
    with pytest.raises(api.UserError, match=r"sampling\.top_p"):
        api.run("sampling.top_p=2")
