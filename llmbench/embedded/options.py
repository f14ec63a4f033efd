"""What the engine is started with."""

from dataclasses import dataclass, field


class StartupError(Exception):
    """The engine can't start as asked. The message names the cause and the way out."""


@dataclass(frozen=True)
class Options:
    model: str
    tokenizer: str | None = None
    device: str = "auto"
    dtype: str = "auto"
    max_model_len: int | None = None
    max_batch: int = 32
    memory_fraction: float = 0.8
    adapters: dict[str, str] = field(default_factory=dict)
    speculative_method: str | None = None
    speculative_tokens: int = 4
    speculative_model: str | None = None
    ngram_min: int = 2
    ngram_max: int = 4

    def __post_init__(self) -> None:
        for name in ("max_model_len", "max_batch", "speculative_tokens", "ngram_min", "ngram_max"):
            value = getattr(self, name)
            if value is not None and value < 1:
                raise StartupError(f"--{name.replace('_', '-')} must be at least 1, got {value}")
        if not 0 < self.memory_fraction <= 1:
            raise StartupError(f"--memory-fraction must be in (0, 1], got {self.memory_fraction}")
        if self.ngram_min > self.ngram_max:
            raise StartupError(f"--ngram-min ({self.ngram_min}) is above --ngram-max ({self.ngram_max})")
        method = self.speculative_method
        if method not in (None, "ngram", "draft", "eagle"):
            raise StartupError(
                f"the embedded engine speculates with ngram, draft or eagle, not {method}; "
                "eagle3 and mtp need an external engine such as vLLM or SGLang"
            )
        if method in ("draft", "eagle") and not self.speculative_model:
            raise StartupError(f"speculative method {method} needs --speculative-model")
        if method not in ("draft", "eagle") and self.speculative_model:
            raise StartupError("--speculative-model needs --speculative-method draft or eagle")
