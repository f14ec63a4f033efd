import resource
import statistics

import pytest

from tests.commands import FEW, attached, finish, llmbench, start
from tests.scripted import DONE, steady, usage


@pytest.mark.slow
def test_the_main_job_runs_a_real_model_and_mlflow_reads_it_back(tmp_path, monkeypatch):
    monkeypatch.setenv("LLMBENCH_DATA_DIR", str(tmp_path / "no data"))
    small = ["workload.category=[qa,writing]", "workload.num_prompts=2", "workload.output_len=6"]
    result = finish(start("workload=spec_bench", "sampling.frequency_penalty=0.5", *small, cwd=tmp_path))
    assert result.status == 0, result.err
    (result.folder,) = (tmp_path / "outputs").glob("2*/*")
    summary = result.summary
    assert (summary["completed"], summary["failed"], set(summary["groups"]["turn"])) == (3, 0, {"0", "1"})
    assert "not Spec-Bench" in summary["data"]
    assert summary["data"] in result.out
    assert all(record["text"] and record["output_tokens"] <= 6 for record in result.records)
    assert result.json("provenance.json")["preflight"][0]["outcome"] == "applied"
    assert result.out.splitlines()[-1].endswith("python -m llmbench ui")
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{tmp_path}/outputs/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("llmbench").experiment_id])
    assert (run.info.status, run.data.params["sampling.frequency_penalty"]) == ("FINISHED", "0.5")
    assert run.data.metrics["median_ttft_ms"] == summary["median_ttft_ms"]
    assert summary["data_digest"].startswith(run.inputs.dataset_inputs[0].dataset.digest)
    assert {"requests.jsonl", "summary.json", "report.html", "engine.log"} <= {
        each.path for each in client.list_artifacts(run.info.run_id)
    }


@pytest.mark.slow
@pytest.mark.parametrize("workload", ["poisson", "spec_bench"])
def test_known_delays_give_the_hand_computed_metrics(serve, tmp_path, workload):
    server = serve(steady(0.3, 0.1))
    load = [
        f"workload={workload}",
        "workload.concurrency=2",
        "workload.num_prompts=6",
        "workload.output_len=5",
    ]
    result = llmbench(
        *attached(server), *load, *["workload.max_turns=1"] * (workload == "spec_bench"), folder=tmp_path
    )
    summary = result.summary
    assert (summary["completed"], summary["total_output_tokens"], summary["num_itl_samples"]) == (6, 30, 24)
    # The server's own clock, not its script, is the truth: it may be late on a busy machine.
    first_s, last_s = ([call.writes[index][0] - call.arrived for call in server.calls] for index in (0, -1))
    assert 300 <= summary["median_ttft_ms"] == pytest.approx(1000 * statistics.median(first_s), abs=30)
    assert 700 <= summary["median_e2el_ms"] == pytest.approx(1000 * statistics.median(last_s), abs=30)
    assert summary["median_tpot_ms"] == pytest.approx(100, abs=10)
    assert summary["median_itl_ms"] == pytest.approx(100, abs=10)
    assert 30 / 2.1 >= summary["output_throughput"] == pytest.approx(30 / summary["duration"])
    assert {call.path for call in server.calls} == {
        "/v1/completions" if workload == "poisson" else "/v1/chat/completions"
    }


@pytest.mark.parametrize(("limit", "status"), [(0.05, 1), (0.5, 0)])
def test_failures_print_the_servers_message_and_decide_the_exit_status(serve, tmp_path, limit, status):
    hostile = {"error": {"message": "out of \x1b[31mKV [bold]blocks"}}
    server = serve(lambda call: call.refuse(503, hostile) if call.number % 2 else steady()(call))
    result = llmbench(
        *attached(server), *FEW, f"client.max_failure_rate={limit}", "slo.ttft_ms=60000", folder=tmp_path
    )
    assert (result.status, result.summary["failure_rate"], result.summary["slo_attainment"]) == (
        status,
        0.5,
        0.5,
    )
    assert "KV [bold]blocks" in result.out
    assert "\x1b" not in result.out + result.err


def test_warm_up_uses_other_prompts_and_stays_out_of_metrics_and_counters(serve, tmp_path):
    def counters():
        names = {"drafts": 1, "draft_tokens": 4, "accepted_tokens": 2}
        return "".join(
            f"vllm:spec_decode_num_{name}_total {each * len(server.calls)}\n" for name, each in names.items()
        )

    server = serve(pages={"/metrics": lambda: counters()})
    result = llmbench(*attached(server), *FEW, "warmup=2", folder=tmp_path)
    assert len({tuple(call.body["prompt"][:8]) for call in server.calls}) == 8
    assert (result.summary["completed"], result.summary["spec_decode_num_drafts"]) == (6, 6)
    assert "speculation_on_synthetic" in result.checks


