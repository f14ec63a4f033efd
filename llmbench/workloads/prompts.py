"""Builds each prompt in the form in which it is sent, just before its request is due."""

from collections.abc import Callable, Sequence

from llmbench.core.errors import UserError
from llmbench.core.plan import Conversation, Lane, Message, Plan, Synthetic, Turn
from llmbench.endpoints import ENDPOINTS, Batch, Prompt
from llmbench.sources.messages import message_text
from llmbench.workloads.synthesis import Synthesizer, count_images, with_images
from llmbench.workloads.tokenizer import Tokenizer

ADDED_TOKENS = 4  # the most special tokens that a tokenizer adds to a text, or to a pair of texts
Answers = Sequence[Message | str | None]
"""The live answers by turn. None stands for a turn that has not ended."""


def applies_template(plan: Plan | Lane) -> bool:
    """Whether llmbench must apply the chat template, because messages go to the completions endpoint."""
    return any(
        isinstance(turn.prompt, list) and ENDPOINTS[turn.endpoint].takes == "text" for turn in plan.turns()
    )


class PromptBuilder:
    """Builds a plan's prompts. It keeps none of the conversations, so it is cheap to send to a worker."""

    def __init__(self, plan: Plan, tokenizer: Tokenizer | None, token_ids: bool) -> None:
        self._token_ids, self._tokenizer = token_ids, tokenizer
        self._has_tokenizer = tokenizer is not None
        self._origins: dict[str | None, tuple[int, str | None]] = {None: (plan.seed, None)}
        self._origins |= {lane.tenant: (lane.seed, lane.corpus) for lane in plan.lanes}
        self._synthesizers: dict[tuple[int, str | None, bool], Synthesizer] = {}
        self._overheads: dict[tuple[str, ...], int] = {}
        writes_text = applies_template(plan)
        if tokenizer is None and writes_text:
            raise UserError(
                "The completions endpoint needs messages rendered with the model's chat template: "
                "set engine.tokenizer, or workload.endpoint=chat"
            )
        examples = {
            (each.tenant, turn.endpoint, len(each.turns) > 1 and each.id): (each, turn)
            for each in plan.conversations
            for turn in each.turns
            if isinstance(turn.inputs or turn.prompt, Synthetic)
        }
        kinds = {(each.tenant, self._sends_ids(each, turn)) for each, turn in examples.values()}
        for tenant, ids in kinds:  # now, because reading a vocabulary would delay a send
            self._synthesizer(tenant, ids)
        if not writes_text and all(ids for _, ids in kinds):
            self._tokenizer = None  # a worker is sent only what it needs

    def build(self, conversation: Conversation, index: int, answers: Answers) -> Prompt:
        turn = conversation.turns[index]
        takes = self._takes(turn)
        if takes == "batch":
            return self._batch(conversation, turn)
        if isinstance(turn.prompt, Synthetic) and self._sends_ids(conversation, turn):
            return self._synthesizer(conversation.tenant, True).draw(turn.prompt)

        def own_messages(each: Turn) -> list[Message]:
            if isinstance(each.prompt, Synthetic):
                messages = self._synthesize(each.prompt, conversation.tenant, takes == "messages")
            else:
                messages = as_messages(each.prompt)
            seed, _ = self._origin(conversation.tenant)
            return with_images(messages, each.images, seed) if each.images else messages

        messages = with_history(conversation, index, answers, own_messages)
        return messages if takes == "messages" else as_text(messages, conversation, index, self._tokenizer)

    def asked_tokens(self, conversation: Conversation, index: int) -> int | None:
        """The input length that the server should report, or None if it is not known exactly."""
        turn = conversation.turns[index]
        recipe = turn.prompt if turn.inputs is None else turn.inputs
        if (
            not isinstance(recipe, Synthetic)
            or recipe.follows
            or turn.images
            or (turn.inputs and turn.prompt)
        ):
            return None
        is_exact_text = self._has_tokenizer and self._origin(conversation.tenant)[1] is None
        return recipe.length * recipe.count if is_exact_text or self._sends_ids(conversation, turn) else None

    def images(self, conversation: Conversation, index: int) -> int:
        turns = (conversation.turns[each] for each in (*conversation.history(index), index))
        return sum(map(images_of, turns))

    def _takes(self, turn: Turn) -> str:
        return ENDPOINTS[turn.endpoint].takes

    def _origin(self, tenant: str | None) -> tuple[int, str | None]:
        """The seed and the corpus."""
        return self._origins.get(tenant, self._origins[None])

    def _sends_ids(self, conversation: Conversation, turn: Turn) -> bool:
        """Whether the prompt is sent as token ids. A conversation that carries a live answer must be sent as text."""
        return (
            self._token_ids
            and self._takes(turn) == "text"
            and (self._has_tokenizer or self._origin(conversation.tenant)[1] is None)
            and not any(each.has_history for each in conversation.turns[1:])
        )

    def _synthesizer(self, tenant: str | None, ids: bool) -> Synthesizer:
        key = (*self._origin(tenant), ids)
        if key not in self._synthesizers:
            self._synthesizers[key] = Synthesizer(*key[:2], self._tokenizer, ids=ids)
        return self._synthesizers[key]

    def _batch(self, conversation: Conversation, turn: Turn) -> Batch:
        def texts(source: str | list[Message] | tuple[str, ...] | Synthetic) -> list[str]:
            if isinstance(source, tuple):
                return list(source)
            if not isinstance(source, Synthetic):
                return [plain_text(source)]
            drawn = (
                self._synthesize(source, conversation.tenant, False, item) for item in range(source.count)
            )
            return [plain_text(each) for each in drawn]

        if turn.inputs is None:
            return Batch(texts(turn.prompt))
        return Batch(texts(turn.inputs), texts(turn.prompt)[0] if turn.prompt else None)

    def _synthesize(self, recipe: Synthetic, tenant: str | None, chat: bool, item: int = 0) -> list[Message]:
        """The recipe as messages, sized to have its length once the server has added its template or start token."""
        pieces = self._synthesizer(tenant, False).draw(recipe, item)
        cut = min(len(recipe.blocks) * recipe.block_size, recipe.length - 1) if recipe.system and chat else 0
        roles = {"system": pieces[:cut], "user": pieces[cut:]} if cut else {"user": pieces}
        kind = ("follows" if recipe.follows else "opens", "chat" if chat else "text")
        key = (*kind, *(each[0] for each in roles.values()))
        if key not in self._overheads:  # only a message's first word can change it
            first_words = [{"role": role, "content": each[0].lstrip()} for role, each in roles.items()]
            self._overheads[key] = self._overhead(first_words, chat, recipe.follows)
        roles["user"] = roles["user"][: max(len(roles["user"]) - self._overheads[key], 1)]
        keeps_space = recipe.follows and not chat  # it is appended to the answer before it
        return [
            {"role": role, "content": "".join(each) if keeps_space else "".join(each).lstrip()}
            for role, each in roles.items()
        ]

    def _overhead(self, first_words: list[Message], chat: bool, follows: bool) -> int:
        """The tokens that the template or the start token adds to these messages of one word each."""
        if self._tokenizer is None or (follows and not chat):
            return 0
        count = self._tokenizer.count_prompt
        if follows:
            earlier = as_messages("a")
            return count([*earlier, {"role": "assistant", "content": "a"}, *first_words]) - count(earlier) - 2
        return count(first_words if chat else plain_text(first_words)) - len(first_words)


