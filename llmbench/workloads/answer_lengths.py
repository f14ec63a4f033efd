"""Sets each turn's output length from its recorded answer, for `workload.output_len=answers`."""

from functools import cache

from msgspec.structs import replace

from llmbench.config.workload import MAX_OUTPUT_TOKENS
from llmbench.core.errors import UserError
from llmbench.core.plan import Lane, Plan, Recorded, Turn
from llmbench.workloads.tokenizer import Tokenizer


def needs_answer_lengths(lane: Plan | Lane) -> bool:
    return any(turn.recorded and turn.recorded.text for turn in lane.turns())


def size_from_answers(lane: Lane, tokenizer: Tokenizer | None) -> Lane:
    """The reader leaves an answer in `Turn.recorded.text`, because only the model's tokenizer can count it."""
    if not needs_answer_lengths(lane):
        return lane
    if tokenizer is None:
        raise UserError("workload.output_len=answers counts the answers' tokens: set engine.tokenizer")
    count = cache(tokenizer.count)

    def sized(turn: Turn) -> Turn:
        if not (turn.recorded and turn.recorded.text):
            return turn
        tokens = min(max(count(turn.recorded.text), 1), MAX_OUTPUT_TOKENS)
        rest = replace(turn.recorded, text=None)
        return replace(
            turn, max_tokens=tokens, exact_output=True, recorded=None if rest == Recorded() else rest
        )

    return lane.map_turns(sized)
