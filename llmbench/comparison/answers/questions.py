"""The short questions that a paired sweep asks between its blocks.

They are the openings of the workload's own conversations. A model's answers to random tokens prove little, so the
model-written `questions.txt` stands in for synthetic prompts, and also follows once the workload's text runs out.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from itertools import cycle, islice
from random import Random

from msgspec.structs import replace

from llmbench.config.sampling import merge_fields
from llmbench.core.plan import Conversation, Lane, Plan, Source, Synthetic, Turn
from llmbench.endpoints import ENDPOINTS
from llmbench.endpoints.logprobs import LOGPROB_FIELDS
from llmbench.workloads.variation import on_lap

MAX_OWN_QUESTIONS = 256
# An answer gets a quarter of the tokens that the workload allows it, within these bounds.
FEWEST_TOKENS, MOST_TOKENS = 12, 24
DOCUMENTS = 8
GREEDY = {"temperature": 0.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0}
PADDING = "padding"
STOCK = files(__package__).joinpath("questions.txt").read_text(encoding="utf-8").splitlines()


@dataclass(frozen=True)
class Question:
    number: int
    like: Conversation
    """The baseline's conversation. Each variant asks with the adapter, tenant, API and settings of its own copy."""
    stock: int | None = None
    """The line of `questions.txt` that replaces the conversation's prompt."""


def choose_questions(plan: Plan) -> list[Question]:
    """They come from all over the plan, and are the same each time."""
    drawn = Random(0).sample(plan.conversations, min(len(plan.conversations), MAX_OWN_QUESTIONS))
    own = {repr(_opening(each)): each for each in drawn if Synthetic not in map(type, _opening(each))}
    questions = [Question(number, each) for number, each in enumerate(own.values())]
    models = islice(cycle(drawn), len(STOCK))
    return questions + [Question(len(own) + line, each, line) for line, each in enumerate(models)]


def own_copies(plan: Plan, questions: Sequence[Question]) -> dict[str, Conversation]:
    """This plan's conversations that open as the questions' do. It has none if its workload is another."""
    openings = {each.like.id: _opening(each.like) for each in questions}
    return {each.id: each for each in plan.conversations if openings.get(each.id) == _opening(each)}


def as_asked(question: Question, own: Conversation, *, logprobs: bool, more_tokens: int = 0) -> Conversation:
    """One greedy request for a short answer."""
    first = own.turns[0]
    turn = Turn(
        first.prompt,
        first.max_tokens,
        first.exact_output,
        sampling=first.sampling,
        endpoint=first.endpoint,
        stream=first.stream,
        inputs=first.inputs,
        images=first.images,
    )
    if question.stock is not None:
        turn = _with_stock_text(turn, question.stock)
    if ENDPOINTS[turn.endpoint].generates:
        fields = LOGPROB_FIELDS.get(turn.endpoint, {}) if logprobs else {}
        tokens = min(turn.max_tokens, MOST_TOKENS, max(turn.max_tokens // 4, FEWEST_TOKENS))
        sampling = merge_fields(turn.sampling or {}, GREEDY | {"extra_body": fields})
        turn = replace(turn, max_tokens=tokens + more_tokens, sampling=sampling)
    return replace(own, id=str(question.number), turns=(turn,))


def under_load(asked: Sequence[Conversation], users: int) -> Plan:
    """Some faults show only in a batch. So copies with other marks, which are not judged, fill the last wave."""
    padding = [
        replace(on_lap(each, 1 + place // len(asked)), id=f"{PADDING}-{place}")
        for place, each in enumerate(islice(cycle(asked), -len(asked) % users))
    ]
    return Plan.of(Lane((*asked, *padding), Source("questions", "questions"), concurrency=users))


def _opening(conversation: Conversation) -> tuple[object, object]:
    return conversation.turns[0].prompt, conversation.turns[0].inputs


def _with_stock_text(turn: Turn, line: int) -> Turn:
    text, api = STOCK[line], ENDPOINTS[turn.endpoint]
    if api.generates:
        return replace(turn, prompt=f"Question: {text}\nAnswer:" if api.takes == "text" else text)
    if api.takes_query:
        return replace(turn, prompt=text, inputs=tuple(islice(cycle(STOCK), line, line + DOCUMENTS)))
    return replace(turn, prompt="", inputs=(text,))