def with_history(
    conversation: Conversation, index: int, answers: Answers, own_messages: Callable[[Turn], list[Message]]
) -> list[Message]:
    """A turn's messages, after each earlier prompt and its recorded or live answer."""
    messages: list[Message] = []
    for earlier in conversation.history(index):
        turn = conversation.turns[earlier]
        answer = answers[earlier] if turn.answer is None else turn.answer
        messages += own_messages(turn)
        if isinstance(answer, dict):
            messages.append(answer)
        else:
            messages += as_messages("" if answer is None else answer, "assistant")
    return messages + own_messages(conversation.turns[index])


def as_text(
    messages: list[Message], conversation: Conversation, index: int, tokenizer: Tokenizer | None
) -> str:
    """For the completions endpoint: messages get the chat template, and plain text is sent as it is."""
    turns = (conversation.turns[each] for each in (*conversation.history(index), index))
    if tokenizer is not None and any(isinstance(turn.prompt, list) for turn in turns):
        return tokenizer.chat_as_completion(messages)
    return "".join(map(message_text, messages))


def as_messages(prompt: str | list[Message], role: str = "user") -> list[Message]:
    return [{"role": role, "content": prompt}] if isinstance(prompt, str) else prompt


def plain_text(prompt: str | list[Message]) -> str:
    return "\n\n".join(map(message_text, as_messages(prompt)))


def images_of(turn: Turn) -> int:
    own = count_images(turn.prompt) if isinstance(turn.prompt, list) else 0
    return own + (turn.images.count if turn.images else 0)


def input_tokens(
    conversation: Conversation, index: int, tokenizer: Tokenizer | None, known_to_fit: int = 0
) -> int:
    """One turn's input tokens as the server counts them, if every earlier live answer is as long as allowed.

    Images are not counted, and neither is text if there is no tokenizer. A text of under `known_to_fit` bytes is
    not tokenized: its size is returned as an upper bound.
    """
    turn = conversation.turns[index]
    if isinstance(turn.prompt, Synthetic) and not turn.prompt.follows and turn.inputs is None:
        return turn.prompt.length
    takes = ENDPOINTS[turn.endpoint].takes
    if takes == "batch":
        return sum(batch_tokens(turn, tokenizer))
    turns = [conversation.turns[each] for each in (*conversation.history(index), index)]
    known = sum(each.max_tokens for each in turns[:-1] if each.answer is None)
    known += sum(each.prompt.length for each in turns if isinstance(each.prompt, Synthetic))
    if tokenizer is None or all(isinstance(each.prompt, Synthetic) for each in turns):
        return known
    messages = with_history(
        conversation,
        index,
        [None] * index,
        lambda each: as_messages("" if isinstance(each.prompt, Synthetic) else each.prompt),
    )
    own = turn.sampling or {}
    tools = own.get("tools") or own.get("extra_body", {}).get("tools")
    prompt = messages if takes == "messages" else as_text(messages, conversation, index, tokenizer)
    text = prompt if isinstance(prompt, str) else tokenizer.render_chat(prompt, tools)
    bound = known + len(text.encode()) + ADDED_TOKENS
    return bound if bound < known_to_fit else known + tokenizer.count_prompt(prompt, tools)


def batch_tokens(turn: Turn, tokenizer: Tokenizer | None, known_to_fit: int = 0) -> list[int]:
    """The tokens of each input, including those of the query that it is ranked against."""

    def count(text: str | list[Message] | Synthetic) -> int:
        if isinstance(text, Synthetic):
            return text.length
        text = plain_text(text)
        if tokenizer is None or not text:
            return 0
        bound = len(text.encode()) + ADDED_TOKENS
        return bound if 2 * bound < known_to_fit else tokenizer.count_prompt(text)

    query = count(turn.prompt)
    if isinstance(turn.inputs, Synthetic):
        return [query + turn.inputs.length] * turn.inputs.count
    return [query + count(text) for text in turn.inputs or [""]]
