import pytest

from llmbench.capacity.choice import Candidate, choose
from llmbench.capacity.result import Capacity, Probe, add_costs
from llmbench.config.slo import SloConfig
from llmbench.core.checks import Check
from llmbench.measure.cost import Prices
from llmbench.report.capacity_view import capacity_answer
from llmbench.report.choice_view import choice_answer


def found(capacity, low, high, usd_per_hour=None, caveat=None, ttft_ms=500, **fields):
    caveats = [Check(caveat, "")] if caveat else []
    result = Capacity(
        search="rate",
        slo=SloConfig(ttft_ms),
        highest_met=low,
        lowest_missed=high,
        probes=[],
        caveats=caveats,
        **fields,
    )
    for figure in ("capacity", "request_rate"):
        result.set_interval(figure, capacity, low, high)
    add_costs(result, Probe(1, True, 1, input_tokens=10, output_tokens=10), Prices(usd_per_hour))
    return result


def among(**results):
    return choose([Candidate(label, label, result) for label, result in results.items()])


def test_the_cheapest_is_not_the_one_with_the_highest_capacity():
    choice = among(large=found(20, 19, 21, 8), small=found(10, 9.5, 10.5, 2))
    assert (choice.best, choice.is_clear, choice.basis) == ("small", True, "usd_per_1000_requests")
    assert choice_answer(choice)[0].startswith(
        "small is the cheapest that meets the SLO: $0.0556 ($0.0529 to"
    )


def test_whole_replicas_decide_the_cost_of_a_target():
    choice = among(
        large=found(100, 95, 105, 8, target_rate=15), small=found(10, 9.5, 10.5, 2, target_rate=15)
    )
    assert (choice.best, choice.is_clear, choice.basis) == ("small", True, "usd_per_hour")


def test_without_a_price_for_each_the_highest_capacity_wins():
    choice = among(small=found(10, 9, 11, 2), large=found(20, 19, 21))
    assert (choice.best, choice.is_clear, [each.name for each in choice.warnings]) == (
        "large",
        True,
        ["unpriced"],
    )


@pytest.mark.parametrize("rival", [found(9, 8, 9.6, 2), found(5, 5, None, 2), found(None, 0, 30, 2)])
def test_a_candidate_that_may_be_as_cheap_cannot_be_told_apart(rival):
    choice = among(b=rival, a=found(10, 9.5, 10.5, 2), c=found(1, 0.9, 1.1, 2))
    assert (choice.best, choice.is_clear, choice.rivals) == ("a", False, ["b"])
    assert choice_answer(choice)[0] == "a and b can't be told apart in cost."


def test_a_server_that_never_meets_the_slo_is_no_rival_and_a_failed_search_is_named():
    choice = among(slow=found(None, 0, 0.01, 0.1, "no_lower_end"), lost=None, a=found(10, 9, 11, 2))
    assert (choice.best, choice.is_clear) == ("a", True)
    assert "lost" in {each.name: each.message for each in choice.warnings}["lost_jobs"]
    assert among(lost=None).best is None


def test_different_slos_are_flagged():
    choice = among(a=found(10, 9, 11), b=found(20, 19, 21, ttft_ms=5000))
    assert [each.name for each in choice.warnings] == ["slo_differs"]


@pytest.mark.parametrize(
    ("interval", "opening"),
    [
        ((10, 9, 11), "Capacity: 10 req/s (95% interval 9 to 11)"),
        ((10, 4, 30), "The capacity is between 4 and 30 req/s."),
        ((4, 4, None), "The capacity is at least 4 req/s."),
        ((None, 0, 30), "The search ended before it found the capacity. It is at most 30 req/s."),
    ],
)
def test_the_answer_claims_no_more_than_the_interval_allows(interval, opening):
    assert capacity_answer(found(*interval))[0].startswith(opening)
