"""What a run of `engine=predicted` saves beside its records."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct


class Prediction(Struct):
    profile: str
    """The path of the profile."""
    confirm: list[str]
    """The arguments after `llmbench` that measure the same load on real servers."""
    error_pct: dict[str, float]
    """For each metric, the mean size of the profile's errors on loads that it was not fitted to."""
    bounds: dict[str, tuple[float, float]] = {}
    """Each metric on the fastest and on the slowest server that the profile allows."""


def summary_fields(prediction: Prediction | None, figures: Mapping[str, Any]) -> dict[str, Any]:
    """A queue is chaotic, so a figure may lie just outside its two bounds. Its range includes it."""
    if prediction is None:
        return {"predicted": False}
    ends = {
        key: (*bounds, float(figures[key]))
        for key, bounds in prediction.bounds.items()
        if figures.get(key) is not None
    }
    return {
        "predicted": True,
        "prediction_error_pct": prediction.error_pct,
        "prediction_range": {key: [min(each), max(each)] for key, each in ends.items()},
    }
