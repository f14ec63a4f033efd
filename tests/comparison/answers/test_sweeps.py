"""Whole commands against scripted models whose answers are known."""

import json
import re
from collections import Counter
from dataclasses import dataclass
from math import log
from random import Random

import pytest

import llmbench as api
from llmbench.comparison import schedule
from tests.commands import attached, line_count, llmbench
from tests.scripted import DONE, event, usage

pytestmark = pytest.mark.slow

MARKUP = "<script>alert(1)</script>"


@dataclass
class Model:
    """Says words that follow from its prompt, each with the probability 0.8 less `shift`."""

    shift: float = 0.0
    wording: str = "w"
    garbage_share: float = 0.0
    logprobs: str = "gives"
    wait_s: float = 0.02

    def __call__(self, call):
        if asks_for_logprobs(call) and self.logprobs == "refuses":
            call.refuse(400, {"error": {"message": "logprobs is not supported"}})
            return
        random = Random(prompt_of(call))
        words = [f" {self.wording}{random.randrange(1000)}" for _ in range(call.max_tokens)]
        if Random(call.number).random() < self.garbage_share:
            words = [" !"] * call.max_tokens
        choice = {"index": 0, "finish_reason": "length"}
        choice |= (
            {"delta": {"content": "".join(words)}} if "messages" in call.body else {"text": "".join(words)}
        )
        if asks_for_logprobs(call) and self.logprobs == "gives":
            choice["logprobs"] = {"content": [self._position(word) for word in words]}
        call.at(self.wait_s)
        call.send(event(choices=[choice]) + usage(len(words), call.prompt_tokens) + DONE, last=True)

    def _position(self, word):
        top = {word: 0.8 - self.shift, " other": 0.2 + self.shift}
        return {"token": word, "top_logprobs": [{"token": it, "logprob": log(p)} for it, p in top.items()]}


def prompt_of(call):
    return json.dumps(call.body.get("messages") or call.body["prompt"])


def asks_for_logprobs(call):
    return "logprobs" in call.body


@pytest.fixture(autouse=True)
def short_blocks(monkeypatch):
    monkeypatch.setattr(schedule, "MIN_BLOCK_S", 0.02)


