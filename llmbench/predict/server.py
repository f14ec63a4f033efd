"""The model's server, in simulated time.

While nothing joins or leaves the batch, the steps' lengths form an arithmetic series. The server jumps over such a
stretch at once, so a request takes a few events however long its answer is.
"""

import math
from array import array
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count
from typing import Any

import numpy as np

from llmbench.predict.model import LOG_COLUMNS, PROMPT_BANDS, RUNNING_BANDS, Floats, Model, banded

Prefix = Sequence[tuple[int, int]]
"""The parts of a prompt that other requests may share: for each, a key and the prompt's tokens up to its end."""


class Clock:
    def __init__(self) -> None:
        self.now_s = 0.0
        self._events: list[tuple[float, int, Callable[[Any], object], Any]] = []
        self._order = count()

    def at(self, time_s: float, action: Callable[[Any], object], argument: Any = None) -> None:
        heappush(self._events, (time_s, next(self._order), action, argument))

    def run(self, until_s: float = math.inf) -> bool:
        """Returns whether events remain."""
        events = self._events
        while events and events[0][0] <= until_s:
            self.now_s, _, action, argument = heappop(events)
            action(argument)
        return bool(events)


@dataclass(slots=True, eq=False)
class Request:
    prompt: int
    output: int
    owner: Any = None
    """Whatever the sender needs when the request ends."""
    gain: float = 1.0
    """The tokens that each step gives it, which speculation raises above 1."""
    cached: int = 0
    prefix: Prefix = ()
    """Its last part may reach into the answer, which the next turn of a conversation repeats."""
    arrived_s: float = math.nan
    backlog_s: float = math.nan
    """Since when the server had been behind with its prompts, without a break, when this request arrived."""
    first_s: float = math.nan
    last_s: float = math.nan
    token_s: list[Sequence[float]] = field(default_factory=list)
    made: float = 0.0
    computed: float = 0.0
    pinned: float = 0.0
    first_step: int = 0
    joined: int = 0
    """The count of decoding steps when it last began to decode."""
    leaves: int = -1


class PrefixCache:
    """Keeps prefixes in the room that running requests leave, and drops the least recently used first."""

    def __init__(self, tokens: float) -> None:
        self._room, self._used = tokens, 0
        self._parts: OrderedDict[int, int] = OrderedDict()

    def match(self, prefix: Prefix) -> int:
        found = 0
        for key, end in prefix:
            if key not in self._parts:
                break
            found = end
        return found

    def keep(self, prefix: Prefix, tokens: float) -> None:
        starts = [0, *(end for _, end in prefix)]
        for index in reversed(range(len(prefix))):  # so that a prefix is dropped from its end
            key, end = prefix[index]
            if end <= tokens:
                self._used += end - starts[index] - self._parts.pop(key, 0)
                self._parts[key] = end - starts[index]

    def make_room(self, held: float) -> None:
        while self._parts and self._used + held > self._room:
            self._used -= self._parts.popitem(last=False)[1]


