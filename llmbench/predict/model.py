"""The model of a batching server: what a step costs, and the rules by which the scheduler fills it.

    step = step_s + context_s × the tokens that the decoding requests hold + running(decoding requests)

A step that computes prompt tokens takes longer by

    prefill_s + chunk_s × prompts + rider_s × decoding requests + attention_s × Σ(chunk × its depth) + prompt(tokens)

`running` and `prompt` are piecewise linear, because hardware is bound by memory in small steps and by arithmetic in
large ones. A step's length is linear in the costs, which is what makes them quick to fit.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Seconds = Annotated[float, Meta(ge=0, le=1e6)]
Count = Annotated[int, Meta(ge=1, le=10**12)]

RUNNING_BANDS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
PROMPT_BANDS = (0, 32, 128, 512, 2048)
SINGLE_COSTS = 7
RUNNING = slice(SINGLE_COSTS, SINGLE_COSTS + len(RUNNING_BANDS))
PROMPT = slice(RUNNING.stop, RUNNING.stop + len(PROMPT_BANDS))
OF_PROMPTS = np.isin(np.arange(PROMPT.stop), np.r_[0, 3:SINGLE_COSTS, PROMPT])
"""Which entries of a cost vector are paid for a prompt. The others are paid for decoding."""


class Costs(Struct, frozen=True, forbid_unknown_fields=True):
    delay_s: Seconds
    """What each request spends outside the steps: the network, the API server and the tokenizer."""
    step_s: Seconds
    context_s: Seconds
    prefill_s: Seconds
    chunk_s: Seconds
    rider_s: Seconds
    attention_s: Seconds
    running_s: Annotated[list[Seconds], Meta(min_length=len(RUNNING_BANDS), max_length=len(RUNNING_BANDS))]
    """What one more decoding request adds, from each of `RUNNING_BANDS` on."""
    prompt_token_s: Annotated[list[Seconds], Meta(min_length=len(PROMPT_BANDS), max_length=len(PROMPT_BANDS))]
    """What one more prompt token adds, from each of `PROMPT_BANDS` on."""

    @classmethod
    def of(cls, vector: Floats) -> "Costs":
        values = [float(f"{each:.5g}") for each in vector]
        return cls(*values[:SINGLE_COSTS], values[RUNNING], values[PROMPT])  # type: ignore[call-arg, arg-type]

    @property
    def vector(self) -> Floats:
        singles = [getattr(self, name) for name in self.__struct_fields__[:SINGLE_COSTS]]
        return np.array([*singles, *self.running_s, *self.prompt_token_s])

    def scaled(self, prompts: float, decoding: float) -> "Costs":
        return Costs.of(self.vector * np.where(OF_PROMPTS, prompts, decoding))

    def decode_step_s(self, running: int, context: float) -> float:
        """A step in which `running` requests decode, each with `context` tokens."""
        return (
            self.step_s + self.context_s * running * context + banded(RUNNING_BANDS, self.running_s)(running)
        )

    def prompt_s(self, tokens: float) -> float:
        """What a whole prompt adds to the step that computes it."""
        attention_s = self.attention_s * tokens**2 / 2
        return self.prefill_s + self.chunk_s + attention_s + banded(PROMPT_BANDS, self.prompt_token_s)(tokens)


class Rules(Struct, frozen=True, forbid_unknown_fields=True):
    """How the scheduler fills a step. A limit is None if no load has reached it."""

    requests: Count | None = None
    """The most requests that run at once."""
    budget: Count | None = None
    """The most tokens in one step. A longer prompt is computed in chunks."""
    kv: Count | None = None
    """The tokens that the KV cache holds."""
    reserves_kv: bool = False
    """A request waits until its whole answer fits. Otherwise the newest is preempted when the cache is full."""
    prefills_first: bool = False
    """Decoding stands still while there are prompts to compute."""
    plans_ahead: bool = False
    """The next step is planned while this one runs, so a new request misses it."""


class Model(Struct, frozen=True, forbid_unknown_fields=True):
    costs: Costs
    rules: Rules = Rules()

    def scaled(self, prompts: float, decoding: float) -> "Model":
        """The same server, with its prompts and its decoding taking so many times as long."""
        return Model(self.costs.scaled(prompts, decoding), self.rules)


def banded(bands: Sequence[int], slopes: Sequence[float]) -> Callable[[float], float]:
    """The piecewise linear function that is 0 up to the first band, and has each slope from its band on."""
    widths = (end - start for start, end in pairwise(bands))
    totals = [0.0, *accumulate(width * slope for width, slope in zip(widths, slopes, strict=False))]

    def at(count: float) -> float:
        band = bisect_right(bands, count) - 1
        return totals[band] + slopes[band] * (count - bands[band]) if band >= 0 else 0.0

    return at


LOG_COLUMNS = ("start_s", "end_s", "steps", "decoding", "contexts", "prompt_tokens", "chunks", "attention")
"""What a simulated server notes of each stretch of like steps. `contexts` is summed over the steps."""


def work_of(log: Floats) -> Floats:
    """How often each stretch of a log pays each cost. Times a cost vector, that gives the stretch's length."""
    steps, decoding, contexts, prompt_tokens, chunks, attention = log[:, 2:].T
    prefills = chunks > 0
    singles = [np.zeros(len(log)), steps, contexts, prefills, chunks, decoding * prefills, attention]
    running = _in_bands(decoding, RUNNING_BANDS) * steps[:, None]
    return np.column_stack([*singles, running, _in_bands(prompt_tokens, PROMPT_BANDS)])


def _in_bands(counts: Floats, bands: Sequence[int]) -> Floats:
    return np.asarray(np.clip(counts[:, None] - np.array(bands), 0, np.diff(bands, append=np.inf)))
