"""A run's cost is what the provider's bill would say, or unknown."""

import pytest
from msgspec.structs import replace

from tests.measure.made_records import served, summary_of

PLAIN = {"usd_per_million_input_tokens": 3, "usd_per_million_output_tokens": 15}
CACHING = PLAIN | {"usd_per_million_cached_tokens": 0.3, "usd_per_million_cache_write_tokens": 3.75}


def requests(count=10, **fields):
    sizes = {"prompt_tokens": 10_000, "output_tokens": 100, "request_bytes": 40_000}
    return [served(at, [50, 500], **sizes | fields) for at in range(count)]


def cost(records, prices):
    summary = summary_of(records, config={"engine": prices})
    return summary["unknown"].get("cost_usd") or summary["cost_usd"]


def test_cached_input_and_cache_writes_have_their_own_prices():
    records = requests(cached_tokens=9000, cache_write_tokens=600)
    assert cost(records, CACHING) == pytest.approx(10 * (400 * 3 + 9000 * 0.3 + 600 * 3.75 + 100 * 15) / 1e6)


def test_unpriced_cache_hits_give_only_an_upper_bound_and_unpriced_writes_not_even_that():
    assert "upper bound, the measured load would cost $0.315" in cost(requests(cached_tokens=9500), PLAIN)
    reason = cost(requests(cached_tokens=500, cache_write_tokens=9000), PLAIN)
    assert ("$" in reason, "engine.usd_per_million_cache_write_tokens" in reason) == (False, True)
    assert cost(requests(cached_tokens=20), PLAIN) == pytest.approx(0.315)
    assert "more cached tokens" in cost(requests(cached_tokens=20_000), CACHING)


@pytest.mark.parametrize(
    "known",
    [
        {"prompt_tokens": 20_000, "cached_tokens": 10_000},
        {"asked_prompt_tokens": 20_000},
        {"request_bytes": 80_000},
    ],
)
def test_an_abandoned_stream_is_billed_and_a_refused_request_is_not(known):
    (whole,) = requests(1, cached_tokens=5000)
    uncounted = replace(whole, prompt_tokens=None, cached_tokens=None, e2el_ms=None)
    left = replace(uncounted, status="gave_up", output_tokens=10, **known)
    refused = replace(uncounted, status="error", http_status=429, output_tokens=None)
    assert cost([whole, left, refused], CACHING) == pytest.approx((15_000 * 3.3 + 110 * 15) / 1e6)


def test_abandoned_streams_of_unknown_length_are_not_free():
    assert "did not count" in cost(
        [replace(each, status="gave_up") for each in requests(prompt_tokens=None)], PLAIN
    )


def test_a_long_prompt_raises_the_price_of_its_whole_request():
    tier = {"long_prompt_tokens": 200_000, "long_prompt_input_factor": 2, "long_prompt_output_factor": 1.5}
    records = [*requests(1, prompt_tokens=200_000), *requests(1, prompt_tokens=300_000)]
    assert cost(records, PLAIN | tier) == pytest.approx((200_000 * 3 + 300_000 * 6 + 100 * 15 * 2.5) / 1e6)
