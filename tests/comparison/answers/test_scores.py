"""Scores, from a data set's file to a gate."""

import json
import re

import pytest

from llmbench.comparison import schedule
from tests.commands import attached, llmbench
from tests.scripted import DONE, usage

pytestmark = pytest.mark.slow


def pupil(wording, is_right=lambda number: True, fails=lambda number: False):
    """Doubles the number in a question, or picks the letter that stands before the double."""

    def script(call):
        prompt = call.body["messages"][-1]["content"]
        number = int(re.search(r"twice (\d+)", prompt + " twice 0")[1])
        if fails(number):
            call.refuse(500, {"error": {"message": "broken"}})
            return
        result = 2 * number + (not is_right(number))
        letter = re.search(rf"(\w)\. {result}\n", prompt)
        text = wording.format(letter[1] if letter else result)
        call.send(call.token(text, "stop") + usage(5, call.prompt_tokens) + DONE, last=True)

    return script


def long_enough(answer, reference, chars):
    return len(answer) >= chars


def data_set(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines))
    return ["workload=dataset", f"workload.path={path}", "workload.num_prompts=0", "workload.concurrency=4"]


@pytest.fixture
def gsm8k(tmp_path):
    rows = (
        {
            "question": f"What is twice {n}?",
            "answer": f"It is 2*{n} = <<2*{n}={2 * n}>>{2 * n}.\n#### {2 * n:,}",
        }
        for n in range(450, 550)
    )
    return data_set(tmp_path / "test.jsonl", map(json.dumps, rows))


def test_a_failed_request_scores_zero_and_saved_answers_can_be_scored_again(serve, gsm8k, tmp_path):
    server = serve(pupil("Adding up 2 parts gives {}.", lambda n: n % 4, fails=lambda n: n == 451))
    result = llmbench(*attached(server), *gsm8k, folder=tmp_path / "run")
    assert result.summary["score"] == 0.74
    saved = (result.folder / "requests.jsonl").read_bytes()
    own = f"answers.scorer={{_target_:{__name__}.long_enough,chars:29}}"
    assert llmbench("report", result.folder, own).status == 0
    (again,) = result.folder.glob("*/*/summary.json")
    assert json.loads(again.read_text())["score"] == 0.5
    assert (result.folder / "requests.jsonl").read_bytes() == saved


@pytest.mark.parametrize("layout", ["csv", "jsonl"])
def test_mmlu_s_files_are_scored_by_letter_and_by_subject(serve, tmp_path, layout):
    def row(n):
        choices = [str(2 * n + place - n % 3) for place in range(4)]
        if layout == "csv":
            return ",".join([f"What is twice {n}?", *choices, "ABCD"[n % 3]])
        subject = "odd" if n % 2 else "even"
        return json.dumps(
            {"question": f"What is twice {n}?", "subject": subject, "choices": choices, "answer": n % 3}
        )

    data = data_set(tmp_path / f"test.{layout}", map(row, range(10, 22)))
    summary = llmbench(
        *attached(serve(pupil("The answer is {}.", lambda n: n % 2))), *data, folder=tmp_path / "run"
    ).summary
    assert summary["score"] == 0.5
    by_subject = {name: each["score"] for name, each in summary["groups"]["category"].items()}
    assert by_subject == ({"even": 0, "odd": 1} if layout == "jsonl" else {})


@pytest.mark.parametrize("design", [[], ["verdict=paired", "verdict.budget_s=2", "verdict.metrics=[score]"]])
def test_a_score_s_change_is_in_points_and_decides_from_one_run_a_side(
    serve, gsm8k, tmp_path, monkeypatch, design
):
    monkeypatch.setattr(schedule, "MIN_BLOCK_S", 0.05)
    good, worse = serve(pupil("{}", lambda n: n % 10 < 8)), serve(pupil("{}", lambda n: n % 10 < 3))
    sweep = ["-m", *attached(good), f"engine.url={good.url},{worse.url}", "answers.expect=different", *design]
    result = llmbench(*sweep, *gsm8k, folder=tmp_path / "sweep")
    (change,) = [each for each in result.json("comparison.json")["comparisons"] if each["metric"] == "score"]
    assert (change["low_pct"] < -50 < change["high_pct"], change["decision"]) == (True, "regression")
    if not design:
        assert (change["baseline"], change["change_pct"]) == pytest.approx((0.8, -50))
        gates = [
            llmbench("compare", result.folder, "--gate", f"score:{points}").status for points in (30, 50, 70)
        ]
        assert gates == [1, 3, 0]


@pytest.mark.parametrize(
    ("scorer", "words"),
    [("choice", "finds no choice in the reference"), ("no.such_function", "can't be loaded")],
)
def test_a_scorer_that_can_score_nothing_is_refused_before_any_load(serve, gsm8k, tmp_path, scorer, words):
    server = serve()
    result = llmbench(*attached(server), *gsm8k, f"answers.scorer={scorer}", folder=tmp_path / "run")
    assert (words in result.err, server.calls) == (True, [])
