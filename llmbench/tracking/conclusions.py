"""The answer of a sweep or a search, as the metrics and tags of its MLflow parent."""

import math
from typing import Any

from llmbench.comparison.trials import read_trials
from llmbench.core.run_folder import read_json
from llmbench.core.sweep_folder import SweepFolder
from llmbench.tracking.entries import MAX_VALUE_CHARS, safe_name

MAX_CHANGES = 500


def conclusion(folder: SweepFolder) -> tuple[dict[str, float], dict[str, str]]:
    """Returns metrics and tags."""
    metrics: dict[str, Any] = {}
    tags: dict[str, str] = {}
    if (trials := read_trials(folder.path)) is not None:
        for best in trials.best()[:1]:
            metrics = {f"best/{safe_name(name)}": value for name, value in best.values.items()}
            tags = {"best": best.overrides, "best_trial": str(best.number)}
    elif folder.capacity_path.is_file():
        capacity = read_json(folder.capacity_path, dict[str, Any])
        metrics = {key: value for key, value in capacity.items() if key != "format"}
        tags = {f"check.{each['name']}": each["message"] for each in capacity.get("caveats", [])}
    elif folder.choice_path.is_file():
        choice = read_json(folder.choice_path, dict[str, Any])
        if choice["best"] is not None:
            best_search = choice["candidates"][0]["result"]
            metrics = {f"best/{key}": value for key, value in best_search.items() if key != "format"}
            tags = {"best": choice["best"], "best_is_clear": str(choice["is_clear"]).lower()}
    elif folder.comparison_path.is_file():
        for change in read_json(folder.comparison_path, dict[str, Any]).get("comparisons", [])[:MAX_CHANGES]:
            # MLflow allows no = in a name, and a label such as "seed=1" reads as well with a space.
            name = f"{safe_name(change['variant'].replace('=', ' '))}/{safe_name(change['metric'])}"[:235]
            metrics |= {
                f"{figure}/{name}": change.get(figure) for figure in ("change_pct", "low_pct", "high_pct")
            }
            tags[f"decision/{name}"] = change.get("decision") or change["verdict"]
    numbers = {
        key: float(value)
        for key, value in metrics.items()
        if isinstance(value, int | float) and math.isfinite(value)
    }
    return numbers, {key: value[:MAX_VALUE_CHARS] for key, value in tags.items()}
