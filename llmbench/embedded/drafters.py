"""Drafters guess the next tokens for speculative decoding. Each is greedy, and the engine verifies its guess."""

from itertools import accumulate

import numpy as np
from torch import Tensor

from llmbench.embedded.attention import KVCache, Span
from llmbench.embedded.model import Model
from llmbench.embedded.sequence import Sequence, Tokens


class Drafter:
    """Drafts nothing, which is plain decoding."""

    cache_bytes_per_token = 0

    def __init__(self, num_tokens: int = 0) -> None:
        self.num_tokens = num_tokens

    def propose(self, sequences: list[Sequence]) -> None:
        """Before a step: extend the draft of each running sequence, by at most its `room`."""

    def observe(self, seq: Sequence, hidden: Tensor) -> None:
        """After a step: the target's hidden states at the positions that it settled."""

    def release(self, seq: Sequence) -> None:
        """Forget a sequence that has ended."""

    def room(self, seq: Sequence) -> int:
        """How many more tokens to draft. The target adds one of its own, and all must fit the reply."""
        return min(self.num_tokens, seq.max_len - seq.length - 1) - seq.drafted if seq.decoding else 0


class NgramDrafter(Drafter):
    """Prompt lookup: drafts the tokens that followed the text's current ending the last time it occurred."""

    def __init__(self, num_tokens: int, shortest: int, longest: int) -> None:
        super().__init__(num_tokens)
        self._shortest, self._longest = shortest, longest

    def propose(self, sequences: list[Sequence]) -> None:
        for seq in sequences:
            if (room := self.room(seq)) and (source := self._continuation(seq.tokens[: seq.length])):
                for offset in range(room):  # may run on into the draft itself, and so continue a cycle
                    seq.extend_draft(seq.tokens[source + offset])

    def _continuation(self, tokens: Tokens) -> int | None:
        """The position after the latest earlier occurrence of the longest suffix that has one."""
        best = None
        ends = np.arange(1, len(tokens))
        for size in range(1, min(self._longest, len(tokens)) + 1):
            ends = ends[ends >= size]
            ends = ends[tokens[ends - size] == tokens[-size]]
            if not len(ends):
                break
            if size >= self._shortest:
                best = int(ends[-1])
        return best


class ModelDrafter(Drafter):
    """A smaller model with the same vocabulary."""

    def __init__(self, num_tokens: int, model: Model) -> None:
        super().__init__(num_tokens)
        self._model = model
        self.cache_bytes_per_token = model.layout.bytes_per_token
        self._caches: dict[Sequence, KVCache] = {}
        self._computed: dict[Sequence, int] = {}

    def propose(self, sequences: list[Sequence]) -> None:
        context = self._model.config.max_position_embeddings
        active = []
        for seq in sequences:
            if seq not in self._caches:
                self._caches[seq] = self._model.layout.new_cache(seq.max_len)
            # Roll back to what the target accepted. A prompt is followed chunk by chunk.
            self._computed[seq] = min(self._computed.get(seq, 0), seq.computed)
            has_work = self.room(seq) if seq.decoding else self._computed[seq] < seq.computed
            if has_work and seq.length + self.num_tokens <= context:
                active.append(seq)
        while active:
            for seq, token in zip(active, self._advance(active), strict=True):
                if self.room(seq):
                    seq.extend_draft(token)
            active = [seq for seq in active if self.room(seq)]

    def release(self, seq: Sequence) -> None:
        self._caches.pop(seq, None)
        self._computed.pop(seq, None)

    def _advance(self, sequences: list[Sequence]) -> list[int]:
        tokens, spans = [], []
        for seq in sequences:
            start, stop = self._computed[seq], seq.length + seq.drafted if seq.decoding else seq.computed
            tokens += seq.tokens[start:stop].tolist()
            spans.append(Span(self._caches[seq], start, stop))
            self._computed[seq] = stop
        logits, _ = self._model.forward(tokens, spans, last_rows(spans))
        return logits.argmax(-1).tolist()


def last_rows(spans: list[Span]) -> list[int]:
    return [end - 1 for end in accumulate(span.stop - span.start for span in spans)]
