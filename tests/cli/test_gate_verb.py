import json
import time
from types import SimpleNamespace
from unittest import mock
from xml.etree import ElementTree

import pytest

import llmbench as api
from tests.commands import FEW, blank_charts, llmbench, new_mlflow_store, start, wait_for
from tests.ports import free_port
from tests.report.saved_runs import HOSTILE, save_sweep
from tests.scripted import steady

QUICK = [*FEW, "engine=vllm", "warmup=0", "preflight=false", "mlflow.enabled=false", "answers.time_share=0"]
STALE = "The gate passed, last week."


@pytest.fixture
def files(tmp_path):
    """They hold an earlier command's answer."""
    markdown, junit = tmp_path / "result.md", tmp_path / "result.xml"
    for each in (markdown, junit):
        each.write_text(STALE)

    def outcomes():
        cases = ElementTree.parse(junit).iter("testcase")
        return {case.get("name"): case[0].get("type", "passed") for case in cases}

    flags = ["--markdown", markdown, "--junit", junit]
    return SimpleNamespace(flags=flags, markdown=markdown.read_text, outcomes=outcomes)


def urls(*servers):
    return f"engine.url={','.join(each.url for each in servers)}"


@pytest.fixture
def short_blocks():
    with mock.patch("llmbench.comparison.schedule.MIN_BLOCK_S", 0.02):
        yield


def test_a_faster_build_passes_under_its_labels_and_tags_in_every_output(
    serve, files, tmp_path, short_blocks
):
    from mlflow import MlflowClient

    uri = new_mlflow_store(tmp_path)
    overrides = [*QUICK, urls(serve(steady(0.08)), serve(steady(0.02))), "verdict.budget_s=2.5"]
    overrides += ["mlflow.enabled=true", f"mlflow.tracking_uri={uri}", "mlflow.tags.commit=12e3456"]
    flags = ["--margins", "output_throughput:30,median_e2el_ms:60", "--labels", "main,pr-412", *files.flags]
    result = llmbench("gate", *overrides, *flags, folder=tmp_path / "pr")
    assert result.status == 0, result.out
    assert files.outcomes() == {"output_throughput": "passed", "median_e2el_ms": "passed"}
    for text in (result.out, files.markdown(), (result.folder / "report.html").read_text()):
        for words in (
            "The gate passed",
            "pr-412 against main",
            "commit=12e3456",
            "llmbench gate workload=",
            "UTC",
        ):
            assert words in text
    changes = result.json("comparison.json")["comparisons"]
    assert {(each["variant"], each["margin_pct"]) for each in changes} >= {("pr-412", 30), ("pr-412", 60)}
    logged = MlflowClient(uri).search_runs(["1"], "tags.commit = '12e3456'")
    assert {each.info.run_name.rpartition(": ")[2] for each in logged} == {
        "main",
        "pr-412",
        "gate pr-412 against main",
    }
    swapped = json.loads(llmbench("compare", result.folder / "1", result.folder / "0", "--json").out)
    assert [each["label"] for each in swapped["variants"]] == ["pr-412", "main"]


def test_a_slower_build_fails_and_the_same_folder_is_measured_afresh(serve, tmp_path, short_blocks):
    old, slow = serve(steady(0.02)), serve(steady(0.12))
    save_sweep(tmp_path, [({"seed": 0}, 1), ({"seed": 1}, 1)])
    overrides = [*QUICK, urls(old, slow), "verdict.budget_s=3", f"hydra.sweep.dir={tmp_path}"]
    with blank_charts():
        gate = api.gate(*overrides, labels=["main", "${oc.env:HOME} \\ ' \" <b>"], quiet=True)
    assert (gate.status, gate.folder) == ("regression", tmp_path)
    assert gate.to_dict()["variants"][1]["label"] == "${oc.env:HOME} \\ ' \" <b>"
    assert slow.calls


