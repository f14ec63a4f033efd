"""What a reply leaves for comparing answers: token probabilities, samples of vectors, and a ranking."""

import base64
import json
import math

import numpy as np
import pytest

from llmbench.endpoints import ENDPOINTS
from llmbench.endpoints.logprobs import read_positions
from tests.scripted import DONE, event

HALF, QUARTER = math.log(0.5), math.log(0.25)
TOP = {"Hi": HALF, "<|im_end|>": QUARTER, "\ufffd": QUARTER, "never": None}
CHAT = {"content": [{"token": "Hi", "top_logprobs": [{"token": t, "logprob": p} for t, p in TOP.items()]}]}
COMPLETIONS = {"tokens": ["Hi"], "token_logprobs": [HALF], "top_logprobs": [TOP]}


@pytest.mark.parametrize("logprobs", [CHAT, COMPLETIONS])
def test_both_shapes_are_read_whole_and_streamed(logprobs):
    choices = [{"logprobs": logprobs}]
    [whole] = read_positions(json.dumps({"choices": choices}, indent=1).encode())
    assert (whole.token, whole.top) == ("Hi", {"Hi": 0.5, "": 0.5})
    assert read_positions(event(choices=choices) * 2 + event(choices=[]) + DONE) == [whole, whole]


@pytest.mark.parametrize("logprobs", [None, {"content": [{"token": "a", "top_logprobs": []}]}, "text"])
def test_a_reply_without_the_likeliest_tokens_has_no_positions(logprobs):
    assert read_positions(json.dumps({"choices": [{"logprobs": logprobs}]}).encode()) is None


def test_a_vector_gives_the_same_sample_as_numbers_and_as_base64():
    vectors = np.random.default_rng(0).normal(size=(3, 384)).astype("<f4")

    def sample(encode):
        data = [{"index": index, "embedding": encode(vectors[index])} for index in (1, 2, 0)]
        return ENDPOINTS["embeddings"].decode(json.dumps({"data": data}).encode()).vectors

    expected = [vectors[index, ::6].astype("<f2").tobytes() for index in (0, 2)]
    assert sample(np.ndarray.tolist) == sample(lambda each: base64.b64encode(each).decode()) == expected


def test_a_ranking_follows_the_scores_and_not_the_order_of_the_reply():
    results = [{"index": index, "relevance_score": score} for index, score in [(2, -1), (0, 0), (1, 3)]]
    assert ENDPOINTS["rerank"].decode(json.dumps({"results": results}).encode()).ranking == [1, 0, 2]
