import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from scipy.stats import chisquare

from llmbench.embedded import fit_eagle
from llmbench.embedded.drafters import Drafter, ModelDrafter, NgramDrafter
from llmbench.embedded.eagle import EagleDrafter
from llmbench.embedded.options import StartupError
from llmbench.embedded.processors import NoRepeatNGram
from tests.embedded.support import (
    VOCAB_SIZE,
    acceptance,
    byte_tokenizer,
    outputs,
    prompt_of_each_group,
    random_prompts,
    reference_model,
    request,
    save_eagle_head,
    save_model,
    start_engine,
    variant,
)

METHODS = ("ngram", "draft", "eagle")
FITTED_PROMPTS = random_prompts(6, 11, 23)
SETTINGS = (
    {},
    {"adapter": "plain"},
    {"frequency_penalty": 0.6, "presence_penalty": -0.4, "repetition_penalty": 1.2},
    {"logit_bias": dict.fromkeys(range(20, VOCAB_SIZE), -100.0), "min_tokens": 9, "stop_token_ids": {3}},
    {"adapter": "everywhere", "frequency_penalty": 0.3, "logit_bias": {5: 6.0, 9: 6.0}},
    {"logit_bias": {5: 9.0, 9: 9.0}, "processors": (NoRepeatNGram({"no_repeat_ngram_size": 3}, None),)},
    {"temperature": 0.7, "top_p": 0.9, "seed": 1},
)


@pytest.fixture(scope="module")
def tiny_head(tmp_path_factory, tiny_engine):
    return save_eagle_head(tmp_path_factory.mktemp("head"), tiny_engine, FITTED_PROMPTS, 32, epochs=100)


@pytest.fixture(scope="module")
def engines(tiny_model, tiny_adapters, tiny_draft, tiny_head):
    sources = {"ngram": None, "draft": tiny_draft, "eagle": tiny_head}
    return {
        method: start_engine(
            tiny_model,
            adapters=tiny_adapters,
            speculative_method=method,
            speculative_model=source,
            ngram_min=1,
        )
        for method, source in sources.items()
    }


def mixed_batch():
    prompts = [byte_tokenizer().encode(text)[-280:] for text in prompt_of_each_group()] + FITTED_PROMPTS
    pairs = [(prompt, setting) for prompt in prompts for setting in SETTINGS]
    return [request(prompt, 24, **setting) for prompt, setting in pairs[::2]]


@pytest.fixture(scope="module")
def plain_outputs(tiny_engine):
    return outputs(tiny_engine, mixed_batch())


@pytest.mark.parametrize("method", METHODS)
def test_speculation_changes_no_token_in_a_batch_of_mixed_settings(engines, plain_outputs, method):
    batch = mixed_batch()
    updates = engines[method].generate(batch)
    accepted, drafted = acceptance(updates)
    assert [seq.output for seq in batch] == plain_outputs
    # Short of a reply's end, a step gives its accepted tokens and one of the model's own.
    assert {len(step.tokens) - step.accepted for steps in updates for step in steps[:-1]} == {1}
    assert 20 < accepted < drafted


@pytest.mark.parametrize("method", METHODS)
def test_sampled_output_keeps_the_targets_distribution(engines, tiny_model, method):
    """The joint distribution of the tokens at two drafted positions, against the exact one."""
    prompt, samples, temperature, penalty = FITTED_PROMPTS[0], 600, 2.0, 0.5
    # A bias leaves three tokens: those of the greedy reply, which the drafters tend to propose.
    allowed = torch.tensor(outputs(engines[method], [request(prompt, 3)])[0])
    prompt = [*allowed.tolist(), *prompt] if method == "ngram" else prompt
    paths = torch.cartesian_prod(*[torch.arange(3)] * 3)
    inputs = torch.cat((torch.tensor(prompt).expand(27, -1), allowed[paths[:, :2]]), 1)
    with torch.no_grad():
        logits = reference_model(tiny_model)(inputs).logits[:, -3:, allowed].double()
    chosen = torch.nn.functional.one_hot(paths)
    steps = ((logits - penalty * (chosen.cumsum(1) - chosen)) / temperature).softmax(-1)
    expected = (steps * chosen).sum(-1).prod(-1).view(3, 9).sum(0)

    engine = variant(engines[method], max_batch=samples, prefill_tokens=10**4)
    bias = dict.fromkeys(allowed.tolist(), 100.0)
    params = {"temperature": temperature, "frequency_penalty": penalty, "logit_bias": bias}
    batch = [request(prompt, 4, seed=seed, **params) for seed in range(samples)]
    accepted, drafted = acceptance(engine.generate(batch))
    rank = allowed.tolist().index
    counts = np.bincount([3 * rank(seq.output[1]) + rank(seq.output[2]) for seq in batch], minlength=9)
    assert chisquare(counts, expected.numpy() * samples).pvalue > 0.01
    assert 20 < accepted < drafted


def test_a_draft_model_equal_to_the_target_is_always_accepted(tiny_engine):
    engine = variant(tiny_engine, ModelDrafter(3, tiny_engine.model), prefill_tokens=16)
    updates = engine.generate([request(prompt, 19, ignore_eos=True) for prompt in random_prompts(1, 50)])
    assert [[len(step.tokens) for step in steps] for steps in updates] == [[1, 4, 4, 4, 4, 2]] * 2
    assert acceptance(updates) == (26, 26)


