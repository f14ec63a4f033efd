"""The groups that steer a study: `verdict` for a comparison, and `search` for a capacity."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from llmbench.config.rules import Between, Needs, OneOf, Positive, Section, require_range
from llmbench.core.errors import UserError

MAX_BUDGET_S = 7 * 24 * 3600
MAX_LABEL_CHARS = 200
PAIRED_ONLY = Needs("verdict=paired", lambda it: it.is_paired)
SEARCH_ONLY = Needs("search=rate or another search", lambda it: it.name != "none")


@dataclass
class VerdictConfig(Section):
    section = "verdict"

    name: Annotated[str, OneOf(["none", "paired"])] = "none"
    margin_pct: Annotated[float, Positive()] = 3.0
    """The smallest change that matters, in percent."""
    budget_s: Annotated[float, Positive(MAX_BUDGET_S), PAIRED_ONLY] = 600.0
    """The most seconds of load, for all the variants together."""
    metrics: list[str] | None = None
    """The metrics that decide. By default they follow from the workload."""
    margins: str | None = None
    """Metrics that decide, each with a margin of its own, as in `output_throughput:3,p95_e2el_ms:10`. They take the
    place of `metrics`."""
    gate: bool = False
    """Asks only whether each variant is no worse than its margins, and stops once that is known."""
    labels: list[str] | None = None
    """A name for each variant, which every output shows."""
    deadline_s: Annotated[float | None, Positive(MAX_BUDGET_S)] = None
    """The most seconds that the whole command may take, by the clock."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.metrics == []:
            raise UserError("verdict.metrics is empty: name at least one metric, as in [p95_ttft_ms]")
        require_labels(self.labels or ())

    @property
    def is_paired(self) -> bool:
        return self.name == "paired"


def require_labels(labels: Sequence[str]) -> None:
    if len(set(labels)) < len(labels) or not all(0 < len(each.strip()) <= MAX_LABEL_CHARS for each in labels):
        raise UserError(
            f"The labels must differ from each other, and have 1 to {MAX_LABEL_CHARS} characters each"
        )


@dataclass
class SearchConfig(Section):
    section = "search"

    name: Annotated[str, OneOf(["none", "rate", "concurrency", "speedup", "multiply", "replicas"])] = "none"
    start: Annotated[float, Positive(), SEARCH_ONLY] = 1.0
    """The load of the first probe."""
    min: Annotated[float, Positive(), SEARCH_ONLY] = 0.01
    """The lowest load to try."""
    max: Annotated[float, SEARCH_ONLY] = 10_000.0
    """The highest load to try."""
    precision: Annotated[float, Positive(1), SEARCH_ONLY] = 0.1
    """The search stops once the interval's upper end is within this share of its lower end."""
    max_probes: Annotated[int, Between(1, 100), SEARCH_ONLY] = 16
    """The most probes to send."""
    budget_s: Annotated[float | None, Positive(), SEARCH_ONLY] = None
    """The most seconds to spend. By default it is 260, or more where requests or a trace take long."""
    target_rate: Annotated[float | None, Positive(), SEARCH_ONLY] = None
    """The requests a second that you need to serve. The answer then gives the replicas and their cost."""
    tenant: Annotated[str | None, SEARCH_ONLY] = None
    """In a mix, the one tenant whose load is varied. By default all the tenants scale alike."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("search.max", self.max, self.min)
        for key in ("target_rate", "tenant"):
            if self.name == "none" and getattr(self, key) is not None:
                raise UserError(f"search.{key} has an effect only in a search: add search=rate")

    @property
    def key(self) -> str:
        """The key that the search varies."""
        return searched_key(self.name)


def searched_key(search: str) -> str:
    return "engine.replicas" if search == "replicas" else f"workload.{search}"
