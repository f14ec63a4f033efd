"""The Python functions of the verbs `gate`, `trend` and `import`."""

import os
import time
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path

from llmbench.api.guest import as_guest
from llmbench.api.results import Comparison, Run, Sweep, Trend, wrapped
from llmbench.core.errors import UserError

FilePath = str | os.PathLike[str]
Location = Run | Sweep | FilePath
Margins = Mapping[str, float] | str


def gate(
    *overrides: Location,
    margins: Margins | None = None,
    labels: Sequence[str] | str = (),
    markdown: FilePath | None = None,
    junit: FilePath | None = None,
    html: FilePath | None = None,
    drift_pct: float | None = None,
    config_dir: FilePath | None = None,
    config_name: str = "config",
    tracking_uri: str | None = None,
    quiet: bool = False,
) -> Comparison:
    """Measures variants until it can gate them, or gates saved results, as `llmbench gate` does.

    A regression raises nothing: see `Comparison.status`. `Comparison.folder` is where it measured into.
    """
    started_s = time.monotonic()
    with as_guest(quiet):
        from llmbench.api import gating
        from llmbench.api.outputs import Outputs

        asked = gating.GateArguments(
            _names(overrides),
            _margins_text(margins),
            _listed(labels),
            None if config_dir is None else os.fspath(config_dir),
            config_name,
            drift_pct,
            tracking_uri,
        )
        return Comparison(*gating.gate(asked, Outputs("gate", markdown, junit, html), started_s))


def trend(
    *saved: Location,
    experiment: str | None = None,
    metrics: Sequence[str] | str = (),
    gate: Margins | None = None,
    accept: Location | Sequence[Location] = (),
    markdown: FilePath | None = None,
    junit: FilePath | None = None,
    html: FilePath | None = None,
    tracking_uri: str | None = None,
) -> Trend:
    """Follows nightly results from folders or from an MLflow experiment, as `llmbench trend` does."""
    with as_guest():
        from llmbench.api import trending
        from llmbench.api.outputs import Outputs

        accepted = [accept] if isinstance(accept, Run | Sweep | str | os.PathLike) else accept
        asked = trending.TrendArguments(
            _names(saved), experiment, _listed(metrics), _margins_text(gate), _names(accepted), tracking_uri
        )
        return Trend(*trending.trend(asked, Outputs("trend", markdown, junit, html)))


def import_result(
    *files: FilePath,
    output: FilePath | None = None,
    time: datetime | str | None = None,
    tags: Mapping[str, str] | None = None,
    quiet: bool = False,
) -> Run | Sweep:
    """Saves another tool's result as a run, or several as a sweep, as `llmbench import` does."""
    with as_guest(quiet):
        from llmbench.api.importing import import_results

        texts = {name: str(value) for name, value in (tags or {}).items()}
        folder, when = None if output is None else Path(output), None if time is None else str(time)
        return wrapped(import_results([Path(each) for each in _names(files)], folder, when, texts))


def _names(given: Sequence[Location]) -> list[str]:
    if not all(isinstance(each, Run | Sweep | str | os.PathLike) for each in given):
        raise UserError("Each override, folder or file is an argument of its own. Unpack a list with *")
    return [os.fspath(each.folder if isinstance(each, Run | Sweep) else each) for each in given]


def _listed(names: Sequence[str] | str) -> list[str]:
    return [each.strip() for each in names.split(",")] if isinstance(names, str) else list(names)


def _margins_text(margins: Margins | None) -> str | None:
    if margins is None or isinstance(margins, str):
        return margins
    return ",".join(f"{metric}:{margin}" for metric, margin in margins.items())
