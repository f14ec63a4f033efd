"""How far a simulated run can be trusted: its uncertainty, and whether it stayed within the profile's range.

The uncertainty is stated as a slower and a faster server. Running the same plan on both gives each figure's range,
which widens near capacity by itself.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from llmbench.predict.asks import Ask
from llmbench.predict.model import OF_PROMPTS, Floats, work_of
from llmbench.predict.profile import Profile
from llmbench.predict.traffic import Fleet

STANDARD_ERRORS = 2
LENGTH_SLACK = 1.25  # costs are smooth in the lengths
LOAD_SLACK = 1.1  # but a limit may lie just past the fullest step that was seen
RARE = 0.02  # this share of the decoded tokens may come from steps beyond the range
MOST_SPREAD = 0.1
MOST_UNCHECKED_REUSE = 0.05
ROWS_AT_ONCE = 50_000


@dataclass(frozen=True)
class Doubt:
    prompts: float
    decoding: float
    """The server may take this many times as long as the model for each, or be as many times quicker."""
    beyond: list[str]
    """How the run left the profile's range."""

    def slower(self, fleet: Fleet) -> Fleet:
        return replace(fleet, model=fleet.model.scaled(self.prompts, self.decoding))

    def faster(self, fleet: Fleet) -> Fleet:
        return replace(
            fleet, model=fleet.model.scaled(1 / self.prompts, 1 / self.decoding), is_cache_endless=True
        )


def lengths_beyond(profile: Profile, asks: Sequence[Sequence[Ask]]) -> list[str]:
    """How the plan leaves the profile's range, at any load."""
    prompt = max(ask.prompt for row in asks for ask in row)
    context = max(ask.prompt + ask.output for row in asks for ask in row)
    found = []
    if prompt > LENGTH_SLACK * profile.range.prompt_tokens:
        found.append(
            f"a prompt has {prompt:,} tokens, and the profile saw at most {profile.range.prompt_tokens:,}"
        )
    elif context > LENGTH_SLACK * profile.range.context_tokens:
        found.append(
            f"a prompt and its answer have {context:,} tokens, and the profile saw at most "
            f"{profile.range.context_tokens:,}"
        )
    if profile.prefix_cache is None and (reuse := _reuse(asks)) > MOST_UNCHECKED_REUSE:
        found.append(
            f"{reuse:.0%} of the input repeats, and the profile never saw whether the server caches it"
        )
    return found


def _reuse(asks: Sequence[Sequence[Ask]]) -> float:
    seen: set[int] = set()
    reused = total = 0
    for row in asks:
        for ask in row:
            reused += max((end for key, end in ask.prefix if key in seen), default=0)
            total += ask.prompt
            seen.update(key for key, _ in ask.prefix)
    return reused / total


def doubt_of(profile: Profile, logs: Sequence[Floats]) -> Doubt:
    """`logs` are those of the replicas in a run of the profile's own model."""
    log = np.concatenate(logs)
    work = sum(
        work_of(log[at : at + ROWS_AT_ONCE]).sum(axis=0) for at in range(0, len(log) + 1, ROWS_AT_ONCE)
    )
    times_s = np.array([each.vector for each in profile.alternatives]) * work

    def spread(part: Floats) -> float:
        return float(part.std() / part.mean()) if part.any() else 0.0

    beyond = list(_load_beyond(profile, log))
    if not beyond and (whole := spread(times_s.sum(axis=1))) > MOST_SPREAD:
        beyond.append(
            f"the profile saw no requests of this shape at this load, and costs that fit it equally well differ here "
            f"by ±{STANDARD_ERRORS * whole:.0%}"
        )
    prompts = math.hypot(profile.speed_error, spread(times_s[:, OF_PROMPTS].sum(axis=1)), profile.ttft_error)
    decoding = math.hypot(profile.speed_error, spread(times_s[:, ~OF_PROMPTS].sum(axis=1)))
    return Doubt(math.exp(STANDARD_ERRORS * prompts), math.exp(STANDARD_ERRORS * decoding), beyond)


def _load_beyond(profile: Profile, log: Floats) -> Iterator[str]:
    steps, running, contexts = log[:, 2:5].T
    rules, seen, tokens = profile.model.rules, profile.range, steps * running
    for amounts, most, limit, unit in (
        (running, seen.running, rules.requests, "requests"),
        (contexts / steps, seen.held_tokens, rules.kv, "tokens of context"),
    ):
        # Below a known limit the server has no surprise left, and only its costs are less sure.
        slack = 2 * LENGTH_SLACK if limit else LOAD_SLACK
        if tokens[amounts > slack * most].sum() > RARE * tokens.sum():
            yield f"a replica holds up to {amounts.max():,.0f} {unit} at once, and the profile saw at most {most:,}"
