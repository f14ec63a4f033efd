"""Custom logits processors: the interface, loading by import path, and an example."""

import pkgutil
from collections.abc import Mapping
from typing import Any, ClassVar, Protocol

import torch
from numpy.lib.stride_tricks import sliding_window_view

from llmbench.embedded.checkpoints import loading
from llmbench.embedded.options import StartupError
from llmbench.embedded.sequence import Tokens


class LogitsProcessor(Protocol):
    """Built for each request whose `vllm_xargs` has one of `arguments`."""

    arguments: ClassVar[tuple[str, ...]]

    def __init__(self, xargs: Mapping[str, Any], tokenizer: Any) -> None:
        """Raise ValueError to refuse the request."""

    def __call__(self, prompt: Tokens, output: Tokens, logits: torch.Tensor) -> None:
        """Change the next token's logits in place.

        Keep no state between calls: under speculation, `output` may end in tokens that are then rejected.
        """


class NoRepeatNGram:
    """Never complete a run of `no_repeat_ngram_size` tokens that the output already has. It breaks loops."""

    arguments: ClassVar[tuple[str, ...]] = ("no_repeat_ngram_size",)

    def __init__(self, xargs: Mapping[str, Any], tokenizer: Any) -> None:
        self._size = xargs["no_repeat_ngram_size"]
        if type(self._size) is not int or self._size < 1:
            raise ValueError(f"no_repeat_ngram_size must be a positive integer, got {self._size!r}")

    def __call__(self, prompt: Tokens, output: Tokens, logits: torch.Tensor) -> None:
        if len(output) >= self._size:
            ngrams = sliding_window_view(output, self._size)
            begun = (ngrams[:, :-1] == output[len(ngrams) :]).all(axis=1)
            logits[ngrams[begun, -1].tolist()] = -torch.inf


def import_processor(path: str) -> type[LogitsProcessor]:
    with loading(f"logits processor {path}"):
        processor: type[LogitsProcessor] = pkgutil.resolve_name(path)
        if not callable(processor) or not isinstance(getattr(processor, "arguments", None), tuple | list):
            raise StartupError("it must be a class with `arguments`, a tuple of the vllm_xargs that it takes")
    return processor
