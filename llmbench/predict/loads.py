"""What a client saw of one load on a server, and what the model makes of the same load."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from llmbench.core.records import Record
from llmbench.measure.tabulation import SAME_BURST_MS
from llmbench.predict.model import Floats, Model
from llmbench.predict.server import Clock, Request, Server

Mask = NDArray[np.bool_]
Integers = NDArray[np.int64]

LEAST_GAIN = 1.1  # servers without speculation also join a few tokens into one chunk, as in a long character
LONGEST_HANDOVER_S = 0.05
EXCERPT_REQUESTS = 750
LEAD_IN_LIFETIMES = 3


@dataclass(frozen=True, eq=False)
class Load:
    """Requests in order of sending. A latency that is not known is NaN, and its request still counts as load."""

    name: str
    sent_s: Floats
    prompt: Integers
    output: Integers
    ttft_s: Floats
    e2el_s: Floats
    cached: Integers
    gain: Floats
    """The tokens that each step gave."""
    replica: Integers
    follows: Integers
    """The request whose end let this one go, as in a closed loop, or -1."""
    pause_s: Floats
    """The time from that end to this request."""

    def __len__(self) -> int:
        return len(self.sent_s)

    @property
    def first_s(self) -> Floats:
        return self.sent_s + self.ttft_s

    @property
    def last_s(self) -> Floats:
        return self.sent_s + self.e2el_s

    @property
    def is_timed(self) -> Mask:
        return np.isfinite(self.ttft_s) | np.isfinite(self.e2el_s)

    @cached_property
    def usual_step_s(self) -> float:
        steps_s = (self.e2el_s - np.nan_to_num(self.ttft_s)) * self.gain / np.maximum(self.output - 1, 1)
        return float(np.median(steps_s[steps_s > 0])) if (steps_s > 0).any() else 0.0

    @cached_property
    def finds_company(self) -> Mask:
        """Whether an earlier request may still have been running when each was sent."""
        busy_until_s = np.maximum.accumulate(np.nan_to_num(self.last_s, nan=np.inf))
        return np.append(False, self.sent_s[1:] < busy_until_s[:-1])

    @cached_property
    def behind_s(self) -> Floats:
        """For how long the server had been behind with its prompts when each request got its first token.

        An error of 1% in the server's speed moves that token by 1% of this time, however short the request's own
        wait was.
        """
        since_s = self.sent_s.copy()
        for replica in np.unique(self.replica):
            own = np.flatnonzero(self.replica == replica)
            sent_s = self.sent_s[own]
            busy_until_s = np.maximum.accumulate(np.fmax(self.first_s[own], sent_s))
            starts = np.r_[True, sent_s[1:] > busy_until_s[:-1]]
            since_s[own] = np.maximum.accumulate(np.where(starts, sent_s, -np.inf))
        return self.first_s - np.where(self.follows < 0, since_s, self.sent_s)

    @cached_property
    def peaks(self) -> Floats:
        """The fields of `Peaks`."""
        return np.asarray(
            np.max([_peaks(self.rows(self.replica == each)) for each in set(self.replica)], axis=0)
        )

    def rows(self, kept: Mask) -> "Load":
        columns = {each.name: getattr(self, each.name)[kept] for each in fields(self)[1:]}
        places = np.where(kept, np.cumsum(kept) - 1, -1)
        follows = np.where(columns["follows"] < 0, -1, places[columns["follows"]])
        return Load(self.name, **columns | {"follows": follows})

    def timed_only(self, kept: Mask) -> "Load":
        """The same requests, without the latencies of the others."""
        return replace(
            self, ttft_s=np.where(kept, self.ttft_s, np.nan), e2el_s=np.where(kept, self.e2el_s, np.nan)
        )


def load_of(name: str, records: Iterable[Record], replicas: int = 1, *, speculates: bool = False) -> Load:
    """Records that name no replica are dealt to `replicas` in turn. A failed request counts for what it got."""
    places: dict[int | str, int] = {}
    rows = sorted(
        _row(each, speculates, places) for each in records if each.sent_s is not None and _lengths(each)
    )
    sent_s, prompt, output, ttft_s, e2el_s, cached, gain, replica, ended_s, is_timed = (
        np.array(rows, dtype=float).reshape(-1, 10).T
    )
    replica = np.where(replica < 0, np.arange(len(rows)) % replicas, replica)
    follows = _predecessors(sent_s, ended_s, is_timed == 0)
    prompt, output, cached, replica = (each.astype(np.int64) for each in (prompt, output, cached, replica))
    pause_s = np.maximum(sent_s - np.fmin(sent_s + e2el_s, ended_s)[follows], 0)
    return Load(name, sent_s, prompt, output, ttft_s, e2el_s, cached, gain, replica, follows, pause_s)


def excerpts(load: Load) -> list[Load]:
    """A fit simulates its loads hundreds of times, so a long one is cut to the parts that show the most.

    Those are the quietest part, a usual one, the busiest, and the one with the longest request. The requests that
    overlap a part stay as its load.
    """
    timed = np.flatnonzero(load.is_timed)
    if len(load) <= 4 * EXCERPT_REQUESTS or not len(timed):
        return [load]
    parts = np.array_split(timed, min(-(-len(load) // EXCERPT_REQUESTS), len(timed)))
    tokens, ends_s = load.prompt + load.output, np.fmax(np.fmax(load.last_s, load.first_s), load.sent_s)
    rates = [tokens[part[0] : part[-1] + 1].sum() / (np.ptp(load.sent_s[part]) + 1e-3) for part in parts]
    by_rate, longest = np.argsort(rates), np.argmax([tokens[part].max() for part in parts])
    found = []
    for place in sorted({*by_rate[[0, len(parts) // 2, -1]], longest}):
        part = parts[place]
        first = part[0]
        for _ in range(LEAD_IN_LIFETIMES):
            first = np.argmax(ends_s >= load.sent_s[first])
        is_near = (np.arange(len(load)) >= first) & (load.sent_s <= ends_s[part].max())
        excerpt = load.timed_only(np.isin(np.arange(len(load)), part)).rows(is_near)
        found.append(replace(excerpt, name=f"{load.name} from {load.sent_s[part[0]]:,.0f} s"))
    return found


def _lengths(record: Record) -> tuple[int, int] | None:
    prompt = record.prompt_tokens or record.asked_prompt_tokens
    output = record.output_tokens or len(record.chunk_ms) + record.untimed_chunks
    return (prompt, output) if prompt and output else None


def _row(record: Record, speculates: bool, places: dict[int | str, int]) -> tuple[float, ...]:
    """`places` numbers the replicas, which a router names."""
    prompt, output = _lengths(record) or (0, 0)
    is_ok = record.status == "ok"
    # Hidden reasoning comes before the first chunk, which then does not show when the prompt was done.
    ttft_ms = record.ttft_ms if is_ok and not record.hidden_reasoning_tokens else None
    latencies_s = (np.nan if ms is None else ms / 1000 for ms in (ttft_ms, record.e2el_ms if is_ok else None))
    return (
        *(record.sent_s or 0, prompt, output, *latencies_s, min(record.cached_tokens or 0, prompt - 1)),
        _gain(record, output) if speculates or record.acceptance else 1,
        -1 if record.replica is None else places.setdefault(record.replica, len(places)),
        np.nan if record.ended_s is None else record.ended_s,
        record.timed,
    )


def _gain(record: Record, output: int) -> float:
    if record.acceptance and record.acceptance.accepted_tokens is not None:
        steps = output - 1 - record.acceptance.accepted_tokens
    else:
        steps = int(np.count_nonzero(np.diff(record.chunk_ms) > SAME_BURST_MS)) + record.untimed_chunks
    return max((output - 1) / steps, 1) if steps > 0 else 1


def _predecessors(sent_s: Floats, ended_s: Floats, is_untimed: Mask) -> Integers:
    """A request without a time of its own was let go by the last end before it, if that end is near."""
    order = np.argsort(ended_s)
    follows, free, ends = np.full(len(sent_s), -1), [], 0
    for row in np.flatnonzero(is_untimed).tolist():
        while ends < len(order) and ended_s[order[ends]] <= sent_s[row]:
            free.append(order[ends])
            ends += 1
        if free and free[-1] < row and sent_s[row] - ended_s[free[-1]] < LONGEST_HANDOVER_S:
            follows[row] = free.pop()
    return follows


@dataclass(frozen=True)
class Replay:
    """A load as the model serves it. Each array has a value for each request, and each replica has a log."""

    arrived_s: Floats
    backlog_s: Floats
    first_s: Floats
    last_s: Floats
    ttft_s: Floats
    e2el_s: Floats
    logs: Sequence[Floats]


def replay(model: Model, load: Load) -> Replay:
    clock, replicas, pauses_s = Clock(), load.replica.tolist(), load.pause_s.tolist()
    next_of = {before: row for row, before in enumerate(load.follows.tolist()) if before >= 0}

    def on_end(request: Request) -> None:
        if (row := next_of.get(request.owner)) is not None:
            clock.at(clock.now_s + pauses_s[row], servers[replicas[row]].send, requests[row])

    servers = [Server(model, clock, on_end) for _ in range(max(replicas) + 1)]
    columns = (load.prompt.tolist(), load.output.tolist(), range(len(load)), load.gain.tolist())
    requests = list(map(Request, *columns, load.cached.tolist()))
    for row in np.flatnonzero(load.follows < 0).tolist():
        clock.run(sent_s := float(load.sent_s[row]))
        clock.now_s = sent_s
        servers[replicas[row]].send(requests[row])
    clock.run()
    arrived_s, backlog_s, first_s, last_s = np.array(
        [(each.arrived_s, each.backlog_s, each.first_s, each.last_s) for each in requests]
    ).T
    sent_s, logs = arrived_s - model.costs.delay_s, [server.log for server in servers]
    return Replay(arrived_s, backlog_s, first_s, last_s, first_s - sent_s, last_s - sent_s, logs)


@dataclass(frozen=True)
class Peaks:
    """The most that one replica was seen to hold at once."""

    running: int = 0
    held_tokens: int = 0
    reserved_tokens: int = 0
    """The running requests' prompts and whole answers."""


