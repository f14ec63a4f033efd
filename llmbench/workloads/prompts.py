"""Builds each prompt as it goes on the wire, just ahead of its deadline."""

from collections.abc import Sequence
from hashlib import shake_128
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llmbench.errors import UserError
from llmbench.plan import Conversation, Message, Plan, Prompt, Synthetic
from llmbench.workloads.tokenizer import Tokenizer

DRAW_VALUES = 1 << 16
MIN_WORDS = 16
# Ordinary tokens in every common vocabulary: special ones sit at its start or past 32,000.
COMMON_IDS = range(1_000, 30_000)


def needs_tokenizer(plan: Plan) -> bool:
    """Whether prompts are made with one. Synthetic token ids can do without, from `COMMON_IDS`."""
    return plan.is_synthetic or applies_template(plan)


def applies_template(plan: Plan) -> bool:
    """Whether the chat template is ours to apply, not the server's."""
    turns = (turn for each in plan.conversations for turn in each.turns)
    return plan.endpoint == "completions" and any(isinstance(turn.prompt, list) for turn in turns)


class PromptBuilder:
    def __init__(self, plan: Plan, tokenizer: Tokenizer | None, token_ids: bool) -> None:
        self._seed = plan.seed
        self._chat = plan.endpoint == "chat"
        self._sends_ids = token_ids and not self._chat
        makes_text = plan.is_synthetic and not self._sends_ids
        writes_text = makes_text or applies_template(plan)
        if tokenizer is None and writes_text:
            raise UserError(
                "This workload's prompts are made with the model's tokenizer: set engine.tokenizer"
            )
        self._tokenizer = tokenizer if writes_text else None  # a worker is sent only what it needs
        self._overheads: dict[str, int] = {}
        pool: Sequence[int | str] = COMMON_IDS
        if tokenizer is not None and plan.is_synthetic:
            pool = tokenizer.single_token_words() if makes_text else tokenizer.ordinary_ids
            if len(pool) < MIN_WORDS:
                raise UserError(f"{tokenizer.name} has too few whole words to make text of an exact length")
        # As objects, so that a long prompt is a list of references and allocates no numbers.
        self._table: NDArray[Any] = np.empty(0, object)
        if plan.is_synthetic:
            self._table = np.array(pool, object)[np.arange(DRAW_VALUES) * len(pool) // DRAW_VALUES]

    def build(self, conversation: Conversation, turn_index: int, answers: Sequence[str]) -> Prompt:
        """`answers` are the live answers to the earlier turns."""
        recipe = conversation.turns[turn_index].prompt
        if isinstance(recipe, Synthetic):
            return self._synthesize(recipe)
        return text_prompt(conversation, turn_index, answers, self._chat, self._tokenizer)

    def _synthesize(self, recipe: Synthetic) -> Prompt:
        drawn: list[Any] = self._table[self._draw(recipe)].tolist()
        if self._sends_ids:
            return drawn
        return self._wrap(" ".join(drawn[: max(recipe.length - self._overhead(drawn[0]), 1)]))

    def _draw(self, recipe: Synthetic) -> NDArray[np.uint16]:
        """SHAKE's output is a stream: a short block is a prefix of the whole one, in any process or version."""
        size = recipe.block_size
        blocks = recipe.blocks[: -(-recipe.length // size)] if size else ()
        parts = [shake_128(b"%d block %d" % (self._seed, block)).digest(2 * size) for block in blocks]
        if (rest := recipe.length - size * len(blocks)) > 0:
            parts.append(shake_128(b"%d stream %d" % (self._seed, recipe.stream)).digest(2 * rest))
        return np.frombuffer(b"".join(parts), "<u2", recipe.length)

    def _overhead(self, first_word: str) -> int:
        """The tokens that the server counts beyond one for each word. Only the first word can change it."""
        if first_word not in self._overheads and self._tokenizer is not None:
            self._overheads[first_word] = self._tokenizer.count_prompt(self._wrap(first_word)) - 1
        return self._overheads[first_word]

    def _wrap(self, text: str) -> str | list[Message]:
        return as_messages(text) if self._chat else text


def text_prompt(
    conversation: Conversation,
    turn_index: int,
    answers: Sequence[str],
    chat: bool,
    tokenizer: Tokenizer | None,
) -> str | list[Message]:
    """A turn with its history. On completions, messages get the template and plain text is sent as it is."""
    messages: list[Message] = []
    templated = False
    for index, turn in enumerate(conversation.turns[: turn_index + 1]):
        if isinstance(turn.prompt, Synthetic):
            continue
        templated |= isinstance(turn.prompt, list)
        messages += as_messages(turn.prompt)
        if index < turn_index:
            answer = answers[index] if turn.answer is None else turn.answer
            messages.append({"role": "assistant", "content": answer})
    if chat:
        return messages
    if templated and tokenizer is not None:
        return tokenizer.chat_as_completion(messages)
    return "".join(message["content"] for message in messages)


def as_messages(prompt: str | list[Message]) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
