from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

from llmbench.embedded.detokenizer import Detokenizer, spell
from tests.embedded.support import byte_tokenizer, request

BYTES = byte_tokenizer().backend_tokenizer


def stream(tokenizer, prompt, tokens, **params):
    detokenizer, pieces = Detokenizer(tokenizer, request(prompt, **params)), []
    for count, token in enumerate(tokens, 1):
        stopped = detokenizer.add(token, may_stop=True) is not None
        pieces.append(detokenizer.release(finished=stopped or count == len(tokens)))
        if stopped:
            break
    return pieces


def encode(text):
    return BYTES.encode(text, add_special_tokens=False).ids


@settings(derandomize=True, deadline=None, database=None)
@given(st.text("abé😀", max_size=30), st.lists(st.text("abé😀", min_size=1, max_size=4), max_size=3))
def test_the_stream_is_the_text_before_the_first_stop_string(text, stops):
    shortest = next((text[:n] for n in range(len(text) + 1) if any(s in text[:n] for s in stops)), text)
    expected = shortest[: min((shortest.find(s) for s in stops if s in shortest), default=None)]
    assert "".join(stream(BYTES, encode("é"), encode(text), stop=tuple(stops))) == expected


def test_text_is_held_back_only_while_it_may_begin_a_stop_string():
    assert stream(BYTES, [1], encode("xabxy"), stop=("abc",)) == ["x", "", "", "abx", "y"]


def test_a_prompt_that_ends_in_half_a_character_is_not_echoed():
    assert "".join(stream(BYTES, encode("aé")[:-1], encode("xy"))) == "xy"


def test_sentencepiece_keeps_its_first_space_and_survives_invalid_bytes():
    vocabulary = {"▁a": 0, "▁b": 1, "<0x41>": 2, "<0xFF>": 3, "▁": 4, "a": 5}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    assert stream(tokenizer, [0], [1, 0]) == [" b", " a"]
    assert "".join(stream(tokenizer, [0], [2, 3, 1, 0])).endswith("b a")
    tokenizer.normalizer = normalizers.Prepend("▁")
    assert spell(tokenizer, 1) == " b"
