"""No variant, probe or repeat profits from an earlier one's requests."""

import json
import re
from collections import Counter

import pytest

from tests.commands import FEW, attached, llmbench
from tests.flawed import Flawed, prompt_of
from tests.queueing import Model, Queueing

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("short_blocks", "short_probes")]

PAIRED = ["-m", "verdict=paired", "verdict.budget_s=0.5", "answers.time_share=0"]
SEARCH = ["search=concurrency", "search.start=2", "search.max_probes=2", "slo.e2el_ms=60000"]
TEXT = "Tell me about " + "a very long river " * 40


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "prompts.jsonl"
    path.write_text("".join(json.dumps({"prompt": f"{each} {TEXT}"}) + "\n" for each in "abc"))
    return ["workload=dataset", f"workload.path={path}", "workload.output_len=2", "workload.concurrency=1"]


def texts(calls):
    return [call.body["messages"][0]["content"] for call in calls]


def most_repeats(server):
    return max(Counter(map(prompt_of, server.calls)).values())


@pytest.mark.parametrize(
    "study", [["-m", "repeat=0,1"], PAIRED, ["-m", *SEARCH]], ids=["grid", "paired", "searches"]
)
@pytest.mark.parametrize("is_text", [False, True], ids=["synthetic", "text"])
def test_no_prompt_is_repeated_to_a_server_whose_salt_is_unproven(serve, tmp_path, text, study, is_text):
    server = serve(Flawed(caches=True))
    result = llmbench(
        *study, *attached(server), *(text if is_text else FEW), "sampling.top_k=1,2", folder=tmp_path / "a"
    )
    assert (result.status, most_repeats(server)) == (0, 1), result.err
    assert "unplanned_cache_hits" not in result.out + result.err


def test_variants_on_one_server_get_different_marks_and_those_on_two_the_same(serve, tmp_path, text):
    one, other = serve(), serve()
    axes = ["-m", "repeat=0,1", f"engine.url={one.url},{other.url}"]
    result = llmbench(*attached(one, "openai"), *text, *axes, folder=tmp_path / "a")
    assert texts(one.calls) == texts(other.calls)
    marks = [re.fullmatch(rf"(\d{{6}}) [abc] {TEXT}", each)[1] for each in texts(one.calls)]
    assert (len(set(marks[:3])), len(set(marks))) == (1, 2)
    assert "a mark of six digits" in result.err


def test_text_goes_unchanged_where_no_server_sees_it_twice(serve, tmp_path, text):
    one, other = serve(), serve()
    llmbench(
        "-m", *attached(one, "openai"), *text, f"engine.url={one.url},{other.url}", folder=tmp_path / "a"
    )
    assert texts(one.calls) == texts(other.calls) == [f"{each} {TEXT}" for each in "abc"]


def test_a_salt_that_is_shown_to_work_leaves_text_unchanged(tmp_path, text):
    with Queueing(Model(step_s=0.001, prefill_s=0, prefix_cache=True)) as server:
        result = llmbench(
            "-m", *attached(server), *text, "repeat=0,1", "preflight=true", folder=tmp_path / "a"
        )
    sent = [body["messages"][0]["content"] for body in server.bodies if TEXT in str(body)]
    assert (result.status, sent) == (0, [f"{each} {TEXT}" for each in "abc"] * 2), result.err
    assert result.json("1/summary.json")["cached_token_share"] == 0


def test_a_salt_that_the_server_ignores_is_found_out(serve, tmp_path, text):
    server, salted = serve(Flawed(caches=True)), ["engine.extensions=[cache_salt]", "preflight=true"]
    llmbench("-m", *attached(server, "openai"), *text, *salted, "repeat=0,1", folder=tmp_path / "a")
    sent = [each for each in map(prompt_of, server.calls) if TEXT in each]
    assert len(set(sent)) == len(sent) == 6


def test_a_single_run_sends_text_unchanged_and_hits_that_it_cannot_explain_null_its_ttft(
    serve, tmp_path, text
):
    server = serve(Flawed(caches=True))
    cold, warm = (llmbench(*attached(server, "openai"), *text, folder=tmp_path / name) for name in "ab")
    assert texts(server.calls) == [f"{each} {TEXT}" for each in "abc"] * 2
    assert (cold.summary["median_ttft_ms"] > 0, warm.summary["median_ttft_ms"]) == (True, None)
    assert ("unplanned_cache_hits" in cold.checks, "unplanned_cache_hits" in warm.checks) == (False, True)


def test_each_run_draws_its_prompts_and_images_afresh_under_one_plan_hash(serve, tmp_path):
    server, load = serve(), [*FEW, "workload.endpoint=chat", "workload.images=1", "workload.image_size=32"]
    first, second = (llmbench(*attached(server), *load, folder=tmp_path / name) for name in "ab")
    assert first.summary["plan_hash"] == second.summary["plan_hash"]
    parts = [json.dumps(part) for call in server.calls for part in call.body["messages"][0]["content"]]
    assert len(set(parts)) == len(parts) == 2 * 2 * 6


def test_prefixes_that_a_workload_shares_on_purpose_stay_shared_within_a_run(serve, tmp_path):
    server = serve()
    llmbench("-m", *attached(server), *FEW, "workload.prefix_len=32", "repeat=0,1", folder=tmp_path)
    prefixes = Counter(tuple(call.body["prompt"][:32]) for call in server.calls)
    assert list(prefixes.values()) == [6, 6]


@pytest.mark.parametrize("load", [[], ["workload.rate=50"]], ids=["closed", "open"])
def test_prompts_that_repeat_to_fill_a_run_are_marked_in_a_study_and_flagged_in_a_single_run(
    serve, tmp_path, text, load
):
    one, other, filled = serve(), serve(), [*text, *load, "workload.duration_s=0.5"]
    study = llmbench(
        "-m", *attached(one), *filled, f"engine.url={one.url},{other.url}", folder=tmp_path / "a"
    )
    assert (most_repeats(one), len(one.calls) > 3, "repeated_prompts" in study.out + study.err) == (
        1,
        True,
        False,
    )
    single = llmbench(*attached(server := serve()), *filled, folder=tmp_path / "b")
    assert (len(set(texts(server.calls))), "repeated_prompts" in single.checks) == (3, True)
