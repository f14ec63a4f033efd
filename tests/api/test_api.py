import asyncio
import gc
import html
import json
import logging
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import llmbench
from llmbench.report.html import without_links
from tests.commands import FEW, attached, blank_charts, new_mlflow_store
from tests.report.saved_runs import at_pace, record, save_run
from tests.scripted import steady

ROOT = Path(__file__).parents[2]
STATE_AFTER_TWO_RUNS = """
import gc, logging, os, signal, sys
import llmbench

def state():
    loggers = [logging.root, logging.getLogger("mine")]
    return (
        [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)],
        [(each.level, each.disabled, list(each.handlers)) for each in loggers], logging.root.manager.disable,
        os.getpriority(os.PRIO_PROCESS, 0), os.sched_getaffinity(0), sys.getswitchinterval(),
        gc.isenabled(), gc.get_threshold(), gc.get_freeze_count(),
        {name: value for name, value in os.environ.items() if name.startswith(("MLFLOW", "HF_", "PG"))},
        os.getcwd(), list(sys.path), sys.stdout, sys.stderr,
    )

print("started")
logging.basicConfig(filename="mine.log", filemode="w", level=logging.WARNING)
signal.signal(signal.SIGTERM, print)
gc.set_threshold(1234)
before = state()
runs = [llmbench.run(*sys.argv[1:], f"client.workers={workers}", quiet=True) for workers in (1, 2)]
assert state() == before, [(a, b) for a, b in zip(before, state()) if a != b]
assert "torch" not in sys.modules
logging.getLogger("mine").warning("still logging")
print([run.summary["completed"] for run in runs], (runs[1].folder / "mlflow.json").exists())
"""


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with blank_charts():
        yield


@pytest.mark.slow
def test_a_run_gives_its_summary_its_requests_and_its_report(serve, tmp_path):
    run = llmbench.run(*attached(serve(steady(0.01))), *FEW)
    assert run.summary == json.loads((run.folder / "summary.json").read_text())
    assert (run.ok, run.config["workload"]["num_prompts"], run.folder.is_relative_to(tmp_path)) == (
        True,
        6,
        True,
    )
    assert (len(run.requests), run.requests["output_tokens"].sum()) == (6, 18)
    for name in ("ttft_ms", "scheduled_e2el_ms"):
        assert run.requests[name].median() == pytest.approx(run.summary[f"median_{name}"], abs=0.01)
    assert run.requests["cached_tokens"].dtype == float
    frame, _, page = run._repr_html_().partition('srcdoc="')
    assert "<iframe sandbox" in frame
    assert html.unescape(page.partition('"')[0]) == without_links((run.folder / "report.html").read_text())
    assert llmbench.open_run(run.folder) == llmbench.open_run(str(run.folder)) == run


def test_a_frame_has_tpot_only_where_it_can_be_known(tmp_path):
    paced = save_run(tmp_path / "paced", at_pace(2))
    all_at_once = [record(index, 600, 0, tokens=50, merged_chunks=49) for index in range(9)]
    buffered = save_run(tmp_path / "buffered", all_at_once)
    assert list(llmbench.open_run(paced.folder.path).requests["tpot_ms"]) == [20] * 4
    assert llmbench.open_run(buffered.folder.path).requests["tpot_ms"].isna().all()


def test_a_frame_marks_the_requests_that_the_summary_leaves_out(tmp_path):
    records = [record(index, 900 if index < 6 else 100) for index in range(10)]
    folder = save_run(tmp_path, records, {"measure": {"skip_s": 2.9}}).folder
    run = llmbench.open_run(folder.path)
    assert (run.requests["ttft_ms"].median(), run.summary["median_ttft_ms"]) == (900, 100)
    assert run.requests.query("measured")["ttft_ms"].median() == 100


def test_compare_takes_one_metric_and_one_baseline_without_a_list(tmp_path):
    before, after = (
        save_run(tmp_path / name, at_pace(pace)).folder.path for name, pace in [("a", 1), ("b", 2)]
    )
    changes = llmbench.compare(after, baseline=str(before), metrics="median_ttft_ms").comparisons
    assert changes[["metric", "baseline", "value"]].values.tolist() == [["median_ttft_ms", 100, 200]]


@pytest.mark.slow
def test_a_search_is_a_sweep_with_a_capacity_in_the_folder_asked_for(serve, tmp_path):
    server = serve(lambda call: call.refuse(500, {}))
    search = ["search=concurrency", "slo.ttft_ms=500", "workload=poisson", "hydra.sweep.dir=here"]
    sweep = llmbench.sweep(*attached(server), *search)
    assert (sweep.folder, sweep.ok, llmbench.open_sweep("here").ok) == (tmp_path / "here", False, False)
    assert (sweep.capacity["capacity"], len(sweep.comparisons), bool(sweep.warnings)) == (None, 0, True)


@pytest.mark.slow
def test_failed_requests_are_data(serve):
    run = llmbench.run(*attached(serve(lambda call: call.refuse(503, {}))), *FEW)
    assert (run.ok, set(run.requests["http_status"])) == (False, {503})


@pytest.mark.slow
def test_a_sweep_gives_frames_and_reopens(serve):
    swept = ["repeat=0,1", "sampling=greedy,chat", "workload.output_len=3"]
    sweep = llmbench.sweep(*attached(serve()), *FEW, *swept)
    assert (sweep.ok, len(sweep.runs), sweep.capacity, sweep.best) == (True, 4, None, [])
    assert sweep.summaries[["repeat", "sampling", "completed"]].values.tolist() == [
        [repeat, sampling, 6] for repeat in (0, 1) for sampling in ("greedy", "chat")
    ]
    saved = json.loads((sweep.folder / "comparison.json").read_text())["comparisons"]
    assert sweep.comparisons[["metric", "value"]].values.tolist() == [
        [each["metric"], each["value"]] for each in saved
    ]
    assert llmbench.open_sweep(sweep.folder) == sweep
    assert llmbench.compare(sweep).comparisons.equals(sweep.comparisons)
    with pytest.raises(llmbench.UserError, match="is a sweep"):
        llmbench.open_run(sweep.folder)


