"""Holds a plan to the model's context before anything is sent."""

from collections.abc import Callable

from msgspec.structs import replace

from llmbench.config.workload import WorkloadConfig
from llmbench.errors import UserError
from llmbench.plan import Conversation, Message, Plan, Synthetic, Turn
from llmbench.workloads.prefixes import planned_reuse
from llmbench.workloads.prompts import applies_template, as_messages, text_prompt
from llmbench.workloads.tokenizer import Tokenizer, message_text

InputCounter = Callable[[Conversation, int], int]


def input_tokens(
    conversation: Conversation, index: int, chat: bool, tokenizer: Tokenizer, known_to_fit: int = 0
) -> int:
    """Of one turn, as the server counts them, if every live answer before it is as long as allowed.

    Text of under `known_to_fit` bytes is not tokenized, and its size stands in as an upper bound.
    """
    recipe = conversation.turns[index].prompt
    if isinstance(recipe, Synthetic):
        return recipe.length
    live = sum(turn.max_tokens for turn in conversation.turns[:index] if turn.answer is None)
    prompt = text_prompt(conversation, index, [""] * index, chat, tokenizer)
    text = prompt if isinstance(prompt, str) else tokenizer.render_chat(prompt)
    bound = live + len(text.encode()) + 4  # the tokenizer may add a few of its own
    return bound if bound < known_to_fit else live + tokenizer.count_prompt(prompt)


def fit_context(
    plan: Plan,
    workload: WorkloadConfig,
    max_model_len: int | None,
    tokenizer: Tokenizer | None,
    truncate_prompt_tokens: int | None,
) -> Plan:
    notes = _template_notes(plan, tokenizer)
    if max_model_len is None:
        return _noted(plan, notes)

    def count_input(conversation: Conversation, index: int) -> int:
        turn = conversation.turns[index]
        if isinstance(turn.prompt, Synthetic):
            tokens = turn.prompt.length
        elif tokenizer is None:
            tokens = 1
        else:
            room = max_model_len - turn.max_tokens
            tokens = input_tokens(conversation, index, plan.endpoint == "chat", tokenizer, room)
        cut_at = (turn.sampling or {}).get("truncate_prompt_tokens", truncate_prompt_tokens)
        return min(tokens, cut_at or tokens)

    counted: dict[object, int] = {}

    def need(conversation: Conversation) -> int:
        first = conversation.turns[0]
        if isinstance(first.prompt, Synthetic) and len(conversation.turns) == 1:
            return count_input(conversation, 0) + first.max_tokens
        # A row that repeats to fill a duration is the same objects, and is tokenized once.
        row = tuple(
            (id(each.prompt), each.max_tokens, id(each.answer), id(each.sampling))
            for each in conversation.turns
        )
        if row not in counted:
            turns = enumerate(conversation.turns)
            counted[row] = max(count_input(conversation, at) + turn.max_tokens for at, turn in turns)
        return counted[row]

    needs = [need(each) for each in plan.conversations]
    over = sum(tokens > max_model_len for tokens in needs)
    if not over:
        return _noted(plan, notes)
    problem = f"{over:,} of {len(needs):,} rows exceed the context of {max_model_len:,} tokens"
    if workload.overflow == "error":
        shrink = ", shrink them with workload.length_scale" if workload.name == "trace" else ""
        raise UserError(
            f"{problem} (input and output together; the longest needs {max(needs):,}). "
            f"Set workload.overflow to skip or truncate{shrink}, or raise engine.max_model_len"
        )
    kept = []
    for each, tokens in zip(plan.conversations, needs, strict=True):
        if tokens <= max_model_len:
            kept.append(each)
        elif workload.overflow == "truncate" and (
            cut := _truncate(each, max_model_len, count_input, tokenizer)
        ):
            kept.append(cut)
    if not kept:
        raise UserError(f"The selection is empty: {problem}. Shorten them, or raise engine.max_model_len")
    source = replace(plan.source, ideal_prefix_reuse=planned_reuse(kept))
    fitted = replace(plan, conversations=tuple(kept), source=source)
    outcome = "truncated" if workload.overflow == "truncate" else "skipped"
    notes.append(
        f"{problem} and were {outcome}: {fitted.num_requests:,} of {plan.num_requests:,} requests remain."
    )
    return _noted(fitted, notes)


def _truncate(
    conversation: Conversation, limit: int, count_input: InputCounter, tokenizer: Tokenizer | None
) -> Conversation | None:
    """The input gives way first; the output only down to half the context. A turn with no room ends it."""
    turns: list[Turn] = []

    def tokens_with(turn: Turn) -> int:
        return count_input(replace(conversation, turns=(*turns, turn)), len(turns))

    for whole in conversation.turns:
        max_tokens = min(whole.max_tokens, max(limit - tokens_with(whole), limit // 2, 1))
        turn: Turn | None = replace(whole, max_tokens=max_tokens)
        while turn is not None and (excess := tokens_with(turn) + max_tokens - limit) > 0:
            turn = _shorten(turn, excess, tokenizer)
        if turn is None:
            break
        turns.append(turn)
    return replace(conversation, turns=tuple(turns)) if turns else None


def _shorten(turn: Turn, tokens: int, tokenizer: Tokenizer | None) -> Turn | None:
    """A recipe loses its end, which keeps its prefix. Text loses the start of its longest message."""
    if isinstance(turn.prompt, Synthetic):
        length = turn.prompt.length - tokens
        return replace(turn, prompt=replace(turn.prompt, length=length)) if length > 0 else None
    messages: list[Message] = as_messages(turn.prompt)
    longest = max(messages, key=lambda message: len(message_text(message)))
    text = message_text(longest)
    rest = tokenizer.drop_start(text, tokens) if tokenizer else ""
    rest = rest[1:] if rest == text else rest  # the cut fell inside the first character
    if not rest:
        return None
    shortened = [each | {"content": rest} if each is longest else each for each in messages]
    return replace(turn, prompt=rest if isinstance(turn.prompt, str) else shortened)


def _template_notes(plan: Plan, tokenizer: Tokenizer | None) -> list[str]:
    if plan.endpoint == "chat":
        return ["The server applies the chat template."]
    if tokenizer is None or not applies_template(plan):
        return []
    if tokenizer.chat_template is None:
        return [f"{tokenizer.name} has no chat template, so messages are sent as plain text."]
    return [f"llmbench applies the chat template of {tokenizer.name}."]


def _noted(plan: Plan, notes: list[str]) -> Plan:
    return replace(plan, source=replace(plan.source, notes=(*plan.source.notes, *notes)))
