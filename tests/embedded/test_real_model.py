"""The default model, in float32."""

import peft
import pytest
import torch

from llmbench.embedded.drafters import ModelDrafter, NgramDrafter
from llmbench.embedded.eagle import EagleDrafter
from llmbench.embedded.fit_eagle import builtin_prompts, encode_prompt
from tests.embedded.support import (
    REAL_MODEL,
    acceptance,
    outputs,
    prompt_of_each_group,
    reference_model,
    request,
    save_adapter,
    save_eagle_head,
    start_engine,
    variant,
)

FITTED_TEXTS = ("Why is the sky blue?", "Name three rivers.", "Write a poem about snow.")


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    return save_adapter(tmp_path_factory.mktemp("adapter"), REAL_MODEL, seed=0)


@pytest.fixture(scope="module")
def engine(adapter):
    return start_engine(REAL_MODEL, adapters={"a": adapter})


@pytest.fixture(scope="module")
def fitted_prompts(engine):
    return [encode_prompt(engine.tokenizer, text) for text in FITTED_TEXTS]


@pytest.fixture(scope="module")
def head(tmp_path_factory, engine, fitted_prompts):
    return save_eagle_head(tmp_path_factory.mktemp("head"), engine, fitted_prompts, 16, epochs=45)


@pytest.fixture(scope="module")
def reference(adapter):
    return peft.PeftModel.from_pretrained(reference_model(REAL_MODEL), adapter)


@torch.no_grad()
def greedy_choices(model, prompt, output):
    """The model's best token at each position of `output`. They equal `output` only if it is the greedy reply."""
    logits = model(torch.tensor([prompt + output[:-1]]), logits_to_keep=len(output)).logits
    return logits[0].argmax(-1).tolist()


def test_greedy_tokens_equal_those_of_transformers_alone_and_all_at_once(engine, reference):
    passage = engine.tokenizer.encode(" ".join(builtin_prompts(60, seed=0)))
    lengths = [*range(1, 17), 31, 70]  # the last needs two chunks
    prompts = [passage[7 * index : 7 * index + length] for index, length in enumerate(lengths)]
    prompts += [encode_prompt(engine.tokenizer, text) for text in FITTED_TEXTS[:2]]
    together = outputs(variant(engine, prefill_tokens=64), [request(prompt, 6) for prompt in prompts])
    assert (len(together), sum(map(len, together)) > 100) == (20, True)
    with reference.disable_adapter():
        assert [greedy_choices(reference, *pair) for pair in zip(prompts, together, strict=True)] == together
    assert [outputs(engine, [request(prompt, 6)])[0] for prompt in prompts[::9]] == together[::9]


def test_probabilities_equal_those_of_transformers(engine, reference, fitted_prompts):
    seq = request(fitted_prompts[0], 6, top_logprobs=10)
    found = [each for update in engine.generate([seq])[0] for each in update.logprobs]
    with torch.no_grad(), reference.disable_adapter():
        logits = reference(torch.tensor([fitted_prompts[0] + seq.output[:-1]]), logits_to_keep=6).logits
    for position, expected in zip(found, logits[0].log_softmax(-1), strict=True):
        top = expected.topk(10)
        assert dict(position.top) == pytest.approx(
            dict(zip(top.indices.tolist(), top.values.tolist(), strict=True)), abs=1e-3
        )


def test_an_adapter_beside_the_base_model_equals_peft(engine, reference, fitted_prompts):
    prompt = fitted_prompts[2]
    base, adapted = outputs(engine, [request(prompt, 8), request(prompt, 8, "a")])
    assert base != adapted == greedy_choices(reference, prompt, adapted)


def test_a_head_fitted_to_a_few_prompts_is_accepted_on_them(engine, head, fitted_prompts):
    eagle = variant(engine, EagleDrafter(3, head, engine.model), prefill_tokens=24)
    accepted, drafted = acceptance(eagle.generate([request(prompt, 16) for prompt in fitted_prompts]))
    assert drafted > 25
    assert accepted / drafted > 0.8


def test_each_method_is_lossless_on_every_group_with_an_adapter_penalties_and_a_bias(engine, head):
    prompts = [engine.tokenizer.encode(text)[-20:] for text in prompt_of_each_group()]
    changed = {"adapter": "a", "frequency_penalty": 0.5, "repetition_penalty": 1.1, "logit_bias": {260: -100}}

    def batch():
        return [request(p, 8, **(changed if index % 2 else {})) for index, p in enumerate(prompts)]

    expected = outputs(engine, batch())
    for drafter in (
        NgramDrafter(2, 1, 4),
        ModelDrafter(2, engine.model),
        EagleDrafter(2, head, engine.model),
    ):
        sequences = batch()
        accepted, drafted = acceptance(variant(engine, drafter).generate(sequences))
        assert [seq.output for seq in sequences] == expected
        assert accepted < drafted