@pytest.fixture
def text(tmp_path):
    rows = ({"prompt": f"Question {number} {MARKUP}"} for number in range(40))
    (tmp_path / "prompts.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return ["workload=dataset", f"workload.path={tmp_path / 'prompts.jsonl'}", "workload.num_prompts=40"]


@pytest.fixture
def sweep(serve, tmp_path):
    def run(before, after, *overrides, paired=True):
        servers = serve(before), serve(after)
        result = llmbench(
            *["-m", *["verdict=paired", "verdict.budget_s=0.4"] * paired, *attached(servers[0], "openai")],
            *[
                f"engine.url={servers[0].url},{servers[1].url}",
                "workload.concurrency=4",
                "workload.output_len=16",
            ],
            *overrides,
            folder=tmp_path / "sweep",
        )
        assert result.status == 0, result.err
        return result, result.json("comparison.json")["answers"][0], servers

    return run


def gate(folder, margins="output_throughput:99", *more):
    return llmbench("compare", folder, "--gate", margins, *more)


def test_a_faster_variant_whose_probabilities_moved_is_no_improvement_and_fails_the_gate(
    sweep, text, tmp_path
):
    result, answers, _ = sweep(Model(wait_s=0.04), Model(shift=0.16, wording="w", wait_s=0.01), *text)
    assert (answers["decision"], answers["baseline_token_shift_pct"]) == ("changed", 0)
    assert answers["token_shift_pct_low"] - 0.01 <= 16 <= answers["token_shift_pct_high"] + 0.01
    assert "is no improvement on" in result.out
    assert "its answers changed: 16% of token probability moved" in result.out
    assert "widen answers.margin_pct from 5, or set answers.expect=different" in " ".join(result.out.split())
    changes = result.json("comparison.json")["comparisons"]
    assert not any(each["decision"] == "improvement" or each["verdict"] == "better" for each in changes)
    assert api.open_sweep(result.folder).answers["decision"].tolist() == ["changed"]
    assert [gate(result.folder, each).status for each in ("output_throughput:99", "token_shift_pct:10")] == [
        1,
        1,
    ]
    assert gate(result.folder, "token_shift_pct:20").status == 0

    assert (
        "Its answers changed, as expected"
        in llmbench("report", result.folder, "answers.expect=different").out
    )
    (expected,) = result.folder.glob("*/answers.expect=different")
    assert not json.loads((expected / "comparison.json").read_text())["barred"]
    assert gate(expected, "token_shift_pct").status == 1
    assert "Its answers are the same" in llmbench("report", result.folder, "answers.margin_pct=20").out


def test_questions_are_the_same_for_all_come_in_whole_waves_and_share_nothing_with_timed_prompts(sweep, text):
    result, answers, servers = sweep(Model(), Model(shift=0.01), *text, "sampling.temperature=0.7")
    assert (answers["decision"], round(answers["token_shift_pct"], 3)) == ("same", 1)
    asked = [[each for each in server.calls if asks_for_logprobs(each)] for server in servers]
    before, after = (Counter(map(prompt_of, each)) for each in asked)
    assert (before.keys(), max(before.values()), max(after.values())) == (after.keys(), 2, 1)
    assert all(MARKUP in prompt for prompt in before)
    assert {each.body["temperature"] for each in asked[1]} == {0}
    assert len(asked[1]) % 4 == 0
    assert len({json.dumps(each.body) for each in asked[0]}) == len(
        asked[0]
    )  # or a gateway's cache would answer
    timed = [each for server in servers for each in server.calls if not asks_for_logprobs(each)]
    assert before.keys().isdisjoint(map(prompt_of, timed))
    for question in asked[1]:
        assert not any(
            each.arrived < question.ended and question.arrived < (each.ended or 0) for each in timed[::7]
        )
    assert result.json("1/summary.json")["completed"] <= len(servers[1].calls) - len(asked[1])


@pytest.mark.parametrize(
    ("logprobs", "wording", "decision"), [("refuses", "w", "same"), ("ignores", "v", "changed")]
)
def test_without_probabilities_real_questions_stand_in_for_random_tokens_and_the_text_is_compared(
    sweep, logprobs, wording, decision
):
    result, answers, _ = sweep(
        Model(logprobs=logprobs), Model(logprobs=logprobs, wording=wording), "workload=poisson"
    )
    assert (answers["decision"], answers["token_shift_pct"]) == (decision, None)
    assert "Why is the sky blue" in (result.folder / "1/questions.jsonl").read_text()


@pytest.mark.parametrize(
    ("spoiled", "decision", "goes_on"), [("never", "same", False), ("[29]", "changed", True)]
)
def test_asking_outlasts_its_share_of_the_time_only_where_a_pass_hangs_on_it(
    sweep, text, monkeypatch, spoiled, decision, goes_on
):
    def variant(call):
        is_spoiled = asks_for_logprobs(call) and re.search(f"Question .?{spoiled} ", prompt_of(call))
        Model(wording="v" if is_spoiled else "w")(call)

    monkeypatch.setattr(
        "llmbench.runner.studies.paired.can_stop", lambda _: True
    )  # the speed is decided at once
    result, answers, _ = sweep(Model(), variant, *text, "verdict.budget_s=200000", "answers.time_share=0.001")
    assert (answers["decision"], line_count(result.folder / "1/questions.jsonl") > 8) == (decision, goes_on)


def test_embeddings_of_random_tokens_are_compared_on_real_questions(sweep):
    def embedder(noise):
        def script(call):
            randoms = [Random(repr(each)) for each in call.body["input"]]
            vectors = [[each.gauss(0, 1) + noise * each.gauss(0, 1) for _ in range(32)] for each in randoms]
            data = [{"index": at, "embedding": each} for at, each in enumerate(vectors)]
            call.at(0.01)
            call.refuse(200, {"data": data, "usage": {"prompt_tokens": 8}})

        return script

    _, answers, servers = sweep(
        embedder(0), embedder(0.3), "workload=poisson", "workload.endpoint=embeddings"
    )
    assert (answers["decision"], "its vectors moved" in answers["evidence"]) == ("changed", True)
    assert any("Why is the sky blue" in str(each.body) for each in servers[1].calls)


def test_with_no_time_for_questions_one_server_s_answers_are_to_other_prompts_and_so_unknown(serve, tmp_path):
    server = serve(Model())
    result = llmbench(
        *["-m", "verdict=paired", "verdict.budget_s=0.4", *attached(server, "openai"), "workload=poisson"],
        *[
            "workload.concurrency=4",
            "workload.output_len=4",
            "client.connect_timeout_s=50,60",
            "answers.time_share=0",
        ],
        folder=tmp_path,
    )
    assert not any(map(asks_for_logprobs, server.calls))
    assert result.json("comparison.json")["answers"][0]["decision"] == "unknown"
    assert gate(tmp_path, "token_shift_pct").status == 3


def test_whole_runs_with_garbage_fail_and_their_text_stays_text_and_out_of_markdown(sweep, text, tmp_path):
    result, answers, _ = sweep(
        Model(wording=MARKUP), Model(wording=MARKUP, garbage_share=0.4), *text, paired=False
    )
    assert (answers["decision"], "of its answers are loops" in answers["evidence"]) == ("changed", True)
    page = (result.folder / "report.html").read_text()
    assert ("<mark>!</mark>" in page, "&lt;script&gt;" in page, MARKUP in page) == (True, True, False)
    assert gate(result.folder, "output_throughput:99", "--markdown", tmp_path / "comment.md").status == 1
    comment = (tmp_path / "comment.md").read_text()
    assert ("answers changed" in comment, "alert" in comment, "Question" in comment) == (True, False, False)


def test_other_sampling_is_expected_to_change_the_answers(sweep, text):
    swept = ["sampling.frequency_penalty=0,1", "workload.num_prompts=8"]
    result, _, _ = sweep(Model(wait_s=0), Model(wait_s=0), *text, *swept, paired=False)
    expected = [each["expect"] for each in result.json("comparison.json")["answers"]]
    assert sorted(expected) == ["different", "different", "same"]
