"""The verdict on answers, against simulated servers whose truth is known."""

import struct
from dataclasses import replace
from random import Random

import numpy as np
import pytest
from msgspec import structs

from llmbench.comparison.answers.broken import is_loop
from llmbench.comparison.answers.estimates import difference
from llmbench.comparison.answers.shift import moved_probability, token_distances
from llmbench.comparison.answers.verdict import Answers, Circumstances, judge_answers
from llmbench.core.records import Position, ToolCall
from tests.simulated_answers import Model, Writer, answer, judge_probabilities, judge_texts, sentence

STEADY = Writer(steadiness=1)


def decide(before, after, margin_pct=5.0):
    return judge_answers(Answers(before), Answers(after), margin_pct).decision


@pytest.mark.slow
@pytest.mark.parametrize("writer", [Writer(), Writer(is_uneven=True, loop_rate=0.1)])
def test_an_unchanged_variant_of_an_unsteady_baseline_is_seldom_called_changed(writer):
    found = [judge_texts(writer, writer, seed, count) for seed in range(20) for count in (12, 50)]
    assert sum(each.decision == "changed" for each in found) <= len(found) / 20
    assert np.mean([each.baseline_identical_share for each in found]) == pytest.approx(0.48, abs=0.08)


@pytest.mark.slow
@pytest.mark.parametrize("same_prompts", [True, False])
def test_a_tenth_of_blanks_and_loops_is_caught_from_200_answers(same_prompts):
    broken = Writer(broken_rate=0.1)
    found = [
        judge_texts(Writer(), broken, seed, repeats=(1, 1), same_prompts=same_prompts) for seed in range(20)
    ]
    assert sum(each.decision == "changed" for each in found) >= 18


@pytest.mark.parametrize(
    ("baseline", "variant", "options", "decision", "words"),
    [
        (STEADY, STEADY, {"count": 6, "repeats": (1, 1)}, "same", "all 6 prompts are identical"),
        (STEADY, STEADY, {"count": 3}, "undecided", "too little text"),
        (STEADY, replace(STEADY, replaced_rate=0.01), {"repeats": (1, 1)}, "same", "equal the baseline's"),
        (STEADY, replace(STEADY, replaced_rate=0.3), {"count": 40}, "changed", "against 100% between"),
        (STEADY, replace(STEADY, replaced_rate=0.3), {"repeats": (1, 1)}, "undecided", "verdict=paired"),
        (Writer(), Writer(replaced_rate=0.5), {}, "changed", "between two runs of the baseline"),
        (Writer(0), Writer(0), {}, "undecided", "varies too much"),
        (Writer(0), Writer(0, replaced_rate=1), {}, "changed", "0% of the answers"),
        (STEADY, STEADY, {"same_prompts": False}, "unknown", "no answers to the same prompts"),
        (Writer(loop_rate=0.4), Writer(loop_rate=0.4), {"same_prompts": False}, "unknown", ""),
    ],
)
def test_saved_answers_are_judged_against_the_baseline_s_own_disagreement(
    baseline, variant, options, decision, words
):
    verdict = judge_texts(baseline, variant, 0, **options)
    assert (verdict.decision, words in verdict.evidence) == (decision, True), verdict.evidence


@pytest.mark.slow
@pytest.mark.parametrize(("noise", "decision"), [(0.05, "same"), (1.0, "changed")])
def test_the_token_shift_s_interval_holds_the_truth(noise, decision):
    truth = judge_probabilities(Model(0.003), Model(noise), 0, count=400).token_shift_pct
    found = [judge_probabilities(Model(0.003), Model(noise), seed, count=10) for seed in range(30)]
    assert sum(each.token_shift_pct_low <= truth <= each.token_shift_pct_high for each in found) >= 26
    assert sum(each.decision == decision for each in found) >= 27


def test_repeats_behind_other_marks_bound_how_much_the_baseline_differs_from_itself():
    def decide_marked(baseline, variant, seed):
        random = Random(seed)
        sides = (
            [
                structs.replace(each, prompt_digest=f"{mark} {each.id}")
                for mark in range(3)
                for each in writer.answers(range(20), random)
            ]
            for writer in (baseline, variant)
        )
        return decide(*sides)

    assert decide_marked(Writer(), Writer(replaced_rate=0.8), 0) == "changed"
    assert sum(decide_marked(Writer(), Writer(), seed) == "changed" for seed in range(60)) <= 3


@pytest.mark.parametrize("marks", ["aa", "ab"])
def test_a_few_more_shared_letters_among_answers_that_never_repeat_are_no_change(marks):
    def side(start):
        return [
            answer(at, f"{start} {sentence(at, lap, start)}", prompt_digest=f"{mark} {at}")
            for lap, mark in enumerate(marks)
            for at in range(200)
        ]

    assert decide(side("w11"), side("w27")) == "undecided"