def test_second_turns_carry_the_real_answer_and_print_output_shows_it(serve, tmp_path):
    server = serve()
    load = [
        "workload.category=mt_bench",
        "workload.num_prompts=1",
        "workload.output_len=2",
        "print_output=true",
    ]
    result = llmbench(*attached(server), *load, folder=tmp_path)
    messages = server.calls[1].body["messages"]
    assert [each["role"] for each in messages] == ["user", "assistant", "user"]
    assert messages[1]["content"] == " w0 end"
    assert "w1 end" in result.out
    assert messages[2]["content"].splitlines()[0] in result.out


def test_an_ignored_setting_stops_the_run_and_its_verdict_is_saved(serve, tmp_path):
    server = serve(
        lambda call: call.send(call.token(" a") * 3 + call.token(" a", "length") + usage(4) + DONE, last=True)
    )
    result = llmbench(
        *attached(server), *FEW, "preflight=true", "+sampling.logit_bias.260=-100", folder=tmp_path
    )
    assert result.status == 2
    assert "ignored logit_bias" in result.err
    assert result.json("provenance.json")["preflight"][0]["outcome"] == "ignored"
    assert not (tmp_path / "requests.jsonl").exists()


def test_a_large_bias_is_sent_whole_and_saved_as_size_and_digest(serve, tmp_path):
    server = serve()
    bias = ["sampling=random_bias", "engine.tokenizer=HuggingFaceTB/SmolLM2-135M-Instruct"]
    assert "engine.limits.logit_bias_entries" in llmbench(*attached(server), *FEW, *bias, folder=tmp_path).err
    result = llmbench(
        *attached(server), *FEW, *bias, "engine.limits.logit_bias_entries=50000", folder=tmp_path
    )
    assert {len(call.body["logit_bias"]) for call in server.calls} == {40_000}
    assert result.json("provenance.json")["logit_bias"]["size"] == 40_000
    assert (tmp_path / "config.yaml").stat().st_size < 5000


def test_results_are_broken_down_by_the_adapters_that_the_server_has(serve, tmp_path):
    cards = [{"id": "m"}, {"id": "a", "parent": "m"}, {"id": "b", "parent": "m"}]
    server = serve(pages={"/v1/models": {"data": cards}})
    groups = llmbench(*attached(server), *FEW, folder=tmp_path).summary["groups"]["adapter"]
    assert {name: group["completed"] for name, group in groups.items()} == {"a": 3, "b": 3}
    assert sorted(call.body["model"] for call in server.calls) == ["a"] * 3 + ["b"] * 3


def test_a_folder_with_a_run_is_never_overwritten(serve, tmp_path):
    arguments = [*attached(serve()), *FEW]
    before = llmbench(*arguments, folder=tmp_path).records
    again = llmbench(*arguments, folder=tmp_path)
    assert (again.status, again.records) == (2, before)
    assert "holds a run already" in again.err


@pytest.mark.slow
@pytest.mark.parametrize(("hard_limit", "status"), [(4096, 0), (256, 2)])
def test_a_low_file_limit_is_raised_or_refused_up_front(serve, tmp_path, hard_limit, status):
    server = serve(steady(0.5))
    load = [
        "workload=poisson",
        "workload.concurrency=300",
        "workload.num_prompts=300",
        "workload.output_len=1",
    ]
    limit = lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard_limit))  # noqa: E731
    result = finish(start(*attached(server), *load, folder=tmp_path, preexec_fn=limit))
    assert (result.status, len(server.calls)) == (status, 0 if status else 300)
    assert ("ulimit" in result.err) == bool(status)


@pytest.mark.slow
def test_an_overloaded_client_says_so(serve, tmp_path):
    burst = ["workload=poisson", "workload.rate=100000", "workload.num_prompts=600", "workload.output_len=1"]
    result = finish(start(*attached(serve()), *burst, folder=tmp_path), tmp_path)
    assert "late" in result.checks["client_limit"]


@pytest.mark.slow
def test_a_slow_server_is_not_blamed_on_the_client(serve, tmp_path):
    load = ["workload=poisson", "workload.rate=20", "workload.num_prompts=15", "workload.output_len=2"]
    result = llmbench(*attached(serve(steady(2.0, 0.2))), *load, folder=tmp_path)
    # A busy machine can hold the client up.
    was_held_up = max(each["started_s"] - each["ready_s"] for each in result.records) > 0.02
    assert result.summary["completed"] == 15
    assert result.checks == {} or was_held_up


def test_a_closed_loop_that_runs_out_of_prompts_says_so(serve, tmp_path):
    assert (
        "plan_ran_out" in llmbench(*attached(serve()), *FEW, "workload.duration_s=60", folder=tmp_path).checks
    )