def test_the_deadline_ends_the_rounds_in_time_and_names_a_margin_that_can_be_resolved(serve, files, tmp_path):
    def noisy(least_s):
        return lambda call: steady(least_s + call.number * 0.618 % 1 * 0.03)(call)

    # The candidate is a little slower, since an unchanged one passes a margin of 0 now and then.
    overrides = [*QUICK, urls(serve(noisy(0.01)), serve(noisy(0.013))), "verdict.deadline_s=6"]
    result = llmbench(
        "gate", *overrides, "--margins", "mean_e2el_ms:0", *files.flags, "--json", folder=tmp_path
    )
    comparison = json.loads(result.out)
    assert result.status != 0
    assert (
        comparison["rounds"] is None or comparison["rounds"]["load_s"] <= comparison["rounds"]["budget_s"] < 6
    )
    if (change := comparison["comparisons"][0])[
        "resolvable_pct"
    ] is not None:  # a busy machine may finish no round
        assert f"can resolve a margin of about {change['resolvable_pct']:.1f}%" in files.markdown()


def test_the_deadline_ends_a_request_that_hangs(serve, files, tmp_path):
    hanging = serve(steady(100))
    started_s = time.monotonic()
    overrides = [*QUICK, urls(serve(), hanging), "verdict.deadline_s=2", "warmup=1"]
    result = llmbench("gate", *overrides, *files.flags, folder=tmp_path / "pr")
    assert time.monotonic() - started_s < 60
    assert result.status == 2
    assert "verdict.deadline_s ran out" in files.markdown()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--margin", "3"], "Unknown flag"),
        (["--margins", "speed:3"], "There is no metric called"),
        (["--labels", "a,a"], "must differ"),
        (
            ["engine.url=http://127.0.0.1:1,http://127.0.0.1:2", "--labels", "a,b,c"],
            "one label for each variant",
        ),
        (["+client.headers.Authorization=Bearer", "sk-verysecret"], "in quotes"),
        ([], "two or more variants"),
    ],
)
def test_after_a_mistake_the_files_say_what_happened(files, arguments, words):
    result = llmbench("gate", *QUICK, *arguments, *files.flags)
    assert (result.status, files.outcomes()) == (2, {"gate": "error"})
    assert words in files.markdown()
    assert STALE not in files.markdown()
    assert "verysecret" not in files.markdown() + result.err


def test_a_build_whose_server_is_down_does_not_pass_and_the_comment_says_why(serve, files, tmp_path):
    down = f"http://127.0.0.1:{free_port()}"
    overrides = [*QUICK, f"engine.url={serve().url},{down}", "--labels", "main,pr"]
    assert llmbench("gate", *overrides, *files.flags, folder=tmp_path / "pr").status == 2
    assert "Job 2 (pr) failed" in files.markdown()


def test_a_gate_that_is_killed_leaves_no_earlier_answer(serve, files, tmp_path):
    server = serve(steady(100))
    process = start("gate", *QUICK, urls(server, server), *files.flags, folder=tmp_path / "pr")
    wait_for(lambda: server.calls)
    process.kill()
    process.communicate()
    assert "it was killed" in files.markdown()
    assert files.outcomes() == {"gate": "error"}


@pytest.mark.parametrize(
    ("slowness", "status", "outcome"), [(1, 0, "passed"), (1.5, 1, "regression"), (1.1, 3, "cannot_tell")]
)
def test_saved_results_are_gated_as_compare_does(files, tmp_path, slowness, status, outcome):
    sides = [tmp_path / "before", tmp_path / "after"]
    for side, pace in zip(sides, (1, slowness), strict=True):
        save_sweep(side, [({"repeat": each}, pace + each / 1000) for each in range(3)])
    result = llmbench(
        "gate", *sides, "--margins", "median_ttft_ms:20", "--labels", f"old,{HOSTILE}", *files.flags
    )
    assert result.status == llmbench("compare", *sides, "--gate", "median_ttft_ms:20").status == status
    assert files.outcomes() == {"median_ttft_ms": outcome}
    assert "sent no request" in files.markdown()
    assert all(line.startswith("    ") for line in files.markdown().splitlines() if "<script>" in line)