@pytest.mark.slow
def test_a_sweep_with_a_failed_job_is_not_ok(serve):
    sweep = llmbench.sweep(*attached(serve()), *FEW, "workload.adapter_mix=base,{nosuch:1}")
    assert (sweep.ok, llmbench.open_sweep(sweep.folder).ok, len(sweep.runs)) == (False, False, 1)


@pytest.mark.slow
def test_compare_takes_results_and_folders(serve):
    before = llmbench.run(*attached(serve()), *FEW)
    after = llmbench.rerun(before, "sampling=chat")
    comparison = llmbench.compare(before, after.folder)
    row = comparison.comparisons.set_index("metric").loc["output_throughput"]
    assert [row["baseline"], row["value"]] == pytest.approx(
        [run.summary["output_throughput"] for run in (before, after)]
    )
    assert "sampling.temperature" in comparison.to_dict()["differing"]
    assert "<iframe" in comparison._repr_html_()


@pytest.mark.slow
@pytest.mark.parametrize(
    "conversations",
    [
        ["first", [{"role": "system", "content": "be brief"}, {"role": "user", "content": "second"}]],
        [llmbench.Conversation("mine", (llmbench.Turn("first", 2), llmbench.Turn("second", 2)))],
    ],
)
def test_conversations_built_in_python_are_sent_and_can_be_rerun(serve, conversations):
    server = serve()
    run = llmbench.run(*attached(server), "workload.concurrency=1", conversations=iter(conversations))
    assert [call.body["messages"][-1]["content"] for call in server.calls] == ["first", "second"]
    assert llmbench.rerun(run).summary["plan_hash"] == run.summary["plan_hash"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: llmbench.run("sampling.top_p=7"), "sampling.top_p must be"),
        (lambda: llmbench.run("seed=1,2"), "llmbench.sweep"),
        (lambda: llmbench.run("experiment=penalty_cost"), "llmbench.sweep"),
        (lambda: llmbench.run("--help"), "no flags"),
        (lambda: llmbench.run(["seed=1"]), "string of its own"),
        (lambda: llmbench.run("workload=poisson", conversations=["a"]), "leave out workload="),
        (lambda: llmbench.open_run("nowhere"), "neither a folder"),
        (lambda: llmbench.open_sweep("."), "holds no run"),
        (lambda: llmbench.compare(), "Name the runs"),
    ],
)
def test_a_mistake_raises(call, message):
    with pytest.raises(llmbench.UserError, match=message):
        call()


@pytest.mark.slow
def test_it_works_inside_a_running_event_loop_and_on_another_thread(serve):
    arguments = [*attached(serve()), *FEW]

    async def cell():
        loop, run = asyncio.get_running_loop(), llmbench.run(*arguments)
        await asyncio.sleep(0)
        return run.summary["completed"], asyncio.get_running_loop() is loop

    with ThreadPoolExecutor() as pool:
        assert pool.submit(asyncio.run, cell()).result() == (6, True)


@pytest.mark.slow
def test_an_interrupt_raises_and_keeps_what_finished(serve, tmp_path):
    def script(call):
        if call.number == 5:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        steady()(call)

    before = (signal.getsignal(signal.SIGINT), gc.get_threshold(), list(logging.root.handlers))
    with pytest.raises(KeyboardInterrupt):
        llmbench.run(
            *attached(serve(script)),
            *FEW,
            "workload.num_prompts=3000",
            "client.workers=1",
            "hydra.run.dir=run",
        )
    assert (signal.getsignal(signal.SIGINT), gc.get_threshold(), logging.root.handlers) == before
    run = llmbench.open_run("run")
    assert (run.ok, run.summary["completed"] >= 4, "partial" in run.checks) == (False, True, True)


@pytest.mark.slow
def test_quiet_prints_only_warnings(serve, capsys):
    llmbench.sweep(*attached(serve()), *FEW, "workload.adapter_mix=base,{nosuch:1}", quiet=True)
    out, err = capsys.readouterr()
    assert (out, "nosuch" in err, "Sending" in err) == ("", True, False)
    llmbench.run(*attached(serve()), *FEW, "workload.duration_s=60", quiet=True)
    assert "plan_ran_out" in capsys.readouterr().err


@pytest.mark.slow
def test_a_plain_script_runs_twice_and_is_left_as_it_was(serve):
    new_mlflow_store(Path("outputs").absolute())
    Path("script.py").write_text(STATE_AFTER_TWO_RUNS)
    command = [sys.executable, "script.py", *attached(serve()), *FEW, "mlflow.enabled=true"]
    command.append("engine.tokenizer=HuggingFaceTB/SmolLM2-135M-Instruct")  # which must not bring in torch
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert done.stdout == "started\n[6, 6] True\n", done.stderr
    assert Path("mine.log").read_text().endswith("still logging\n")


def test_every_public_name_is_documented():
    page = (ROOT / "docs/python.md").read_text()
    members = [name for kind in (llmbench.Run, llmbench.Sweep, llmbench.Comparison) for name in vars(kind)]
    public = [name for name in [*llmbench.__all__, *members] if not name.startswith("_")]
    assert [name for name in public if f"`{name}" not in page and f"llmbench.{name}" not in page] == []
