"""What a run's traffic costs, from the prices in its config."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from llmbench.measure.table import Floats, Mask, RequestTable

MILLION = 1e6
HOUR_S = 3600
NEGLIGIBLE_SHARE = (
    0.01  # of the input: a cache that serves only a chat template's preamble changes no decision
)


@dataclass(frozen=True)
class Bill:
    usd: float | None = None
    unknown: str | None = None
    """Why there is no figure although there are prices."""


@dataclass(frozen=True)
class Prices:
    usd_per_hour: float | None = None
    gpus: float | None = None
    usd_per_million_input_tokens: float | None = None
    usd_per_million_output_tokens: float | None = None
    usd_per_million_cached_tokens: float | None = None
    usd_per_million_cache_write_tokens: float | None = None
    long_prompt_tokens: int | None = None
    long_prompt_input_factor: float = 1.0
    long_prompt_output_factor: float = 1.0
    replicas: int = 1
    """`usd_per_hour` and `gpus` are those of one replica."""

    @classmethod
    def of(cls, engine: Mapping[str, Any]) -> "Prices":
        """From the `engine` group of a saved config."""
        given = {each.name: value for each in fields(cls) if (value := engine.get(each.name)) is not None}
        simulated = engine["replicas"] if engine.get("name") == "predicted" else 1
        return cls(
            **given | {"replicas": len(url) if isinstance(url := engine.get("url"), list) else simulated}
        )

    def of_group(self, kind: str) -> "Prices":
        """An hourly price cannot be split among groups that share it, such as tenants or a router's replicas."""
        if kind == "replica" and self.replicas > 1:
            return replace(self, replicas=1)
        return self if kind == "stage" else replace(self, usd_per_hour=None, gpus=None)

    @property
    def is_per_token(self) -> bool:
        return self.usd_per_million_input_tokens is not None or self.usd_per_million_output_tokens is not None

    @property
    def is_set(self) -> bool:
        return self.usd_per_hour is not None or self.is_per_token

    @property
    def total_gpus(self) -> float | None:
        return self.gpus and self.gpus * self.replicas

    def rent_usd(self, duration_s: float | None) -> float | None:
        if self.usd_per_hour is None or duration_s is None:
            return None
        return self.usd_per_hour * self.replicas * duration_s / HOUR_S

    def bill(self, duration_s: float | None, traffic: RequestTable, shares: Floats) -> Bill:
        """What the provider would charge. `shares` has the part of each request that falls in the measured time."""
        if not self.is_per_token:
            return Bill(self.rent_usd(duration_s))
        billed = _is_billed(traffic)
        prompt, cached, written = (each[billed] for each in _input_tokens(traffic))
        if self.usd_per_million_input_tokens != 0 and np.isnan(prompt).any():
            return Bill(
                unknown="The server did not count the input tokens of every request, so they have no cost."
            )
        if (cached > prompt).any():
            return Bill(unknown="The server counts more cached tokens than input tokens.")
        is_long = prompt > (self.long_prompt_tokens or np.inf)
        input_weights = shares[billed] * np.where(is_long, self.long_prompt_input_factor, 1)
        output_weights = shares[billed] * np.where(is_long, self.long_prompt_output_factor, 1)
        inputs = (float(np.nansum(each * input_weights)) for each in (prompt, cached, written))
        return self._charge(float(np.nansum(traffic["output_tokens"][billed] * output_weights)), *inputs)

    def _charge(self, output: float, prompt: float, cached: float, written: float) -> Bill:
        tokens = {
            "input": prompt - cached - written,
            "output": output,
            "cache_write": written,
            "cached": cached,
        }
        prices = {kind: getattr(self, f"usd_per_million_{kind}_tokens") for kind in tokens}
        for kind in ("input", "output"):
            if tokens[kind] and prices[kind] is None:
                key = f"engine.usd_per_million_{kind}_tokens"
                return Bill(unknown=f"The {kind} tokens have no price. Set {key}, to 0 if they are free.")
        unpriced = [kind for kind in tokens if prices[kind] is None]
        prices |= dict.fromkeys(unpriced, prices["input"] or 0)
        usd = sum(tokens[kind] * prices[kind] for kind in tokens) / MILLION
        missing = [kind for kind in unpriced if tokens[kind] > NEGLIGIBLE_SHARE * prompt]
        if not missing or self.usd_per_million_input_tokens == 0:
            return Bill(usd)
        keys = " and ".join(f"engine.usd_per_million_{kind}_tokens" for kind in missing)
        if (
            "cache_write" in missing
        ):  # a write costs more than plain input, so the input's price bounds nothing
            share = sum(tokens[kind] for kind in missing) / prompt
            return Bill(
                unknown=f"{share:.0%} of the input went through the cache, and has no price. Set {keys}."
            )
        return Bill(
            unknown=f"{cached / prompt:.0%} of the input was served from the cache, and has no price. At the full "
            f"input price, which is an upper bound, the measured load would cost ${usd:.3g}. Set {keys}."
        )


def _is_billed(traffic: RequestTable) -> Mask:
    """A provider also charges for a request that its user left, and for any other reply that it had begun."""
    was_left = traffic.has("status", "gave_up", "cancelled") & np.isfinite(traffic["sent_s"])
    had_begun = traffic.has("status", "timeout") & (traffic["http_status"] == 200)
    was_counted = np.isfinite(traffic["prompt_tokens"])
    return np.asarray(traffic.ok | was_counted | had_begun | (was_left & ~(traffic["http_status"] >= 400)))


def _input_tokens(traffic: RequestTable) -> tuple[Floats, Floats, Floats]:
    """Each request's whole input, and the parts that were read from the cache and written to it.

    A stream that was cut has no usage. Its input is the length that was asked for, or else it is estimated from
    its size in bytes. It uses the cache as much as the counted requests did.
    """
    counted = np.isfinite(prompt := traffic["prompt_tokens"])
    total, size = prompt[counted].sum(), traffic["request_bytes"]
    estimate = traffic["asked_prompt_tokens"]
    if total:
        by_size = size * total / (np.nansum(size[counted]) or np.nan)
        estimate = np.where(np.isnan(estimate), np.nan_to_num(by_size, nan=total / counted.sum()), estimate)
    prompt = np.where(counted | traffic.ok, prompt, estimate)

    def part(column: str) -> Floats:
        own = np.nan_to_num(traffic[column])
        return np.where(counted, own, prompt * own[counted].sum() / (total or 1))

    return prompt, part("cached_tokens"), part("cache_write_tokens")
