import time

import pytest

from llmbench.config.answers import AnswersConfig
from llmbench.core.errors import UserError
from llmbench.core.records import Record, ToolCall
from llmbench.measure.scoring import load_scorer, scored

WORKED = "She buys 3 * 6 = <<3*6=18>>18 boxes of 70.\n#### 1,260"


def score(answer, reference, scorer="auto", **fields):
    record = Record("0/0", **{"status": "ok"} | fields, text=answer, reference=reference)
    return next(scored([record], load_scorer(AnswersConfig(scorer=scorer)))).score


@pytest.mark.parametrize(
    ("answer", "reference", "scorer", "expected"),
    [
        ("18 boxes of 70 make $1,260.00.", WORKED, "auto", 1),
        ("So there are 18", WORKED, "auto", 0),
        ("The answer is 1260, as 18 boxes hold 70 each.", WORKED, "number", 1),
        ("The answer is 18 * 70 = 1260", WORKED, "number", 1),
        ("**Answer:**\n1260 pens in 18 boxes", WORKED, "number", 1),
        ("Thus \\boxed{1{,}260} for 18 boxes", WORKED, "number", 1),
        ("#### Step 1\nWe get 1260", WORKED, "number", 1),
        ("<think>The answer is 5</think>It is 1260", WORKED, "number", 1),
        ("It falls to -3.", "-3", "auto", 1),
        ("It loses -$3", "3", "auto", 0),
        ("Between 10-12", "12", "number", 1),
        ("1/2", "0.5", "number", 1),
        ("About .5", "0.5", "number", 1),
        ("No idea", "0", "number", 0),
        ("B", "B", "auto", 1),
        (" (b) Paris", "B", "choice", 1),
        ("**B.** Paris", "B", "choice", 1),
        ("A city on the Seine, so the answer is B.", "B", "choice", 1),
        ("A city on the Seine", "A", "choice", 0),
        ("The answer is A because it is", "A", "choice", 1),
        ("The answer is A city", "A", "choice", 0),
        ("I think that it is C. Rome", "C", "choice", 1),
        ("The choices are A) Rome and B) Paris", "A", "choice", 0),
        ("Answer: A\nNo. The correct answer is (D)", "D", "choice", 1),
        ("  new\nYork. ", "New York", "auto", 1),
        ("It is New York", "New York", "exact", 0),
        ("It is new york, I think", "New York", "contains", 1),
        ("17, or 7.5", "7", "contains", 0),
        ("首都是北京。", "北京", "contains", 1),
    ],
)
def test_an_answer_is_scored_as_a_reader_would(answer, reference, scorer, expected):
    assert score(answer, reference, scorer) == expected


def test_a_failed_request_scores_zero_and_a_request_without_a_reference_has_no_score():
    assert score("4", "4", status="error") == 0
    assert score("4", None) is None


def test_a_tool_call_is_part_of_the_answer():
    assert score("", "weather", "contains", calls=[ToolCall("weather", "{}")]) == 1


@pytest.mark.parametrize("piece", ["1", "1,", " ", "answer is ", "A ", "(*"])
def test_a_long_loop_is_scored_quickly(piece):
    started_s = time.process_time()
    assert [score(piece * 50_000, reference) for reference in ("7", "Z")] == [0, 0]
    assert time.process_time() - started_s < 2


def share_of_words(answer, reference, times=1):
    return times * sum(word in answer for word in reference.split()) / len(reference.split())


def test_a_function_of_the_user_gets_the_keys_beside_its_target():
    target = f"{__name__}.share_of_words"
    assert score("a b", "a c", target) == 0.5
    assert score("a b", "a c", {"_target_": target, "times": 2}) == 1
    with pytest.raises(UserError, match=r"the score 1\.5"):
        score("a b", "a c", {"_target_": target, "times": 3})
    with pytest.raises(UserError, match="failed on 0/0 with ZeroDivisionError"):
        score("a", " ", target)
    with pytest.raises(UserError, match="can't be loaded"):
        score("a", "a", "no_such.module")
    with pytest.raises(UserError, match="Did you mean number"):
        score("a", "a", "numbr")
