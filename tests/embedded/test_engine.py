import pytest

from llmbench.embedded.processors import NoRepeatNGram
from tests.embedded.faulty_processor import FailAfter
from tests.embedded.support import EOS, VOCAB_SIZE, outputs, random_prompts, request, variant


def drain(engine):
    """The last update of each sequence."""
    last = {}
    while engine.busy:
        last |= engine.step()
    return last


def test_a_running_request_gets_a_token_in_every_step_of_anothers_prefill(tiny_engine):
    engine = variant(tiny_engine, prefill_tokens=10)
    short, long = (request(prompt, ignore_eos=True) for prompt in random_prompts(3, 45))
    engine.add(short)
    engine.step()
    engine.add(long)
    assert [[seq for seq, _ in engine.step()] for _ in range(5)] == [[short]] * 4 + [[short, long]]


@pytest.mark.parametrize("limit", [{"max_batch": 2}, {"cache_tokens": 59}])
def test_requests_past_the_batch_or_the_cache_wait_their_turn(tiny_engine, limit):
    engine = variant(tiny_engine, **limit)
    sequences = [request(prompt, 10, ignore_eos=True) for prompt in random_prompts(*[10] * 5)]
    for seq in sequences:
        engine.add(seq)
    engine.step()
    assert engine.scheduler.running == sequences[:2]
    assert [update.finish_reason for update in drain(engine).values()] == ["length"] * 5


def test_the_cache_grows_with_use_and_keeps_its_contents(tiny_engine):
    cache = tiny_engine.model.layout.new_cache(8192)
    assert cache.data.numel() == 0
    cache.grow_to(10)
    cache.data[:, :, :, :10] = 7
    cache.grow_to(100)
    assert 100 <= cache.data.shape[3] <= 200
    assert (cache.data[:, :, :, :10] == 7).all()


def test_cancelling_frees_a_slot_and_a_place_in_the_queue(tiny_engine):
    engine = variant(tiny_engine, max_batch=1)
    first, second, third = (request(prompt, ignore_eos=True) for prompt in random_prompts(4, 4, 4))
    for seq in (first, second, third):
        engine.add(seq)
    engine.step()
    first.cancelled = second.cancelled = True
    assert list(drain(engine)) == [third]


def test_the_end_token_stops_a_reply_unless_ignored_or_too_early(tiny_engine):
    settings = ({}, {"ignore_eos": True}, {"min_tokens": 3})
    plain, ignored, delayed = outputs(
        tiny_engine, [request([1], 6, logit_bias={EOS: 100}, **s) for s in settings]
    )
    assert plain == [EOS]
    assert ignored == [EOS] * 6
    assert delayed.index(EOS) == 3


def test_a_failing_request_harms_no_other_in_its_batch(tiny_engine):
    engine = variant(tiny_engine)
    healthy = request([1, 2], 300, ignore_eos=True)
    crashing = request([1, 2], processors=(FailAfter({"fail_after": 3}, None),))
    never_repeat = (NoRepeatNGram({"no_repeat_ngram_size": 1}, None),)
    exhausted = request([1, 2], 300, ignore_eos=True, temperature=1, processors=never_repeat)
    for seq in (crashing, healthy, exhausted):
        engine.add(seq)
    last = drain(engine)
    assert "FailAfter failed: KeyError('on purpose')" in last[crashing].error
    assert "all were banned" in last[exhausted].error
    assert len(exhausted.output) == VOCAB_SIZE
    assert [healthy.output] == outputs(engine, [request([1, 2], 300, ignore_eos=True)])


def test_the_queue_outlives_a_step_that_fails(tiny_engine):
    engine = variant(tiny_engine, max_batch=1)
    broken, healthy = request([VOCAB_SIZE]), request([1], ignore_eos=True)
    engine.add(broken)
    engine.add(healthy)
    last = drain(engine)
    assert "the engine failed" in last[broken].error
    assert last[healthy].finish_reason == "length"
