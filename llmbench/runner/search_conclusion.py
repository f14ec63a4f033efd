"""Prints and saves the answer of a search, or of a sweep of searches, from what its folder holds."""

from collections.abc import Sequence
from pathlib import Path

from llmbench.capacity.choice import Candidate, Choice, choose
from llmbench.capacity.result import Capacity
from llmbench.comparison.comparison import compare
from llmbench.core.run_folder import read_json, write_json
from llmbench.core.sweep_folder import SweepFolder


def is_search(folder: SweepFolder) -> bool:
    """Whether the folder holds one search, or a sweep of them."""
    return folder.capacity_path.is_file() or bool(folder.searches())


def conclude_search(folder: SweepFolder) -> None:
    from llmbench.report import capacity_view, choice_view

    if folder.capacity_path.is_file():
        result, comparison = read_json(folder.capacity_path, Capacity), compare(folder.runs())
        capacity_view.print_capacity(result)
        write_json(folder.comparison_path, comparison)
        capacity_view.write_capacity_report(folder.report_path, result, comparison.subject)
    else:
        choice = choose(_candidates(folder))
        choice_view.print_choice(choice)
        write_json(folder.choice_path, choice)
        choice_view.write_choice_report(folder.report_path, choice)


def compare_searches(paths: Sequence[Path]) -> Choice | None:
    """None unless the paths hold searches only, and more than one."""
    folders = [SweepFolder(path) for path in dict.fromkeys(paths)]
    if not all(map(is_search, folders)):
        return None
    candidates = []
    for folder in folders:
        if folder.capacity_path.is_file():
            name = (
                SweepFolder(folder.path.parent).job_name(folder.path)
                if folder.path.name.isdecimal()
                else None
            )
            label = f"{folder.path} {name or ''}".strip()
            candidates.append(Candidate(label, str(folder.path), read_json(folder.capacity_path, Capacity)))
        else:
            candidates += _candidates(folder, f"{folder.path} " if len(folders) > 1 else "")
    return choose(candidates) if len(candidates) > 1 else None


def _candidates(folder: SweepFolder, prefix: str = "") -> list[Candidate]:
    """An older sweep of searches has no list of its jobs, so their numbers name them."""
    names = dict(enumerate(folder.read_listing().jobs)) or {
        int(each.path.name): "" for each in folder.searches()
    }
    candidates = []
    for number, name in names.items():
        search = SweepFolder(folder.job(number).path)
        result = read_json(search.capacity_path, Capacity) if search.capacity_path.is_file() else None
        candidates.append(Candidate(prefix + (name or f"job {number}"), str(search.path), result))
    return candidates