@pytest.mark.parametrize("method", ["draft", "eagle"])
def test_drafts_after_a_rejection_equal_drafts_from_a_fresh_cache(engines, method):
    def drafts(engine, seq):
        """The draft at each length that the sequence passes through."""
        found, propose = {}, engine.drafter.propose

        def spy(sequences):
            propose(sequences)
            found[seq.length] = seq.tokens[seq.length : seq.length + seq.drafted].tolist()

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(engine.drafter, "propose", spy)
            engine.generate([seq])
        return found

    seq = request(FITTED_PROMPTS[1], 36, ignore_eos=True, frequency_penalty=0.5)
    seen = {n: draft for n, draft in drafts(engines[method], seq).items() if len(draft) == 4}
    assert len(seen) > 10
    for length, draft in seen.items():
        prompt, forced = seq.tokens[: length - 1].tolist(), {int(seq.tokens[length - 1]): 100.0}
        fresh = request(prompt, 6, ignore_eos=True, logit_bias=forced)
        assert drafts(variant(engines[method], prefill_tokens=13), fresh)[length] == draft


def test_a_draft_model_with_a_shorter_context_stops_drafting_there(tmp_path, tiny_model, tiny_engine):
    draft = save_model(
        tmp_path, "gpt2", num_key_value_heads="omit", head_dim="omit", max_position_embeddings=16
    )
    engine = start_engine(tiny_model, speculative_method="draft", speculative_model=draft)
    prompts = random_prompts(4, 300)
    assert outputs(engine, [request(p, 30) for p in prompts]) == outputs(
        tiny_engine, [request(p, 30) for p in prompts]
    )


def test_a_stop_string_inside_an_accepted_draft_ends_the_reply_there(tiny_engine):
    letters = dict.fromkeys(range(64, 90), 100.0)

    def reply(drafter, **params):
        [updates] = variant(tiny_engine, drafter).generate([request([1], 20, logit_bias=letters, **params)])
        return "".join(step.text for step in updates), sum(len(step.tokens) for step in updates)

    class Oracle(Drafter):
        def propose(self, sequences):
            for seq in sequences:
                while self.room(seq):
                    seq.extend_draft(tokens[seq.length + seq.drafted - 1])

    [tokens] = outputs(tiny_engine, [request([1], 20, logit_bias=letters)])
    text, _ = reply(Drafter())
    assert reply(Oracle(8), stop=(text[2:5],)) == (text[:2], 5)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 2), min_size=2, max_size=25), st.integers(1, 3), st.integers(0, 3))
def test_ngram_continues_the_latest_match_of_the_longest_suffix(tokens, shortest, extra):
    matches = [
        (size, end)
        for size in range(shortest, shortest + extra + 1)
        for end in range(size, len(tokens))
        if tokens[end - size : end] == tokens[-size:]
    ]
    seq = request(tokens[:-1])
    seq.tokens[seq.length] = tokens[-1]
    seq.length += 1
    NgramDrafter(4, shortest, shortest + extra).propose([seq])
    expected = (tokens[max(matches)[1] :] * 4)[:4] if matches else []
    assert seq.tokens[seq.length : seq.length + seq.drafted].tolist() == expected


def test_a_head_in_the_older_published_layout_drafts_the_same(tmp_path, tiny_engine, tiny_head):
    tensors = load_file(Path(tiny_head, "model.safetensors"))
    assert not {"norm.weight", "layers.0.input_layernorm.weight"} & tensors.keys()
    tensors["embed_tokens.weight"] = tiny_engine.model.module.get_input_embeddings().weight
    tensors["fc.bias"] = torch.zeros(64)
    tensors["layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    shutil.copy(Path(tiny_head, "config.json"), tmp_path)
    old, new = (
        variant(tiny_engine, EagleDrafter(3, source, tiny_engine.model)).generate(
            [request(prompt, 32) for prompt in FITTED_PROMPTS]
        )
        for source in (str(tmp_path), tiny_head)
    )
    assert old == new
    assert acceptance(old)[0] > 20


def test_a_drafter_that_does_not_fit_the_target_is_refused(tmp_path, tiny_model, tiny_head):
    def refusal(method, source, target=tiny_model):
        with pytest.raises(StartupError) as caught:
            start_engine(target, speculative_method=method, speculative_model=str(source))
        return str(caught.value)

    wider = save_model(tmp_path / "wider", vocab_size=300)
    assert "vocabulary has 300 tokens" in refusal("draft", wider)
    assert "vocab_size is 258, not 300" in refusal("eagle", tiny_head, target=wider)
    shuffled = save_model(tmp_path / "shuffled")
    byte_tokenizer(reverse=True).save_pretrained(shuffled)
    assert "vocabulary differs" in refusal("draft", shuffled)
    assert "not a whole causal model" in refusal("draft", tiny_head)
    assert "not an EAGLE-1 head: it lacks fc.weight" in refusal("eagle", tiny_model)
    save_file({"d2t": torch.zeros(1)}, Path(shuffled, "model.safetensors"))
    assert "EAGLE-3" in refusal("eagle", shuffled)


def test_the_fitting_script_writes_a_head_and_never_overwrites_one(tmp_path, tiny_model):
    argv = ["--model", tiny_model, "--out", str(tmp_path), "--num-prompts=3", "--max-tokens=12", "--epochs=1"]
    fit_eagle.main(argv)
    assert json.loads((tmp_path / "config.json").read_text())["num_hidden_layers"] == 1
    engine = start_engine(tiny_model, speculative_method="eagle", speculative_model=str(tmp_path))
    assert acceptance(engine.generate([request([1], ignore_eos=True)]))[1] > 0
    with pytest.raises(SystemExit, match="is not empty"):
        fit_eagle.main(argv)
