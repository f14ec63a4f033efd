"""The KV cache, and attention over a ragged batch: the new tokens of many sequences, packed into one row."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

RAGGED_ATTENTION = "llmbench_ragged"


class KVCache:
    """One sequence's keys and values, as [layer, key or value, head, position, channel].

    It has no length of its own: writing at an earlier position is how rejected drafts are rolled back.
    """

    def __init__(self, empty: Tensor, max_tokens: int) -> None:
        self.data = empty
        self._max_tokens = max_tokens

    def grow_to(self, tokens: int) -> None:
        old = self.data
        layers, _, heads, size, channels = old.shape
        if tokens > size:
            self.data = old.new_empty(layers, 2, heads, min(2 * tokens, self._max_tokens), channels)
            self.data[:, :, :, :size] = old


@dataclass(slots=True)
class Span:
    """Positions [start, stop) of one sequence, computed in this pass."""

    cache: KVCache
    start: int
    stop: int
    adapter: str | None = None


class RaggedBatch:
    """One pass's views into the caches, sliced once for all layers."""

    def __init__(self, spans: list[Span]) -> None:
        for span in spans:
            span.cache.grow_to(span.stop)
        self._spans = spans
        self._counts = [span.stop - span.start for span in spans]
        self._slots = [span.cache.data[:, :, :, span.start : span.stop].unbind() for span in spans]
        self._keys = [span.cache.data[:, :1, :, : span.stop].unbind() for span in spans]
        self._values = [span.cache.data[:, 1:, :, : span.stop].unbind() for span in spans]
        self._masks: dict[int | None, list[Tensor | None]] = {}
        positions = torch.cat([torch.arange(span.start, span.stop) for span in spans])
        self.positions = positions[None].to(spans[0].cache.data.device)

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        """Cache the keys and values, and attend: [1, head, token, channel] to [1, token, head, channel]."""
        _, heads, tokens, channels = query.shape
        kv_heads = key.shape[1]
        group = heads // kv_heads
        if window not in self._masks:
            self._masks[window] = [_causal_mask(span, group, window) for span in self._spans]
        # Query heads that share a KV head become extra rows, so the cache is read once and never copied.
        folded = query.reshape(kv_heads, group, tokens, channels).transpose(1, 2)
        queries = folded.reshape(1, kv_heads, -1, channels).contiguous()
        outputs = []
        for rows, entry, slots, keys, values, mask in zip(
            queries.split_with_sizes([count * group for count in self._counts], 2),
            torch.cat((key, value)).split_with_sizes(self._counts, 2),
            self._slots,
            self._keys,
            self._values,
            self._masks[window],
            strict=True,
        ):
            slots[layer].copy_(entry)
            outputs.append(scaled_dot_product_attention(rows, keys[layer], values[layer], mask, scale=scale))
        joined = torch.cat(outputs, 2).reshape(kv_heads, tokens, group, channels)
        return joined.transpose(0, 1).reshape(1, tokens, heads, channels)


def _causal_mask(span: Span, group: int, window: int | None) -> Tensor | None:
    window = window or span.stop
    if span.stop - span.start == 1 and span.stop <= window:
        return None
    data = span.cache.data
    positions = torch.arange(span.stop, device=data.device)
    distance = positions[span.start :, None] - positions
    mask = data.new_zeros(distance.shape).masked_fill_((distance < 0) | (distance >= window), -torch.inf)
    return mask.repeat_interleave(group, 0)


def _ragged_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    ragged_batch: RaggedBatch,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    return ragged_batch.attend(module.layer_idx, query, key, value, scaling, sliding_window), None


AttentionInterface.register(RAGGED_ATTENTION, _ragged_attention)
