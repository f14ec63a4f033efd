"""A reply's text, token by token, cut at its first stop string."""

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from llmbench.embedded.sequence import Sequence


def spell(tokenizer: Tokenizer, token: int) -> str:
    """A token's text within a sentence. Decoded alone, a SentencePiece token would lose its leading space."""
    before = tokenizer.encode("a", add_special_tokens=False).ids
    text: str = tokenizer.decode([*before, token], skip_special_tokens=False)
    return text.removeprefix(tokenizer.decode(before))


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, seq: Sequence) -> None:
        self._tokenizer = tokenizer
        self._params = seq.params
        self._held = ""
        # The prompt's end decides whether the first token starts with a space, unless it is half a character.
        context = seq.tokens[: seq.prompt_len][-4:].tolist()
        if tokenizer.decode(context).endswith("\ufffd"):
            context = []
        self._stream = DecodeStream(context, seq.params.skip_special_tokens)

    def add(self, token: int, may_stop: bool) -> str | None:
        """Take a token. Returns the stop string that it completes, if any."""
        old = len(self._held)
        self._held += self._decode(token)
        if not may_stop:
            return None
        found = [(self._held.find(stop, max(0, old - len(stop) + 1)), stop) for stop in self._params.stop]
        start, stop = min((match for match in found if match[0] >= 0), default=(len(self._held), None))
        self._held = self._held[:start]
        return stop

    def release(self, finished: bool) -> str:
        """The new text, less any ending that may yet turn out to begin a stop string."""
        text = self._held
        cut = len(text)
        if self._params.stop and not finished:
            starts = range(max(0, cut - max(map(len, self._params.stop))), cut)
            cut = next((i for i in starts if any(s.startswith(text[i:]) for s in self._params.stop)), cut)
        self._held = text[cut:]
        return text[:cut]

    def _decode(self, token: int) -> str:
        try:
            return self._stream.step(self._tokenizer, token) or ""
        except Exception:  # invalid bytes changed text that was already sent; tokenizers has no type for it
            self._stream = DecodeStream([], self._params.skip_special_tokens)
            return self._stream.step(self._tokenizer, token) or ""
