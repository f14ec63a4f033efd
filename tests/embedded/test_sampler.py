import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from llmbench.embedded.sampler import SamplingState, adjust_logits, sample, token_weights
from tests.embedded.support import outputs, random_prompts, request

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
VOCAB_SIZE = 1000
token_ids = st.integers(0, 11)  # few, so that they repeat and overlap
penalties = st.just(0.0) | st.floats(-2, 2)
cases = st.fixed_dictionaries(
    {
        "prompt": st.lists(token_ids, min_size=1, max_size=12),
        "output": st.lists(token_ids, max_size=20),
        "frequency_penalty": penalties,
        "presence_penalty": penalties,
        "repetition_penalty": st.just(1.0) | st.floats(0.1, 3),
        "logit_bias": st.none()
        | st.dictionaries(token_ids, st.floats(-100, 100), min_size=1, max_size=4)
        | st.just(dict.fromkeys(range(5, 900), -100.0)),
    }
)


def row(prompt=(0,), output=(), max_tokens=32, **params):
    seq = request(list(prompt), max_tokens, **params)
    position = len(prompt) + len(output)
    seq.tokens[len(prompt) :] = 3  # as if drafted: tokens from `position` on must not count
    seq.tokens[len(prompt) : position] = output
    return SamplingState(seq, frozenset(), VOCAB_SIZE, torch.device("cpu")), position


def random_logits(rows, seed, spread=3.0):
    return torch.randn(rows, VOCAB_SIZE, generator=torch.Generator().manual_seed(seed)) * spread


def naive(logits, prompt, output, frequency_penalty, presence_penalty, repetition_penalty, logit_bias):
    for token, bias in (logit_bias or {}).items():
        logits[token] += bias
    for token in set(prompt + output):
        logits[token] *= 1 / repetition_penalty if logits[token] > 0 else repetition_penalty
    for token in set(output):
        logits[token] -= frequency_penalty * output.count(token) + presence_penalty
    return logits


@seeded
@given(st.lists(cases, min_size=1, max_size=4), st.integers(0, 1000))
def test_bias_and_penalties_agree_with_a_naive_reference_in_a_mixed_batch(batch, seed):
    logits = random_logits(len(batch), seed)
    expected = [naive(values, **case) for values, case in zip(logits.tolist(), batch, strict=True)]
    adjust_logits(logits, [row(**case) for case in batch])
    torch.testing.assert_close(logits, torch.tensor(expected), rtol=1e-5, atol=1e-4)


filters = st.fixed_dictionaries(
    {
        "temperature": st.sampled_from([0.1, 0.7, 1.0, 2.0]),
        "top_k": st.sampled_from([0, -1, 1, 7, 600, 10**12]),
        "top_p": st.sampled_from([1.0, 1e-9, 0.3, 0.9, 0.97]),
        "min_p": st.sampled_from([0.0, 0.05, 1.0]),
    }
)


@seeded
@given(st.lists(filters, min_size=1, max_size=4), st.integers(0, 1000), st.sampled_from([0.3, 3.0]))
def test_filters_agree_with_those_of_transformers_in_a_mixed_batch(batch, seed, spread):
    logits = random_logits(len(batch), seed, spread)
    weights = token_weights(logits - logits.amax(-1, keepdim=True), [row(**case) for case in batch])
    for scores, actual, case in zip(logits.split(1), weights, batch, strict=True):
        scores = MinPLogitsWarper(case["min_p"])(None, scores / case["temperature"])
        if case["top_k"] > 0:
            scores = TopKLogitsWarper(case["top_k"])(None, scores)
        expected = TopPLogitsWarper(case["top_p"])(None, scores).softmax(-1)[0]
        torch.testing.assert_close(actual / actual.sum(), expected, rtol=1e-4, atol=1e-6)


def test_draws_follow_the_distribution():
    draws = 4000
    state, _ = row(max_tokens=draws, temperature=2.0, top_k=6, seed=0)
    logits = random_logits(1, seed=0)
    tokens = sample(logits.repeat(draws, 1), [(state, position + 1) for position in range(draws)])
    best = logits[0].double().topk(6)
    counts = np.bincount(tokens, minlength=VOCAB_SIZE)[best.indices.numpy()]
    assert counts.sum() == draws
    assert chisquare(counts, (best.values / 2).softmax(0).numpy() * draws).pvalue > 0.01


@pytest.mark.parametrize(("seeds", "same"), [((7, 7), True), ((7, 8), False), ((None, None), False)])
def test_a_seed_fixes_the_reply_in_any_batch(tiny_engine, seeds, same):
    prompt, other = random_prompts(9, 20)
    alone, batched = (request(prompt, temperature=1, seed=seed, ignore_eos=True) for seed in seeds)
    outputs(tiny_engine, [alone])
    outputs(tiny_engine, [request(other, temperature=1, top_p=0.5), batched, request(other)])
    assert (alone.output == batched.output) is same
