"""The `answers` section: whether variants should give the same answers, and how answers are scored."""

from dataclasses import dataclass
from typing import Annotated, Any

from llmbench.config.rules import Between, OneOf, Positive, Section, suggest
from llmbench.core.errors import UserError

SCORERS = ("auto", "exact", "contains", "number", "choice")


@dataclass
class AnswersConfig(Section):
    section = "answers"

    expect: Annotated[str, OneOf(["auto", "same", "different"])] = "auto"
    """With `same`, a variant whose answers changed is no improvement, and fails a gate. `auto` is `different` for
    variants that differ in sampling, adapters or workload, and otherwise `same`."""
    margin_pct: Annotated[float, Positive(100)] = 5.0
    """The largest change that still counts as the same answers, beyond the baseline's difference from itself. It is
    a percentage of token probability, or of the answers where those are compared."""
    time_share: Annotated[float, Between(0, 0.9)] = 0.2
    """The share of a paired sweep's time that it may spend on short questions between its timed blocks, whose token
    probabilities it compares. With 0 it asks none."""
    scorer: Any = "auto"
    """How an answer is scored against its reference: `exact`, `contains`, `number`, `choice`, or a function of your
    own as `{_target_: module.function}`. `auto` chooses by the form of each reference."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.scorer, str) and "." in self.scorer:
            self.scorer = {"_target_": self.scorer}
        is_function = isinstance(self.scorer, dict) and isinstance(self.scorer.get("_target_"), str)
        if not is_function and self.scorer not in SCORERS:
            raise UserError(
                f"answers.scorer cannot be {self.scorer!r}.{suggest(str(self.scorer), SCORERS)} Valid: "
                f"{', '.join(SCORERS)}, or your own function as {{_target_:module.function}}"
            )
