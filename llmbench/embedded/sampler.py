"""From logits to tokens, with each request's own settings, in vLLM's order.

The order is bias, repetition, frequency and presence, custom processors, temperature, min-p, top-k, top-p.
A row's token depends only on its logits and the tokens before it. So every drafted position is sampled as if
it had been reached one token at a time, and a rejected draft leaves nothing to undo.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llmbench.embedded.sequence import Logprobs, Sequence, Tokens

FAILED = -1  # in place of a token; SamplingState.error says why
_LOWEST_TEMPERATURE = 1e-5  # below it, greedy
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity
_LIKELY_NUCLEUS = 512  # tokens to rank before resorting to a sort of the whole vocabulary


def prepare_bias(
    ids: Tokens, values: NDArray[np.float32], vocab_size: int, device: torch.device
) -> Callable[[Tensor], Tensor]:
    """A function that biases a row of logits in one operation: a scatter, or a dense add if large."""
    index, amounts = torch.from_numpy(ids).to(device), torch.from_numpy(values).to(device)
    if len(ids) * 100 < vocab_size:
        return lambda row: row.index_add_(0, index, amounts)
    dense = torch.zeros(vocab_size, device=device).index_add_(0, index, amounts)
    return lambda row: row.add_(dense)


class SamplingState:
    """What is built once for a request."""

    def __init__(self, seq: Sequence, eos_ids: frozenset[int], vocab_size: int, device: torch.device) -> None:
        self.seq, self.params = seq, seq.params
        bias = seq.params.logit_bias
        self.add_bias = prepare_bias(*bias, vocab_size, device) if bias else None
        self.stop_ids = sorted(eos_ids | seq.params.stop_token_ids)
        # One draw per position, so a seed gives the same reply in any batch, with or without speculation.
        self.draws = np.random.default_rng(seq.params.seed).random(seq.params.max_tokens)
        self.error = "the logits left no token to choose: all were banned, or one was infinite or NaN"


Row = tuple[SamplingState, int]  # a request, and the position of the token to choose


def sample(logits: Tensor, rows: list[Row]) -> list[int]:
    """One token for each row. Changes `logits`."""
    adjust_logits(logits, rows)
    peaks, tokens = logits.max(-1)
    usable = peaks.isfinite().tolist()
    drawn = [i for i, (s, _) in enumerate(rows) if usable[i] and s.params.temperature >= _LOWEST_TEMPERATURE]
    if drawn:
        tokens[drawn] = _draw(logits[drawn] - peaks[drawn, None], [rows[i] for i in drawn])
    return [token if ok else FAILED for token, ok in zip(tokens.tolist(), usable, strict=True)]


def sample_with_logprobs(logits: Tensor, rows: list[Row]) -> list[tuple[int, Logprobs | None]]:
    """Like `sample`, with the log probabilities of the rows that ask for them."""
    raw = {
        index: logits[index].log_softmax(-1)
        for index, (state, _) in enumerate(rows)
        if state.params.top_logprobs is not None
    }
    tokens = sample(logits, rows)
    found = {}
    for index, row in raw.items():
        top = row.clamp_(min=_LOWEST_LOGPROB).topk(min(rows[index][0].params.top_logprobs or 0, len(row)))
        ranked = list(zip(top.indices.tolist(), top.values.tolist(), strict=True))
        found[index] = Logprobs(float(row[tokens[index]]), ranked)
    return [(token, found.get(index)) for index, token in enumerate(tokens)]


def adjust_logits(logits: Tensor, rows: list[Row]) -> None:
    for index, (state, _) in enumerate(rows):
        if state.add_bias:
            state.add_bias(logits[index])
    _penalise_repetition(logits, rows)
    _penalise_frequency_and_presence(logits, rows)
    for index, (state, position) in enumerate(rows):
        seq = state.seq
        if position - seq.prompt_len < state.params.min_tokens:
            logits[index, state.stop_ids] = -torch.inf
        for processor in state.params.processors:
            history = seq.tokens[:position]
            history.flags.writeable = False
            try:
                processor(history[: seq.prompt_len], history[seq.prompt_len :], logits[index])
            except Exception as error:  # a user's code must fail only its own request
                state.error = f"logits processor {type(processor).__name__} failed: {error!r}"
                logits[index] = torch.nan


def _penalise_repetition(logits: Tensor, rows: list[Row]) -> None:
    """Divide the positive logits of tokens in the prompt or output by the penalty; multiply the negative."""
    vocab_size = logits.shape[1]
    seen = [
        state.seq.tokens[:position] + index * vocab_size
        for index, (state, position) in enumerate(rows)
        if state.params.repetition_penalty != 1
    ]
    if seen:
        cells = torch.from_numpy(np.concatenate(seen)).to(logits.device)
        penalty = logits.new_tensor([state.params.repetition_penalty for state, _ in rows])[
            cells // vocab_size
        ]
        values = logits.take(cells)
        logits.put_(cells, torch.where(values > 0, values / penalty, values * penalty))


def _penalise_frequency_and_presence(logits: Tensor, rows: list[Row]) -> None:
    """Subtract frequency × count + presence from each token in the output. The prompt doesn't count."""
    vocab_size = logits.shape[1]
    seen = [
        state.seq.tokens[state.seq.prompt_len : position] + index * vocab_size
        for index, (state, position) in enumerate(rows)
        if state.params.frequency_penalty or state.params.presence_penalty
    ]
    if seen:
        cells, counts = np.unique(np.concatenate(seen), return_counts=True)
        settings = np.array([(s.params.frequency_penalty, s.params.presence_penalty) for s, _ in rows])
        frequency, presence = settings[cells // vocab_size].T
        amounts = logits.new_tensor(-(frequency * counts + presence))
        logits.put_(torch.from_numpy(cells).to(logits.device), amounts, accumulate=True)


def _draw(logits: Tensor, rows: list[Row]) -> Tensor:
    cumulative = token_weights(logits, rows).cumsum(-1, dtype=torch.float64)
    draws = cumulative.new_tensor([[s.draws[position - s.seq.prompt_len]] for s, position in rows])
    return torch.searchsorted(cumulative, draws * cumulative[:, -1:], right=True)[:, 0]


def token_weights(logits: Tensor, rows: list[Row]) -> Tensor:
    """Unnormalised probabilities after temperature and the filters, from logits whose maximum is 0."""
    vocab_size = logits.shape[1]
    params = [state.params for state, _ in rows]

    def column(values: list[Any]) -> Tensor:
        return torch.tensor(values, device=logits.device)[:, None]

    weights = (logits / column([p.temperature for p in params])).exp_()
    if any(p.min_p for p in params):
        weights.masked_fill_(weights < column([p.min_p for p in params]), 0)
    top_k = [p.top_k if 0 < p.top_k < vocab_size else 0 for p in params]
    if any(top_k):
        kth = weights.topk(max(top_k)).values.gather(1, column([max(k - 1, 0) for k in top_k]))
        weights.masked_fill_(weights < kth * column([k > 0 for k in top_k]), 0)
    if any(p.top_p < 1 for p in params):
        mass = weights.sum(-1, keepdim=True) * column([p.top_p if p.top_p < 1 else 0.0 for p in params])
        for count in (min(_LIKELY_NUCLEUS, vocab_size), vocab_size):
            ranked = weights.topk(count).values
            last = torch.searchsorted(ranked.cumsum(-1), mass)
            if last.max() < count:
                break
        lowest = ranked.gather(1, last.clamp(max=count - 1))
        weights.masked_fill_(weights < lowest * column([p.top_p < 1 for p in params]), 0)
    return weights