class Server:
    """One replica. `on_end` is called with each request as it ends. Only `times_tokens` fills `token_s`."""

    def __init__(
        self,
        model: Model,
        clock: Clock,
        on_end: Callable[[Request], None],
        cache: PrefixCache | None = None,
        *,
        times_tokens: bool = False,
    ) -> None:
        self._costs, self._rules, self._clock = model.costs, model.rules, clock
        self._on_end, self._cache = on_end, cache
        self._running_s = banded(RUNNING_BANDS, model.costs.running_s)
        self._prompt_s = banded(PROMPT_BANDS, model.costs.prompt_token_s)
        self._slots = model.rules.requests or math.inf
        self._budget = model.rules.budget or math.inf
        self._kv = model.rules.kv or math.inf
        self.waiting: deque[Request] = deque()
        self._prefilling: list[Request] = []
        self._decoding: dict[Request, None] = {}  # in order of admission
        self._leaving: list[tuple[int, int, Request]] = []
        self._order = count()
        self._contexts = self._growth = self._pinned = 0.0
        self._steps = self._decode_steps = 0
        self._step_ends_s = array("d") if times_tokens else None
        self._backlog_s = 0.0
        self._aborted: list[Request] = []
        # The stretch in progress. `_version` tells its event from those of stretches that were cut short.
        self._chunks: list[tuple[Request, float]] = []
        self._start_s = self._first_step_s = self._rise_s = self._attention = self._prompt_tokens = 0.0
        self._length = self._version = self._batch = 0
        self._log = array("d")
        self.in_flight = self.preemptions = 0

    @property
    def running(self) -> int:
        return len(self._decoding) + len(self._prefilling)

    @property
    def held_tokens(self) -> float:
        return self._pinned if self._rules.reserves_kv else self._pinned + self._contexts

    @property
    def log(self) -> Floats:
        """A row of `LOG_COLUMNS` for each stretch so far."""
        return np.array(self._log).reshape(-1, len(LOG_COLUMNS))

    def send(self, request: Request) -> None:
        self.in_flight += 1
        self._clock.at(self._clock.now_s + self._costs.delay_s, self._arrive, request)

    def abort(self, request: Request) -> None:
        """The request ends with the current step, unless it has ended by then."""
        self._clock.at(self._clock.now_s + self._costs.delay_s, self._note_abort, request)

    def _note_abort(self, request: Request) -> None:
        if math.isnan(request.last_s):
            self._aborted.append(request)
            self._cut(self._steps_begun())

    def _arrive(self, request: Request) -> None:
        request.arrived_s = self._clock.now_s
        if not (self.waiting or self._prefilling):
            self._backlog_s = request.arrived_s
        request.backlog_s = self._backlog_s
        self.waiting.append(request)
        if not self._length:
            self._begin()
            return
        missed = self._steps_begun() + self._rules.plans_ahead
        request.first_step = self._steps + missed
        if len(self.waiting) == 1:
            self._cut(missed)

    def _steps_begun(self) -> int:
        """Solves `_stretch_s(steps) = the time that has passed`, and rounds up."""
        if self._length <= 1:
            return 1
        passed_s, linear_s = self._clock.now_s - self._start_s, self._first_step_s - self._rise_s / 2
        steps = 2 * passed_s / (linear_s + math.sqrt(linear_s**2 + 2 * self._rise_s * passed_s))
        return min(int(steps) + 1, self._length)

    def _stretch_s(self, steps: int) -> float:
        return steps * (self._first_step_s + self._rise_s * (steps - 1) / 2)

    def _cut(self, steps: int) -> None:
        if steps < self._length:
            self._schedule(steps)

    def _schedule(self, steps: int) -> None:
        self._length, self._version = steps, self._version + 1
        self._clock.at(self._start_s + self._stretch_s(steps), self._end, self._version)

    def _begin(self) -> None:
        costs, preempts = self._costs, not self._rules.reserves_kv
        was_full = False
        while preempts and self._pinned + self._contexts + self._growth > self._kv and self.running > 1:
            self._preempt()
            was_full = True
        self._chunks = self._fill(may_admit=not was_full) if self._prefilling or self.waiting else []
        self._batch = batch = 0 if self._chunks and self._rules.prefills_first else len(self._decoding)
        self._start_s, self._rise_s = self._clock.now_s, costs.context_s * self._growth
        step_s = costs.step_s + (self._running_s(batch) + costs.context_s * self._contexts if batch else 0)
        self._prompt_tokens = self._attention = 0.0
        if self._chunks:
            for request, size in self._chunks:
                self._prompt_tokens += size
                self._attention += size * (request.computed + size / 2)
            step_s += costs.prefill_s + costs.chunk_s * len(self._chunks) + costs.rider_s * batch
            step_s += costs.attention_s * self._attention + self._prompt_s(self._prompt_tokens)
        self._first_step_s = max(step_s, 1e-6)
        if self._chunks:
            self._schedule(1)
        elif batch:
            self._schedule(self._steps_until_change())

    def _steps_until_change(self) -> int:
        while self._leaving[0][2].leaves != self._leaving[0][0]:  # it was preempted or aborted
            heappop(self._leaving)
        steps: float = self._leaving[0][0] - self._decode_steps
        if not self._rules.reserves_kv and self._kv < math.inf and self._batch > 1:
            steps = min(steps, (self._kv - self.held_tokens) // self._growth)
        if self.waiting and self.waiting[0].first_step > self._steps:
            steps = 1
        return max(int(steps), 1)

    def _fill(self, *, may_admit: bool) -> list[tuple[Request, float]]:
        """Shares the step's budget among the prompts, and admits waiting requests while there is room."""
        room = self._budget - (0 if self._rules.prefills_first else len(self._decoding))
        chunks: list[tuple[Request, float]] = []
        while room > 0 and (len(chunks) < len(self._prefilling) or (may_admit and self._admit())):
            request = self._prefilling[len(chunks)]
            size = min(room, request.prompt + request.made - request.computed)
            chunks.append((request, size))
            room -= size
        return chunks

    def _admit(self) -> bool:
        if not self.waiting:
            return False
        request, running, reserves = self.waiting[0], self.running, self._rules.reserves_kv
        needed = request.prompt + (request.output if reserves else request.made)
        held = self.held_tokens + needed + (0 if reserves else self._growth)
        if running and (running >= self._slots or held > self._kv or request.first_step > self._steps):
            return False
        if self._cache and not request.made:
            self._cache.make_room(held - needed)
            request.cached = min(self._cache.match(request.prefix), request.prompt - 1)
        request.computed, request.pinned = request.cached, needed
        self._pinned += needed
        self._prefilling.append(self.waiting.popleft())
        return True

    def _end(self, version: int) -> None:
        if version != self._version:
            return
        now_s, steps, batch = self._clock.now_s, self._length, self._batch
        contexts = steps * (self._contexts + self._growth * (steps - 1) / 2) if batch else 0
        work = (steps, batch, contexts, self._prompt_tokens, len(self._chunks), self._attention)
        self._log.extend((self._start_s, now_s, *work))
        self._steps, self._length = self._steps + steps, 0
        ended = self._decode(steps) if batch else []
        for request, size in self._chunks:
            request.computed += size
            if request.computed >= request.prompt + request.made - 1e-6 and not self._start_decoding(request):
                ended.append(request)
        if self._aborted:
            ended += [each for each in self._aborted if each not in ended and self._withdraw(each)]
            self._aborted.clear()
        for request in ended:
            request.last_s = now_s
            self.in_flight -= 1
            if self._cache:
                self._cache.keep(request.prefix, request.prompt + request.made)
        self._begin()
        for request in ended:
            self._on_end(request)

    def _decode(self, steps: int) -> list[Request]:
        """Gives the batch its tokens, and returns the requests that are complete."""
        if self._step_ends_s is not None:
            start_s, step_s, half_s = self._start_s, self._first_step_s, self._rise_s / 2
            self._step_ends_s.extend([start_s + n * (step_s + half_s * (n - 1)) for n in range(1, steps + 1)])
        self._decode_steps += steps
        self._contexts += steps * self._growth
        ended = []
        while self._leaving and self._leaving[0][0] <= self._decode_steps:
            leaves, _, request = heappop(self._leaving)
            if request.leaves == leaves:
                self._withdraw(request)
                ended.append(request)
        return ended

    def _start_decoding(self, request: Request) -> bool:
        """The prompt's last chunk gives a token. Returns whether the request needs more."""
        if not request.made:
            request.first_s = self._clock.now_s
            if self._cache:
                self._cache.keep(request.prefix, request.prompt)
        request.made += 1
        if self._step_ends_s is not None:
            request.token_s.append((self._clock.now_s,))
        if request.made >= request.output:
            return not self._withdraw(request)
        self._prefilling.remove(request)
        if not self._rules.reserves_kv:
            self._pinned, request.pinned = self._pinned - request.pinned, 0
        request.joined = self._decode_steps
        request.leaves = request.joined + max(
            math.ceil((request.output - request.made) / request.gain - 1e-6), 1
        )
        heappush(self._leaving, (request.leaves, next(self._order), request))
        self._decoding[request] = None
        self._contexts += request.prompt + request.made
        self._growth += request.gain
        return True

    def _withdraw(self, request: Request) -> bool:
        """Takes a request out of the server, and returns whether it was there."""
        if request in self._decoding:
            del self._decoding[request]
            request.made += (self._decode_steps - request.joined) * request.gain
            self._contexts -= request.prompt + request.made
            self._growth -= request.gain
            request.leaves = -1
            if self._step_ends_s is not None:
                request.token_s.append(self._step_ends_s[request.joined :])
        elif request in self._prefilling:
            self._prefilling.remove(request)
        elif request in self.waiting:
            self.waiting.remove(request)
        else:
            return False
        self._pinned, request.pinned = self._pinned - request.pinned, 0
        return True

    def _preempt(self) -> None:
        """The newest request gives up its KV cache, and computes its tokens again when there is room."""
        request = self._prefilling[-1] if self._prefilling else next(reversed(self._decoding))
        self._withdraw(request)
        self.waiting.appendleft(request)
        self.preemptions += 1
