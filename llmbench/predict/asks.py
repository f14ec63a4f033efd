"""What each request of a plan asks of a server: its lengths, and the prefixes that it shares."""

from typing import NamedTuple

from llmbench.core.errors import UserError
from llmbench.core.plan import Conversation, Lane, Plan, Synthetic, Turn
from llmbench.endpoints import ENDPOINTS
from llmbench.predict.server import Prefix
from llmbench.sources.messages import message_text
from llmbench.workloads.prompts import as_messages, images_of, input_tokens
from llmbench.workloads.tokenizer import Tokenizer

BYTES_PER_TOKEN = 4


class Ask(NamedTuple):
    prompt: int
    output: int
    prefix: Prefix = ()


def asks_of(plan: Plan, tokenizer: Tokenizer | None, template_tokens: int = 0) -> list[list[Ask]]:
    """A row for each conversation. Prefixes are left out if no two requests can share one."""
    shares = any(
        turn.has_history or not isinstance(turn.prompt, Synthetic) or turn.prompt.blocks
        for turn in plan.turns()
    )
    rows = []
    for lane in plan.lanes:
        for conversation in lane.conversations:
            row: list[Ask] = []
            for index, turn in enumerate(conversation.turns):
                ask = Ask(
                    _prompt_tokens(conversation, index, tokenizer, template_tokens), _output_tokens(turn)
                )
                row.append(ask._replace(prefix=_prefix(lane, conversation, row, ask)) if shares else ask)
            rows.append(row)
    return rows


def require_text_generation(plan: Plan) -> None:
    for conversation in plan.conversations:
        for turn in conversation.turns:
            if not ENDPOINTS[turn.endpoint].generates or images_of(turn) or conversation.adapter:
                raise UserError(
                    "A profile models text generation alone, and this workload has images, adapters, embeddings or "
                    "reranking. Measure it on a real engine"
                )


def require_predictable(plan: Plan, tokenizer: Tokenizer | None, *, ignores_eos: bool) -> None:
    require_text_generation(plan)
    if not ignores_eos and not all(
        turn.exact_output or (turn.recorded and turn.recorded.output_tokens) for turn in plan.turns()
    ):
        raise UserError(
            "engine=predicted cannot know where the model would end these answers. Set sampling.ignore_eos=true to "
            "take each at its most tokens, or replay a trace that has their lengths"
        )
    if tokenizer is None and needs_tokenizer(plan):
        raise UserError("engine=predicted needs the lengths of these texts in tokens: set engine.tokenizer")


def needs_tokenizer(plan: Plan) -> bool:
    return not all(isinstance(turn.prompt, Synthetic) or _recorded_prompt(turn) for turn in plan.turns())


def _recorded_prompt(turn: Turn) -> int | None:
    return turn.recorded.prompt_tokens if turn.recorded else None


def _output_tokens(turn: Turn) -> int:
    recorded = None if turn.exact_output or not turn.recorded else turn.recorded.output_tokens
    return max(min(recorded or turn.max_tokens, turn.max_tokens), 1)


def _prompt_tokens(conversation: Conversation, index: int, tokenizer: Tokenizer | None, template: int) -> int:
    turn = conversation.turns[index]
    if isinstance(turn.prompt, Synthetic):
        return input_tokens(conversation, index, tokenizer) + template
    if tokenizer is not None:
        return max(input_tokens(conversation, index, tokenizer), 1)
    # Only the choice of probes can do with a guess. A prediction has been refused by now.
    turns = [conversation.turns[each] for each in (*conversation.history(index), index)]
    guess = sum(len(repr(each.prompt).encode()) for each in turns) // BYTES_PER_TOKEN
    return _recorded_prompt(turn) or input_tokens(conversation, index, None) + guess + 1


def _prefix(lane: Lane, conversation: Conversation, earlier: list[Ask], ask: Ask) -> Prefix:
    """The history's parts, then the turn's own blocks or messages, and last its answer."""
    index = len(earlier)
    turn, parts = conversation.turns[index], [(hash((lane.seed, lane.corpus)), 0)]
    if turn.has_history and (before := conversation.waits_for(index)):
        # A recorded answer takes the live one's place, so the cache has not seen it.
        parts += earlier[before[0]].prefix[: None if conversation.turns[before[0]].answer is None else -1]
    start = parts[-1][1]
    if isinstance(turn.prompt, Synthetic):
        size = turn.prompt.block_size
        own = [(block, start + size * (place + 1)) for place, block in enumerate(turn.prompt.blocks)]
        own.append((turn.prompt.stream, ask.prompt))
    else:
        texts = [message_text(each) + "\n" for each in as_messages(turn.prompt)]
        per_character, own, end = (ask.prompt - start) / max(sum(map(len, texts)), 1), [], float(start)
        for text in texts:
            end += per_character * len(text)
            own.append((hash(text), round(end)))
    for content, end in own:
        if (end := min(end, ask.prompt)) > parts[-1][1]:
            parts.append((hash((parts[-1][0], content, end)), int(end)))
    return (*parts[1:], (hash((parts[-1][0], conversation.id, index)), ask.prompt + ask.output))
