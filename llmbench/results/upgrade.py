"""Reads the folders of earlier releases as today's. Nothing is written, so they stay as they were saved.

Their `sweep.json` lists only the swept keys and the jobs, and a sweep of searches may have none. So the kind of study,
how it ended and the command that made it are worked out from the other files.
"""

import re

from llmbench.core.records import State
from llmbench.core.run_folder import RunFolder, read_json
from llmbench.core.sweep_folder import Listing, Recipe, SweepFolder

CONFIG_FLAGS = ("--config-dir", "--config-name")


def upgraded_listing(folder: SweepFolder) -> Listing | None:
    """None if the folder holds no study."""
    listing = folder.read_listing()
    if listing.kind:
        return listing
    runs = folder.runs()
    searches = [each for job in folder.jobs() if (each := SweepFolder(job.path)).holds_sweep()]
    if not (folder.holds_sweep() or runs or searches):
        return None
    from llmbench.comparison.trials import read_trials

    configs = [run.read_config() for run in runs[:1]]
    if read_trials(folder.path):
        listing.kind, listing.state = "trials", "finished"
    elif folder.capacity_path.is_file():
        listing.kind, listing.state = "search", _search_state(folder)
    elif searches:
        listing.kind, listing.jobs = "searches", listing.jobs or [""] * (int(searches[-1].path.name) + 1)
        listing.state = _sweep_state(folder, listing, [_search_state(each) for each in searches])
    else:
        is_paired = any(each.get("verdict", {}).get("name") == "paired" for each in configs)
        listing.kind = "paired" if is_paired else "grid"
        listing.state = _sweep_state(folder, listing, [run.read_provenance().state for run in runs])
    firsts = [run for each in searches for run in each.runs()[:1]] or runs
    # The first release, which had no `verdict` group, measured in other ways, so its folders can't be continued.
    if firsts and listing.kind != "trials" and "verdict" in firsts[0].read_config():
        listing.recipe = _recipe(listing, firsts[:1] if listing.kind == "search" else firsts)
        listing.command = ["-m"] * (listing.kind != "search") + listing.recipe.overrides
    return listing


def _search_state(search: SweepFolder) -> State:
    from llmbench.capacity.result import Capacity

    if not search.capacity_path.is_file():
        return "aborted"
    caveats = read_json(search.capacity_path, Capacity).caveats
    return (
        "killed" if any(each.message.startswith("The search was stopped") for each in caveats) else "finished"
    )


def _sweep_state(folder: SweepFolder, listing: Listing, of_jobs: list[State]) -> State:
    never_began = bool(listing.jobs) and not folder.job(len(listing.jobs) - 1).path.is_dir()
    return "killed" if never_began or {"killed", "running"} & set(of_jobs) else "finished"


def _recipe(listing: Listing, runs: list[RunFolder]) -> Recipe:
    """Joins the jobs' own commands, and gives each swept key the values that the jobs' names hold."""
    flags: dict[str, str] = {}
    overrides: dict[str, str] = {}
    for run in runs:
        words = run.read_provenance().command
        if listing.kind in ("search", "searches"):
            words = _without_probe_keys(words, SweepFolder(run.path.parent).read_listing().swept[0])
        elif listing.kind == "paired":
            words = words[:-1]  # the last word lets a variant run alone
        flags |= {flag: words[words.index(flag) + 1] for flag in CONFIG_FLAGS if flag in words}
        overrides |= {word.partition("=")[0].lstrip("+"): word for word in words if "=" in word}
    if listing.kind != "search" and listing.swept:
        starts = rf"(?:^| )(\+*(?:{'|'.join(map(re.escape, listing.swept))}))="
        values: dict[str, dict[str, None]] = {}
        for parts in (re.split(starts, name)[1:] for name in listing.jobs):
            for key, value in zip(parts[::2], parts[1::2], strict=True):
                values.setdefault(key, {})[value] = None
        for key, own in values.items():
            overrides.pop(key.lstrip("+"), None)
            overrides[key.lstrip("+")] = f"{key}={','.join(own)}"
    recipe = Recipe(list(overrides.values()), flags.get("--config-dir"), flags.get("--config-name", "config"))
    if (command := runs[0].read_provenance().command)[:1] == ["rerun"] and listing.kind in ("grid", "paired"):
        recipe.saved_config, recipe.saved_command = runs[0].read_config(), command
    return recipe


def _without_probe_keys(words: list[str], searched_key: str) -> list[str]:
    """A probe's command is the search's, followed by overrides that begin with the searched key or a mix's rate."""
    first_key = (
        "workload.rate"
        if any(word.startswith("++workload.tenants.") for word in words[-9:])
        else searched_key
    )
    return words[: max(place for place, word in enumerate(words) if word.startswith(f"{first_key}="))]
