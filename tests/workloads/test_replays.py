"""A file's traffic from the command line and from Python, against a scripted server."""

import json

import pytest

import llmbench as api
from tests.commands import attached, llmbench

pytestmark = pytest.mark.slow

QUESTION = [{"role": "user", "content": "And then?"}]


def test_a_batch_files_bodies_get_only_the_sampling_that_the_user_sets(serve, write, tmp_path):
    bodies = [{"messages": QUESTION, "max_tokens": 2}, {"messages": QUESTION, "max_tokens": 3, "top_p": 0.5}]
    path, server = (
        write([{"custom_id": "a", "url": "/v1/chat/completions", "body": each} for each in bodies]),
        serve(),
    )

    def sampling_sent():
        calls = sorted(server.calls[-2:], key=lambda call: call.max_tokens)
        keys = ("temperature", "top_p", "frequency_penalty", "presence_penalty", "seed")
        return [{key: call.body[key] for key in keys if key in call.body} for call in calls]

    command = [*attached(server), "workload=dataset", f"workload.path={path}"]
    llmbench(*command, folder=tmp_path / "plain")
    assert sampling_sent() == [{}, {"top_p": 0.5}]
    chosen = [{"temperature": 0, "seed": 4}, {"temperature": 0, "seed": 4, "top_p": 0.5}]
    llmbench(*command, "sampling.temperature=0", "sampling.seed=4", folder=tmp_path / "set")
    assert sampling_sent() == chosen
    llmbench("rerun", tmp_path / "set", folder=tmp_path / "again")
    assert (len(server.calls), sampling_sent()) == (6, chosen)
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text(
        "# @package _global_\nsampling: {temperature: 0, seed: 4}\n"
    )
    llmbench("--config-dir", tmp_path, "experiment=mine", *command, folder=tmp_path / "file")
    assert (len(server.calls), sampling_sent()) == (8, chosen)


def test_an_aiperf_sessions_later_request_carries_its_history_after_its_pause(serve, write, tmp_path):
    row, server = {"session_id": "a", "output_length": 2}, serve()
    first = row | {"timestamp": 0, "input_length": 60, "hash_ids": [1]}
    path = write([first, row | {"delay": 200.0, "input_length": 20, "hash_ids": [2]}])
    llmbench(*attached(server), "workload=trace", f"workload.path={path}", folder=tmp_path / "run")
    earlier, later = server.calls
    assert later.body["prompt"].startswith(earlier.body["prompt"])
    assert later.prompt_tokens >= earlier.prompt_tokens + 20 >= 80
    assert later.arrived - earlier.ended >= 0.2


def logged(prompt_tokens):
    times = {"startTime": 1.7e9, "completionStartTime": 1.7e9 + 0.25, "endTime": 1.7e9 + 1}
    counts = {"prompt_tokens": prompt_tokens, "completion_tokens": 2}
    return {"call_type": "acompletion", "stream": True, "messages": QUESTION} | times | counts


@pytest.mark.parametrize(("tokens", "is_short"), [(9000, True), (12, False)])
def test_a_replay_far_shorter_than_its_log_is_not_compared_with_it(serve, write, tmp_path, tokens, is_short):
    workload = ["workload=dataset", f"workload.path={write([logged(12), logged(tokens)])}"]
    run = llmbench(*attached(serve()), *workload, folder=tmp_path / "run")
    assert run.summary["median_recorded_e2el_ms"] == (None if is_short else 1000)
    assert ("This replay had far fewer tokens" in run.out, "was recorded" in run.out) == (
        is_short,
        not is_short,
    )
    assert ("short_replay" in api.plan(*workload).attrs["warnings"]) == is_short


def test_a_plan_is_a_frame_that_shows_a_logs_own_latencies(write):
    workload = ["workload=trace", f"workload.path={write([logged(12), logged(30)])}", "workload.multiply=2"]
    frame = api.plan(*workload)
    assert sorted(frame.input_tokens) == [12, 12, 30, 30]
    assert (set(frame.recorded_ttft_ms), set(frame.recorded_e2el_ms), frame.id.is_unique) == (
        {250},
        {1000},
        True,
    )
    described = json.loads(llmbench("plan", "--json", *workload).out)
    assert described["recorded_ttft_ms"]["median"] == frame.attrs["recorded_ttft_ms"]["median"] == 250
    assert api.plan("workload=poisson").recorded_ttft_ms.isna().all()
