"""One request as the engine sees it: its settings, its tokens, and what each step reports."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int64]
Processor = Callable[[Tokens, Tokens, Any], None]  # prompt, output, and a row of logits to change in place


@dataclass(frozen=True)
class SamplingParams:
    max_tokens: int
    min_tokens: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[Tokens, NDArray[np.float32]] | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    processors: tuple[Processor, ...] = ()
    top_logprobs: int | None = None
    """How many of the likeliest tokens to report at each position. None reports no probabilities at all."""


@dataclass(frozen=True)
class Logprobs:
    """The model's own log probabilities at one position, before any bias, penalty or temperature."""

    chosen: float
    top: list[tuple[int, float]]


@dataclass
class Update:
    """What one step did for one sequence."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    """One for each token, if the request asked for them."""
    text: str = ""
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    drafted: int = 0
    accepted: int = 0
    error: str | None = None


class Sequence:
    def __init__(self, prompt: list[int], params: SamplingParams, adapter: str | None = None) -> None:
        self.params = params
        self.adapter = adapter
        self.prompt_len = len(prompt)
        self.max_len = len(prompt) + params.max_tokens
        self.tokens: Tokens = np.empty(self.max_len, np.int64)  # prompt, output, then the current draft
        self.tokens[: len(prompt)] = prompt
        self.length = len(prompt)  # tokens that are settled
        self.drafted = 0  # tokens after those that await verification
        self.computed = 0  # positions whose keys and values are cached
        self.cancelled = False  # set from the HTTP thread

    @property
    def decoding(self) -> bool:
        return self.length > self.prompt_len

    @property
    def output(self) -> list[int]:
        return list(self.tokens[self.prompt_len : self.length].tolist())

    def extend_draft(self, token: int) -> None:
        self.tokens[self.length + self.drafted] = token
        self.drafted += 1