def test_a_baseline_whose_probabilities_move_by_themselves_is_not_blamed():
    verdict = judge_probabilities(Model(0.4, spread=0), Model(0.4, spread=0), 0, count=32)
    assert (verdict.token_shift_pct_low > 5, verdict.decision) == (True, "same")


def test_the_distance_of_the_listed_tokens_never_overstates_the_whole_distance_and_is_near_it():
    random, found = np.random.default_rng(0), []
    for noise in random.choice([0.01, 0.3, 3], 100):
        logits = 3 * random.normal(size=200)
        one, other = (
            np.exp(each) / np.exp(each).sum() for each in (logits, logits + noise * random.normal(size=200))
        )
        listed = [{str(at): each[at] for at in np.argsort(-each)[:10]} for each in (one, other)]
        found.append(moved_probability(*listed) / (np.abs(one - other).sum() / 2))
    assert max(found) <= 1.01
    assert np.mean(found) > 0.85
    assert moved_probability({"a": 1.0}, {"b": 1.0}) == 1


def test_positions_count_up_to_the_first_different_token_and_only_where_both_sides_list_some():
    def saying(*positions):
        return answer(0, "", positions=[Position(*each) for each in positions])

    one = saying(("a", {"a": 0.9}), ("b", {"b": 1}), ("c", {"c": 0.6, "d": 0.4}), ("e", {"e": 1}))
    other = saying(("a", {"a": 0.8}), ("b", {}), ("d", {"c": 0.4, "d": 0.6}), ("f", {"f": 1}))
    assert token_distances(one, other) == pytest.approx([0.1, 0.2])


@pytest.fixture(scope="module")
def asked():
    return [Model(0).answer(prompt, np.random.default_rng(0)) for prompt in range(20)]


def test_a_few_wholly_different_answers_are_not_lost_in_the_mean_shift(asked):
    wrong = {"text": "No", "positions": [Position("No", {"No": 1.0})]}
    variant = [structs.replace(each, **wrong) for each in asked[:6]] + asked[6:]
    verdict = judge_answers(Answers(asked=asked * 2), Answers(asked=variant), 5.0)
    assert (verdict.token_shift_pct_high < 5, verdict.decision) == (True, "changed")


def test_equal_probabilities_do_not_excuse_other_text(asked):
    def judge(before, after, variant_asked=asked, **circumstances):
        sides = Answers(before, asked * 2), Answers(after, variant_asked)
        return judge_answers(*sides, 5.0, Circumstances(**circumstances)).decision

    usual, other = (each.answers(range(30), Random(0)) for each in (STEADY, Writer(replaced_rate=1)))
    assert judge([], []) == "same"
    assert judge([], [], penalises_otherwise=True) == "undecided"
    assert judge(usual * 2, other) == "changed"
    assert judge(usual, other) == "undecided"
    assert judge(usual, other, are_greedy=False) == "same"
    assert judge([], [], skipped_drafts=True) == "undecided"
    assert judge([], [], [structs.replace(each, text="Penalised") for each in asked]) == "changed"


def test_a_small_shift_excuses_the_flipped_ties_that_it_causes():
    random = np.random.default_rng(0)
    before, after = ([Model(noise).answer(prompt, random) for prompt in range(40)] for noise in (0, 0.1))
    assert decide(before * 2, after) == "changed"
    assert judge_answers(Answers(before * 2, before), Answers(after, after), 5.0).decision == "same"


def test_probabilities_of_two_tokenizers_are_not_compared(asked):
    def shift_pct(count_tokens):
        sides = (
            [structs.replace(it, prompt_tokens=count(at)) for at, it in enumerate(asked)]
            for count in (lambda at: 20 + at, count_tokens)
        )
        return judge_answers(*(Answers(asked=side) for side in sides), 5.0).token_shift_pct

    assert (shift_pct(lambda at: 21 + at), shift_pct(lambda at: 22 + 2 * at)) == (0, None)


@pytest.mark.parametrize(("noise", "decision"), [(0, "same"), (0.01, "same"), (0.2, "changed")])
def test_embeddings_are_compared_by_direction(noise, decision):
    random = np.random.default_rng(0)
    vectors = random.normal(size=(12, 64))
    sides = (vectors, 3 * (vectors + noise * random.normal(size=vectors.shape)))
    before, after = (
        [answer(at, None, vectors=[struct.pack("<64e", *it)]) for at, it in enumerate(side)] for side in sides
    )
    assert decide(before, after) == decision


