"""What a run's traffic costs, from the prices in its config."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

MILLION = 1e6
HOUR_S = 3600


@dataclass(frozen=True)
class Prices:
    usd_per_hour: float | None = None
    gpus: float | None = None
    usd_per_million_input_tokens: float | None = None
    usd_per_million_output_tokens: float | None = None
    replicas: int = 1
    """`usd_per_hour` and `gpus` are those of one replica."""

    @classmethod
    def of(cls, engine: Mapping[str, Any]) -> "Prices":
        """From the `engine` group of a saved config."""
        url = engine.get("url")
        keys = ("usd_per_hour", "gpus", "usd_per_million_input_tokens", "usd_per_million_output_tokens")
        return cls(
            **{key: engine.get(key) for key in keys}, replicas=len(url) if isinstance(url, list) else 1
        )

    def of_group(self, kind: str) -> "Prices":
        """An hourly price cannot be split among groups that use the server at the same time, such as tenants."""
        if kind == "replica":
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

    def cost_usd(
        self, duration_s: float | None, tokens_in: float | None, tokens_out: float | None
    ) -> float | None:
        if self.usd_per_hour is not None:
            return None if duration_s is None else self.usd_per_hour * self.replicas * duration_s / HOUR_S
        if not self.is_per_token:
            return None
        input_usd = (tokens_in or 0) * (self.usd_per_million_input_tokens or 0)
        return (input_usd + (tokens_out or 0) * (self.usd_per_million_output_tokens or 0)) / MILLION

    def missing_price(self, tokens_in: float | None, tokens_out: float | None) -> str | None:
        if not self.is_per_token:
            return None
        for side, tokens in (("input", tokens_in), ("output", tokens_out)):
            if tokens and getattr(self, key := f"usd_per_million_{side}_tokens") is None:
                return f"The {side} tokens have no price. Set engine.{key}, to 0 if they are free."
        return None
