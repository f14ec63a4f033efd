"""Checks that a plan fits the model's context before anything is sent, and skips or truncates rows if asked."""

from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from llmbench.config.workload import WorkloadConfig
from llmbench.core.errors import UserError
from llmbench.core.plan import Conversation, Lane, Message, Synthetic, Turn
from llmbench.endpoints import ENDPOINTS
from llmbench.sources.messages import message_text
from llmbench.workloads.prefixes import planned_reuse
from llmbench.workloads.prompts import (
    applies_template,
    as_messages,
    batch_tokens,
    input_tokens,
)
from llmbench.workloads.tokenizer import Tokenizer

InputCounter = Callable[[Conversation, int], int]

LONGER_CONTEXT = (
    "give the server a longer context (for one that llmbench launches, raise engine.max_model_len)"
)


@dataclass(frozen=True)
class ContextLimits:
    """What a server accepts in one request."""

    total: int
    """Input and output tokens together."""
    input: int | None = None

    def excess(self, input_tokens: int, output_tokens: int) -> int:
        return max(input_tokens + output_tokens - self.total, input_tokens - (self.input or self.total))


def fit_context(
    lane: Lane,
    workload: WorkloadConfig,
    limits: ContextLimits | None,
    tokenizer: Tokenizer | None,
    truncate_prompt_tokens: int | None,
) -> Lane:
    lane = lane.noting(*_template_notes(lane, tokenizer))
    if limits is None:
        return lane

    def count_input(conversation: Conversation, index: int) -> int:
        """In a batch, each input has the context to itself."""
        turn = conversation.turns[index]
        room = -limits.excess(0, turn.max_tokens)
        if turn.inputs is None:
            tokens = max(input_tokens(conversation, index, tokenizer, room), 1)
        else:
            tokens = max(batch_tokens(turn, tokenizer, room if isinstance(turn.prompt, str) else 0))
        cut_at = (turn.sampling or {}).get("truncate_prompt_tokens", truncate_prompt_tokens)
        return min(tokens, cut_at or tokens)

    counted: dict[object, int] = {}
    surely_fits = -limits.excess(0, 0)

    def excess(conversation: Conversation) -> int:
        first = conversation.turns[0]
        if isinstance(first.prompt, Synthetic) and len(conversation.turns) == 1:
            if first.inputs is None and first.prompt.length + first.max_tokens <= surely_fits:
                return 0
            return limits.excess(count_input(conversation, 0), first.max_tokens)
        # A row that repeats to fill a duration is the same objects, and is tokenized once.
        row = tuple(
            (id(each.prompt), each.max_tokens, id(each.answer), id(each.sampling), id(each.inputs))
            for each in conversation.turns
        )
        if row not in counted:
            turns = enumerate(conversation.turns)
            counted[row] = max(
                limits.excess(count_input(conversation, at), turn.max_tokens) for at, turn in turns
            )
        return counted[row]

    excesses = [excess(each) for each in lane.conversations]
    over = sum(tokens > 0 for tokens in excesses)
    if not over:
        return lane
    problem = f"{over:,} of {len(excesses):,} rows exceed the context of {limits.total:,} tokens"
    longest = f"input and output together; the longest needs {limits.total + max(excesses):,}"
    if limits.input is not None and limits.input < limits.total:
        longest = f"the longest has {max(excesses):,} too many"
        problem += f", of which at most {limits.input:,} may be input"
    if workload.overflow == "error":
        shrink = ", shrink them with workload.length_scale" if workload.name == "trace" else ""
        raise UserError(
            f"{problem} ({longest}). Set workload.overflow to skip or truncate{shrink}, or {LONGER_CONTEXT}"
        )
    kept = []
    for each, tokens in zip(lane.conversations, excesses, strict=True):
        if tokens <= 0:
            kept.append(each)
        elif workload.overflow == "truncate" and (cut := _truncate(each, limits, count_input, tokenizer)):
            kept.append(cut)
    if not kept:
        raise UserError(f"The selection is empty: {problem}. Shorten them, or {LONGER_CONTEXT}")
    source = replace(lane.source, ideal_prefix_reuse=planned_reuse(kept))
    fitted = replace(lane, conversations=tuple(kept), source=source)
    outcome = "truncated" if workload.overflow == "truncate" else "skipped"
    return fitted.noting(
        f"{problem} and were {outcome}: {fitted.num_requests:,} of {lane.num_requests:,} requests remain."
    )


def _truncate(
    conversation: Conversation, limits: ContextLimits, count_input: InputCounter, tokenizer: Tokenizer | None
) -> Conversation | None:
    """Shortens the input first. The output is shortened only if it asks for over half of the context.

    The conversation ends before a turn whose history leaves it no room.
    """
    turns: list[Turn] = []

    def tokens_with(turn: Turn) -> int:
        return count_input(replace(conversation, turns=(*turns, turn)), len(turns))

    for whole in conversation.turns:
        max_tokens = min(whole.max_tokens, max(limits.total - tokens_with(whole), limits.total // 2, 1))
        turn: Turn | None = replace(whole, max_tokens=max_tokens)
        while turn is not None and (excess := limits.excess(tokens_with(turn), max_tokens)) > 0:
            turn = _shorten(turn, excess, tokenizer)
        if turn is None:
            break
        turns.append(turn)
    return replace(conversation, turns=tuple(turns)) if turns else None


def _shorten(turn: Turn, tokens: int, tokenizer: Tokenizer | None) -> Turn | None:
    """A recipe loses its end, which keeps its prefix. Text loses the start of its longest message or input."""
    if isinstance(recipe := turn.inputs or turn.prompt, Synthetic):
        if recipe.length <= tokens:
            return None
        recipe = replace(recipe, length=recipe.length - tokens)
        return replace(turn, inputs=recipe) if turn.inputs else replace(turn, prompt=recipe)
    if tokenizer is None or isinstance(turn.prompt, Synthetic):
        return None
    messages = as_messages(turn.prompt)
    texts = [*map(message_text, messages), *(recipe if isinstance(recipe, tuple) else ())]
    longest = max(range(len(texts)), key=lambda at: tokenizer.count(texts[at]))
    rest = tokenizer.drop_start(texts[longest], tokens)
    rest = rest[1:] if rest == texts[longest] else rest  # the cut fell inside the first character
    if not rest:
        return None
    texts[longest] = rest
    if longest >= len(messages):
        return replace(turn, inputs=tuple(texts[len(messages) :]))
    shortened = [*messages[:longest], _with_text(messages[longest], rest), *messages[longest + 1 :]]
    return replace(turn, prompt=rest if isinstance(turn.prompt, str) else shortened)


def _with_text(message: Message, text: str) -> Message:
    """The message with another text, and with the same images."""
    content = message.get("content")
    others = [part for part in content if "text" not in part] if isinstance(content, list) else []
    return message | {"content": [{"type": "text", "text": text}, *others] if others else text}


def _template_notes(lane: Lane, tokenizer: Tokenizer | None) -> list[str]:
    if ENDPOINTS[lane.conversations[0].turns[0].endpoint].takes == "messages":
        return ["The server applies the chat template."]
    if tokenizer is None or not applies_template(lane):
        return []
    if tokenizer.chat_template is None:
        return [f"{tokenizer.name} has no chat template, so messages are sent as plain text."]
    return [f"llmbench applies the chat template of {tokenizer.name}."]