def test_rankings_are_compared_by_the_pairs_that_swapped():
    def ranked(*order):
        return [answer(at, None, ranking=list(order)) for at in range(8)]

    usual = ranked(*range(10))
    assert decide(usual, ranked(*range(8), 9, 8)) == "same"
    assert decide(usual, ranked(9, *range(9))) == "changed"
    assert decide(ranked(0), ranked(1)) == "changed"


def test_tool_calls_are_compared_by_name_and_by_the_value_of_their_arguments():
    def calling(name, arguments, **fields):
        return [answer(at, "", calls=[ToolCall(name, arguments)], **fields) for at in range(10)]

    usual = calling("weather", '{"city": "Oslo", "days": 2}')
    assert decide(usual * 2, calling("weather", '{"days":2,"city":"Oslo"}')) == "same"
    assert decide(usual * 2, calling("weather", '{"city": "Oslo", "days": 3}')) == "changed"
    assert decide(usual * 2, calling("search", '{"city": "Oslo", "days": 2}')) == "changed"
    assert decide(usual, calling("weather", '{"city": ', valid=False)) == "changed"


def test_a_lower_limit_on_tokens_is_no_change_and_two_silent_answers_are_no_evidence():
    def limited(words):
        texts = (" ".join(sentence(at).split()[:words]) for at in range(10))
        return [answer(at, text, max_tokens=words, finish_reason="length") for at, text in enumerate(texts)]

    assert decide(limited(12), limited(8)) == "same"
    assert decide(limited(0), limited(0)) == "unknown"


def test_a_third_of_a_dozen_answers_that_loop_is_enough_where_the_baseline_has_none():
    before = STEADY.answers(range(12), Random(0))
    assert decide(before, [answer(at, "! ! ! !") for at in range(4)] + before[4:]) == "changed"


def test_one_wholly_different_answer_in_six_holds_up_the_decision_until_more_are_asked(asked):
    wrong = structs.replace(asked[0], text="No", positions=[Position("No", {"No": 1.0})])
    found = [
        judge_answers(Answers(asked=asked[:6] * 2), Answers(asked=[first, *asked[1:6]]), 5.0)
        for first in (wrong, asked[0])
    ]
    assert [(each.decision, each.holds_up_decision) for each in found] == [
        ("undecided", True),
        ("same", False),
    ]


@pytest.mark.parametrize("lost", [{"text": None}, {"text": "", "tool_calls": 1}])
def test_answers_that_were_not_saved_are_no_evidence(lost):
    before = STEADY.answers(range(20), Random(0))
    assert decide(before * 2, [structs.replace(each, **lost) for each in before]) == "unknown"


def test_a_wider_margin_accepts_broken_answers_but_does_not_call_them_the_same():
    before, after = (
        each.answers(range(200), Random(0)) for each in (STEADY, replace(STEADY, broken_rate=0.2))
    )
    assert (decide(before, after), decide(before, after, margin_pct=40)) == ("changed", "undecided")


@pytest.mark.parametrize(
    ("text", "loops"),
    [
        ("! ! ! !", True),
        ("!!!!!!!!", True),
        ("Sure. " + "I am a model. " * 8 + "I am", True),
        (sentence(0) * 2 + sentence(1) * 30 + "好的" * 200, True),
        ("1000000", False),
        ("Wait for it....", False),
        ("very, very good", False),
        ("\n".join(f"{row}. Add one egg" for row in range(40)), False),
    ],
)
def test_a_loop_is_one_piece_repeated_to_the_end(text, loops):
    assert is_loop(text) == loops


def test_the_most_changed_answers_come_first_with_their_first_different_word():
    before = [answer(at, text) for at, text in enumerate(["It is red today", "Yes", "The same"])]
    after = [answer(at, text) for at, text in enumerate(["It is rather blue", "No", "The same"])]
    first, second = judge_answers(Answers(before), Answers(after), 5.0).examples
    assert (first.prompt, first.baseline, first.variant) == ("Question 1", ("Yes", ""), ("No", ""))
    assert (second.shared, second.baseline, second.variant) == (
        "It is",
        (" red", " today"),
        (" rather", " blue"),
    )


@pytest.mark.parametrize(("count", "lost", "gained"), [(20, 0.1, 0), (200, 0.01, 0), (100, 0.2, 0.05)])
def test_the_paired_interval_of_a_score_holds_the_truth(count, lost, gained):
    random, held = Random(0), 0
    for _ in range(200):
        draws = [random.random() for _ in range(count)]
        before = {at: float(draw < 0.6) for at, draw in enumerate(draws)}
        after = {at: float(lost <= draw < 0.6 + gained) for at, draw in enumerate(draws)}
        interval = difference(before, after)
        held += interval.low <= gained - lost <= interval.high
    assert held >= 180
