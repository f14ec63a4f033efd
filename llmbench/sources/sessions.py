"""Joins requests into conversations, and works out which request waited for which."""

import heapq
import math
from collections import deque
from collections.abc import Hashable, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import islice

from msgspec.structs import replace

from llmbench.core.plan import Conversation, Synthetic, Turn
from llmbench.sources.files import RowFile
from llmbench.sources.requests import Request

MAX_JOINED = 64
"""A request waits for at most this many others. If more came before it, it waits for the last ones to end."""


def join_sessions(requests: Sequence[Request]) -> list[Conversation]:
    """A request joins the one that it names in `after`, or else the others of its session.

    A conversation has one model and one label, so a session whose whole requests have two is two.
    """
    groups: dict[Hashable, list[Request]] = {}
    group_of: dict[str, Hashable] = {}
    for each in requests:
        labels = () if each.step or each.turns[0].has_history else (each.model, each.adapter, each.category)
        key: Hashable = each.id if each.session is None else (each.session, *labels)
        group_of[each.id] = key = group_of.get(each.after[0], key) if each.after else key
        groups.setdefault(key, []).append(each)
    return [_conversation(group) for group in groups.values()]


def _conversation(group: list[Request]) -> Conversation:
    first = group[0]
    names_steps = first.step or any(each.after for each in group)
    is_timed = not names_steps and all(each.turns[0].at_s is not None for each in group)
    if is_timed:
        group.sort(key=lambda each: each.start_s)
    first, ends_s = group[0], [each.end_s for each in group]
    waits: list[tuple[int, ...]]
    if names_steps:
        index_of = {each.id: index for index, each in enumerate(group)}
        waits = [tuple(index_of[name] for name in each.after or () if name in index_of) for each in group]
    elif is_timed and math.inf not in ends_s and not any(each.turns[0].has_history for each in group):
        waits = _ended_before([each.start_s for each in group], ends_s)
    else:
        waits = [(), *((index,) for index in range(len(group) - 1))]

    turns, last_turns = list[Turn](), list[int]()
    for request, earlier in zip(group, waits, strict=True):
        after = tuple(map(last_turns.__getitem__, earlier))
        free_s = max(map(ends_s.__getitem__, earlier)) if earlier else first.start_s
        turn = _following(request, free_s, waits=bool(after))
        turns += [
            replace(turn, after=None if not turns or after == (len(turns) - 1,) else after),
            *request.turns[1:],
        ]
        last_turns.append(len(turns) - 1)
    return Conversation(first.id, tuple(turns), first.category, first.adapter, model=first.model)


def _following(request: Request, free_s: float, *, waits: bool) -> Turn:
    """The request's first turn, with its pause since `free_s`, when those that it waits for had ended."""
    turn = request.turns[0]
    if turn.at_s is not None and not turn.think_s and free_s < math.inf:
        turn = replace(turn, think_s=round(max(turn.at_s - free_s, 0.0), 6))
    if waits and request.after_tool:  # an agent goes on when its tools end, and not by the clock
        turn = replace(turn, at_s=None)
    if waits and request.added_tokens and isinstance(turn.prompt, Synthetic):
        turn = replace(turn, prompt=Synthetic(request.added_tokens, turn.prompt.stream, follows=True))
    return turn


def _ended_before(starts_s: list[float], ends_s: list[float]) -> list[tuple[int, ...]]:
    """Each waits for those that had ended. Requests that overlapped in the log run in parallel again."""
    running: list[tuple[float, int]] = []
    unjoined: deque[int] = deque(maxlen=MAX_JOINED)
    waits: list[tuple[int, ...]] = []
    for index, start_s in enumerate(starts_s):
        while running and running[0][0] <= start_s:
            ended = heapq.heappop(running)[1]
            while unjoined and ends_s[unjoined[0]] <= starts_s[ended]:
                unjoined.popleft()  # `ended` has already waited for it
            unjoined.append(ended)
        waits.append(tuple(reversed(unjoined)))
        heapq.heappush(running, (ends_s[index], index))
    return waits


def order_steps(file: RowFile, requests: list[Request]) -> list[Request]:
    """Puts each session's steps after those that they wait for, and turns the names in `after` into ids."""
    if not any(each.step for each in requests):
        return requests
    sessions: dict[Hashable, list[Request]] = {}
    for each in requests:
        sessions.setdefault(each.row if each.session is None else each.session, []).append(each)
    return [each for group in sessions.values() for each in _ordered(file, group)]


def _ordered(file: RowFile, group: list[Request]) -> list[Request]:
    """A step with no `after` waits for the row above it."""
    steps: dict[str, Request] = {}
    waits: dict[str, list[str]] = {}
    for each in group:
        if (step := str(each.step)) in steps:
            raise file.error(each.row, None, f"the step {step!r} appears twice in its session")
        waits[step] = list(islice(reversed(steps), 1)) if each.after is None else each.after
        steps[step] = each
    for step, earlier in waits.items():
        for unknown in set(earlier) - steps.keys():
            raise file.error(steps[step].row, "after", f"{unknown!r} is not a step of the row's session")
        steps[step].after = [steps[each].id for each in earlier]
    try:
        order = [steps[step] for step in TopologicalSorter(dict.fromkeys(steps, ()) | waits).static_order()]
    except CycleError as error:
        cycle = " and ".join(dict.fromkeys(error.args[1]))
        raise file.error(group[0].row, "after", f"the steps {cycle[:200]} wait for each other") from None
    first = min((each for each in order if not each.after), key=lambda each: each.start_s)
    return [first, *(each for each in order if each is not first)]