def peaks_of(loads: Iterable[Load]) -> Peaks:
    return Peaks(*(round(each) for each in np.max([each.peaks for each in loads], axis=0)))


def _peaks(load: Load) -> list[float]:
    """Looks at the moments of first tokens, since a scheduler admits nobody while a preempted request waits."""
    if not len(known := np.flatnonzero(np.isfinite(load.ttft_s))):
        return [0, 0, 0]
    load = load.rows(np.arange(len(load)) <= known[-1])
    # A request without a TTFT is taken to have begun between its neighbours.
    first_s = np.maximum(np.interp(np.arange(len(load)), known, load.first_s[known], 0), load.sent_s)
    step_s = load.usual_step_s
    last_s = np.where(np.isfinite(load.e2el_s), load.last_s, first_s + step_s * (load.output - 1) / load.gain)
    # A request that ends and one that starts in the same step may reach the client in either order.
    last_s = np.maximum(last_s - step_s / 2, first_s + 1e-6)
    rate = load.output / np.maximum(last_s - first_s, 1e-3)
    starts, ends = np.argsort(first_s), np.argsort(last_s)
    ended = np.searchsorted(last_s[ends], first_s[starts])

    def total(values: Floats | Integers) -> Floats:
        """The sum over the requests that are running, at each first token."""
        return np.asarray(np.cumsum(values[starts]) - np.r_[0, np.cumsum(values[ends])][ended], dtype=float)

    held = total(load.prompt - rate * first_s) + total(rate) * first_s[starts]
    return [total(np.ones(len(load))).max(), held.max(), total(load.prompt + load.output).max()]
