"""The names of runs. MLflow's list shows only the start of a name, so what sets a run apart comes first."""

import re
from collections.abc import Sequence
from pathlib import Path

from llmbench.comparison.variants import short_name
from llmbench.core.sweep_folder import Listing, sweep_of
from llmbench.measure.summary import Analysis
from llmbench.report.setup_view import job_label

VISIBLE_CHARS = 15  # of a child's name, until the user widens the column


def run_name(analysis: Analysis) -> str:
    settings = [
        each for each in analysis.provenance.command if not each.lstrip("+").startswith(("hydra.", "mlflow."))
    ]
    return " ".join(settings) or f"{analysis.provenance.engine.get('name')} {analysis.summary['data']}"


def job_name(path: Path, given: str | None) -> str:
    """A long name starts with its values, as in "0.5: frequency_penalty=0.5". Empty if the folder is no job."""
    label, sweep = job_label(path, given), sweep_of(path)
    if sweep is None or len(label) <= VISIBLE_CHARS:
        return label
    listing, own = sweep.read_listing(), given or sweep.job_name(path) or ""
    values = [
        _distinct_end(value, _values(key, listing.jobs))
        for key in _swept_keys(listing)
        for value in _values(key, [own])
    ]
    return f"{', '.join(values)}: {label}" if values else label


def study_name(listing: Listing, given: str) -> str:
    """The swept keys with their values, and then the rest of the name."""
    keys = _swept_keys(listing)
    if listing.kind == "search":
        swept, keys = [f"search={keys[0].removeprefix('workload.')}"], ["search"]
    else:
        swept = [
            f"{short_name(key, keys)}={','.join(_values(key, listing.jobs))}".rstrip("=") for key in keys
        ]
    for key in keys:
        given = _setting(key).sub("", given)
    return ": ".join(filter(None, [" ".join(swept), given.strip()]))


def _swept_keys(listing: Listing) -> list[str]:
    return sorted((key.lstrip("+~") for key in listing.swept), key=lambda key: key == "repeat")


def _setting(key: str) -> re.Pattern[str]:
    return re.compile(rf"(?:^| )[+~]*{re.escape(key)}=((?:\\.|[^ ])*)")


def _values(key: str, job_names: Sequence[str]) -> list[str]:
    found = filter(None, map(_setting(key).search, job_names))
    return list(dict.fromkeys(each[1].replace("\\", "") for each in found))


def _distinct_end(value: str, others: Sequence[str]) -> str:
    """Leaves out the parts of a URL or a path that all the values start with."""
    while (start := re.match(r".*?[/:]+(?=.)", value)) and others:
        if not all(each.startswith(start[0]) for each in others):
            break
        value, others = value[start.end() :], [each[start.end() :] for each in others]
    return value
