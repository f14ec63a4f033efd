"""The keys that reshape any workload's requests: endpoint, streaming, images and giving up."""

from collections.abc import Callable
from itertools import count

from msgspec.structs import replace

from llmbench.config.rules import require_choice
from llmbench.config.workload import WorkloadConfig, length_bounds
from llmbench.core.errors import UserError
from llmbench.core.plan import Conversation, Images, Plan, Turn
from llmbench.endpoints import ENDPOINTS
from llmbench.workloads.prompts import images_of
from llmbench.workloads.seeds import random_stream


def chosen_endpoint(workload: WorkloadConfig, default: str) -> str:
    require_choice("workload.endpoint", workload.endpoint, ENDPOINTS)
    return workload.endpoint or (
        "chat" if workload.images and ENDPOINTS[default].takes == "text" else default
    )


def map_turns(plan: Plan, change: Callable[[Turn], Turn]) -> Plan:
    conversations = (replace(each, turns=tuple(map(change, each.turns))) for each in plan.conversations)
    return replace(plan, conversations=tuple(conversations))


def route(plan: Plan, workload: WorkloadConfig) -> Plan:
    """Applies `endpoint` and `stream`. A log's rows for embeddings or reranking keep their own endpoint."""
    for each in plan.endpoints:
        require_choice("A row's endpoint", each, ENDPOINTS)
    name = chosen_endpoint(workload, plan.endpoint)
    if workload.endpoint is None and name == plan.endpoint and workload.stream is None:
        return plan
    generating = [each for each in plan.endpoints if ENDPOINTS[each].generates]
    if workload.endpoint not in (None, *plan.endpoints) and not generating:
        raise UserError(
            f"workload.endpoint={name} can't send rows that are for {' and '.join(plan.endpoints)}"
        )
    if workload.stream and not (
        generating and ENDPOINTS[name if workload.endpoint else generating[0]].generates
    ):
        raise UserError(f"workload.stream=true has no effect on {name}, whose replies are never streamed")

    def routed(turn: Turn) -> Turn:
        own = turn.endpoint or plan.endpoint
        if (workload.endpoint or turn.endpoint is None) and ENDPOINTS[own].generates:
            own = name
        stream = turn.stream if workload.stream is None else None
        return replace(turn, endpoint=None if own == name else own, stream=stream)

    if len(plan.endpoints) > 1 or any(turn.endpoint or turn.stream is not None for turn in plan.turns()):
        plan = map_turns(plan, routed)
    return replace(plan, endpoint=name, stream=plan.stream if workload.stream is None else workload.stream)


def add_images(plan: Plan, workload: WorkloadConfig) -> Plan:
    """Each request that opens a context gets images of its own, which its later turns carry in their history."""
    width, height = length_bounds(workload.image_size)
    streams = count()

    def pictured(conversation: Conversation) -> Conversation:
        turns = (
            turn
            if turn.has_history and conversation.waits_for(index)
            else replace(turn, images=Images(workload.images, width, height, next(streams)))
            for index, turn in enumerate(conversation.turns)
        )
        return replace(conversation, turns=tuple(turns))

    if workload.images:
        plan = replace(plan, conversations=tuple(map(pictured, plan.conversations)))
    for turn in plan.turns():
        if ENDPOINTS[name := turn.endpoint or plan.endpoint].takes != "messages" and images_of(turn):
            raise UserError(f"The {name} endpoint takes no images: set workload.endpoint=chat")
    return plan


def add_giving_up(plan: Plan, workload: WorkloadConfig, seed: int) -> Plan:
    """Chooses the requests whose users give up. A larger share includes all the requests of a smaller one."""
    after_s, after_tokens = workload.cancel_after_s, workload.cancel_after_tokens
    if after_s is None and after_tokens is None:
        return plan
    streams = (
        turn.max_tokens and (plan.stream if turn.stream is None else turn.stream) for turn in plan.turns()
    )
    if after_tokens is not None and not any(streams):
        raise UserError(
            "workload.cancel_after_tokens counts the tokens of a stream, and these replies are not streamed. "
            "Use workload.cancel_after_s"
        )
    share = 1 if workload.cancel_share is None else workload.cancel_share
    chosen = (random_stream(seed, "giving_up").random(plan.num_requests) < share).tolist()
    is_chosen = iter(chosen)
    plan = map_turns(
        plan,
        lambda turn: (
            replace(turn, cancel_after_s=after_s, cancel_after_tokens=after_tokens)
            if next(is_chosen)
            else turn
        ),
    )
    limits = [f"{limit:g} {unit}" for limit, unit in ((after_s, "s"), (after_tokens, "tokens")) if limit]
    return plan.noting(
        f"Users give up on {sum(chosen):,} of {len(chosen):,} requests, if the reply has not ended "
        f"after {' or '.join(limits)}."
    )
