"""Rough arithmetic on a profile and a workload, which sizes the simulations of a search."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from llmbench.predict.asks import Ask
from llmbench.predict.profile import Profile

# A long run has at least so many conversations, and lasts so many of their lifetimes.
CONVERSATIONS, LIFETIMES = 8000, 60
MOST_CONVERSATIONS, LEAST_LIFETIMES = 100_000, 10
CLOSED_LOOP_SHARE = 0.25  # of a long run: without random arrivals, a load settles sooner


@dataclass(frozen=True)
class Pace:
    profile: Profile
    prompt: float
    output: float
    turns: float
    """The means of a request's tokens, and of a conversation's requests."""

    @classmethod
    def of(cls, profile: Profile, asks: Sequence[Sequence[Ask]]) -> "Pace":
        requests = [ask for row in asks for ask in row]
        means = fmean(each.prompt for each in requests), fmean(each.output for each in requests)
        return cls(profile, *means, len(requests) / len(asks))

    @property
    def full_batch(self) -> int:
        return self.profile.full_batch(self.prompt + self.output / 2)

    def lifetime_s(self, batch: int) -> float:
        """How long a conversation takes on a replica that runs so many at once."""
        costs, steps = self.profile.model.costs, self.output / fmean(self.profile.tokens_per_step)
        decoding_s = steps * costs.decode_step_s(batch, self.prompt + self.output / 2)
        return self.turns * (decoding_s + batch * costs.prompt_s(self.prompt))

    @property
    def full_rate(self) -> float:
        """The conversations that a full replica completes each second."""
        return self.full_batch / self.lifetime_s(self.full_batch)

    def open_loop_s(self, rate: float, share: float = 1) -> float:
        """How long a run at this rate must last for its queue to settle. A scout takes a `share` of that."""
        return _long_s(rate, self.lifetime_s(self.full_batch), share)

    def closed_loop_s(self, users: float, replicas: int, share: float = 1) -> float:
        batch = min(self.full_batch, math.ceil(users / replicas))
        rate = min(batch * replicas, users) / self.lifetime_s(batch)
        return _long_s(rate, users / rate, share * CLOSED_LOOP_SHARE)


def _long_s(rate: float, lifetime_s: float, share: float) -> float:
    wanted_s = max(share * CONVERSATIONS / rate, max(share * LIFETIMES, LEAST_LIFETIMES) * lifetime_s)
    return min(wanted_s, share * MOST_CONVERSATIONS / rate)
