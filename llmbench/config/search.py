"""The `search` group: which load to vary in order to find the server's capacity, and when to stop."""

from dataclasses import dataclass

from llmbench.config.rules import require_choice, require_positive, require_range
from llmbench.core.errors import UserError


@dataclass
class SearchConfig:
    name: str = "none"  # the workload key to search: none, rate, concurrency or speedup
    start: float = 1.0
    min: float = 0.01
    max: float = 10_000.0
    precision: float = 0.1
    max_probes: int = 16
    budget_s: float | None = None  # None: set from how long a request takes
    target_rate: float | None = None
    tenant: str | None = None

    def __post_init__(self) -> None:
        require_choice("search.name", self.name, ["none", "rate", "concurrency", "speedup"])
        require_positive("search.min", self.min)
        require_range("search.max", self.max, self.min)
        require_positive("search.start", self.start)
        require_positive("search.precision", self.precision, 1)
        require_range("search.max_probes", self.max_probes, 1, 100)
        require_positive("search.budget_s", self.budget_s)
        require_positive("search.target_rate", self.target_rate)
        for key in ("target_rate", "tenant"):
            if self.name == "none" and getattr(self, key) is not None:
                raise UserError(f"search.{key} has an effect only in a search: add search=rate")
