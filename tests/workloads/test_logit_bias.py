import pytest

from llmbench.config.sampling import SamplingConfig
from llmbench.core.errors import UserError
from llmbench.workloads.fitting import resolve_logit_bias


def test_the_random_preset_is_seeded_and_spares_special_tokens(tokenizer):
    sampling = SamplingConfig(random_bias_count=40_000)
    bias = resolve_logit_bias(sampling, tokenizer, 0)
    assert (len(bias), set(bias.values())) == (40_000, {-100})
    assert tokenizer.special_ids.isdisjoint(bias)
    assert set(tokenizer.encode("<|im_start|><|im_end|><|endoftext|>")) <= tokenizer.special_ids
    assert bias == resolve_logit_bias(sampling, tokenizer, 0) != resolve_logit_bias(sampling, tokenizer, 1)


def test_inline_entries_win_over_the_file_and_the_file_over_the_preset(tokenizer, write):
    path = write('\ufeff{"300": 1, "301": 2}', "bias.json")
    every = len(tokenizer.ordinary_ids)
    sampling = SamplingConfig(random_bias_count=every, logit_bias_file=path, logit_bias={"301": 3})
    bias = resolve_logit_bias(sampling, tokenizer, 0)
    assert [bias[token] for token in (299, 300, 301)] == [-100, 1, 3]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"49152": 1}', "0 to 49151"),
        ('{"5": 101}', r"\[-100, 100\]"),
        ('{"the": 1}', "no id"),
        ("[1]", "JSON"),
    ],
)
def test_a_bad_file_names_its_key(tokenizer, write, content, message):
    with pytest.raises(UserError, match=rf"sampling\.logit_bias_file.*{message}"):
        resolve_logit_bias(SamplingConfig(logit_bias_file=write(content, "bias.json")), tokenizer, 0)


def test_only_the_preset_needs_a_vocabulary(tokenizer):
    assert resolve_logit_bias(SamplingConfig(logit_bias={10**6: 5}), None, 0) == {10**6: 5}
    with pytest.raises(UserError, match=r"engine\.tokenizer"):
        resolve_logit_bias(SamplingConfig(random_bias_count=1), None, 0)
    with pytest.raises(UserError, match="at most 49135"):
        resolve_logit_bias(SamplingConfig(random_bias_count=50_000), tokenizer, 0)
