"""The metrics that a sweeper plugin can optimize."""

from llmbench.config.job import Tuning
from llmbench.config.rules import require_choice
from llmbench.config.run import RunConfig
from llmbench.core.errors import UserError
from llmbench.measure.metrics import find_metric

# The figures of capacity.json, and whether a higher value is better.
OF_A_SEARCH = {
    "capacity": True,
    "capacity_low": True,
    "request_rate": True,
    "output_throughput": True,
    "output_throughput_per_gpu": True,
    "usd_per_1000_requests": False,
    "usd_per_million_output_tokens": False,
    "usd_per_hour": False,
    "replicas": False,
}


def directions(tuning: Tuning, config: RunConfig) -> list[bool]:
    """For each objective, whether the sweeper is to look for its highest value."""
    natural = [_is_maximized(each, config) for each in tuning.objectives]
    if tuning.maximized is None and None in natural:
        raise UserError(
            f"Neither a higher nor a lower {tuning.objectives[natural.index(None)]} is better in itself: set "
            "hydra.sweeper.direction to minimize or maximize"
        )
    return tuning.maximized or [bool(each) for each in natural]


def _is_maximized(objective: str, config: RunConfig) -> bool | None:
    """Returns None if neither direction is better, and refuses an objective that this job cannot measure."""
    engine = config.engine
    prices = (engine.usd_per_hour, engine.usd_per_million_input_tokens, engine.usd_per_million_output_tokens)
    if "usd_" in objective and prices == (None, None, None):
        raise UserError(f"objective={objective} needs a price: set engine.usd_per_hour")
    if config.search.name != "none":
        require_choice("With a search, objective", objective, OF_A_SEARCH)
        if objective in ("usd_per_hour", "replicas") and config.search.target_rate is None:
            raise UserError(f"objective={objective} is for a given load: set search.target_rate")
        return OF_A_SEARCH[objective]
    if objective.startswith("capacity"):
        raise UserError(f"objective={objective} needs a search in each trial: add search=rate and an SLO")
    better = find_metric(objective).better
    return None if better is None else better == "higher"
