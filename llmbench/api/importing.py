"""`llmbench import`: turns other tools' result files into run folders."""

import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path

from llmbench.core.errors import UserError
from llmbench.core.run_folder import RunFolder
from llmbench.core.sweep_folder import Listing, SweepFolder
from llmbench.report.progress import print_whereabouts, say
from llmbench.report.views import show
from llmbench.results import Result, open_result
from llmbench.results.importing import read_results
from llmbench.results.importing.foreign import Foreign
from llmbench.results.importing.saving import TIME_NOTE, config_of, save_result
from llmbench.runner.folders import LOCK_NAME, locked
from llmbench.runner.saved import rebuild

IMPORTED_DIR = Path("outputs/imported")
MAX_RESULTS = 5000


def import_results(
    files: Sequence[Path], output: Path | None, time: str | None, tags: Mapping[str, str]
) -> Result:
    """One benchmark gives a run. Several give a sweep, whose jobs are in the order of the files."""
    if not files:
        raise UserError("Name the result files to import")
    found = [(path, each) for path in files for each in read_results(path)]
    if len(found) > MAX_RESULTS:
        raise UserError(
            f"One command imports at most {MAX_RESULTS:,} results, and these files hold {len(found):,}"
        )
    if time is not None:
        _move_to([each for _, each in found], time)
    if not all(each.has_own_time for _, each in found):
        say(f"{TIME_NOTE} To give the time yourself, use --time.", is_warning=True)
    with locked(output := output or IMPORTED_DIR / files[0].resolve().stem):
        if any(each.name != LOCK_NAME for each in output.iterdir()):
            raise UserError(f"{output} is not empty: give --output a new folder, or delete that one")
        try:
            result = _save(found, output, tags)
        except BaseException:
            shutil.rmtree(
                output, ignore_errors=True
            )  # it held nothing, and half an import would stand in the way of the next try
            raise
    show(result)
    print_whereabouts(output, None)
    return result


def _save(found: Sequence[tuple[Path, Foreign]], output: Path, tags: Mapping[str, str]) -> Result:
    repeats = Counter[str]()
    for number, (path, each) in enumerate(found):
        each.tags |= tags
        folder = SweepFolder(output).job(number) if len(found) > 1 else RunFolder(output)
        kind = repr([each.tool, config_of(each) | {"mlflow": None}])
        save_result(each, folder, ["import", str(path)], repeats[kind])
        repeats[kind] += 1
    if len(found) > 1:
        SweepFolder(output).write_listing(_listing(found))
    rebuild(result := open_result(output))
    return result


def _move_to(results: Sequence[Foreign], time: str) -> None:
    """The first starts at that time, and the others keep their distances from it."""
    try:
        wanted_s = datetime.fromisoformat(time).timestamp()
    except (ValueError, OverflowError):
        raise UserError(f"The time must be written as in 2026-12-19T03:00, and is {time!r}") from None
    shift_s = wanted_s - min(each.started_unix_s or 0 for each in results)
    for each in results:
        each.started_unix_s, each.has_own_time = (each.started_unix_s or 0) + shift_s, True


def _listing(found: Sequence[tuple[Path, Foreign]]) -> Listing:
    """A load that differs between the results counts as swept, so that they are shown as a curve."""
    swept = [
        f"workload.{key}"
        for key in ("rate", "concurrency")
        if len({getattr(each, key) for _, each in found}) > 1
    ]
    paths = [str(path) for path, _ in found]
    return Listing(swept, paths, "grid", "finished", command=["import", *dict.fromkeys(paths)])
