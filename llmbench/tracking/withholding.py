"""What of a result is uploaded. If its text is private, its prompts, answers and server's words are left out."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from llmbench.core.redaction import without_quotes
from llmbench.core.run_folder import RunFolder, read_json, write_json

WITHOUT_TEXT = ("config.yaml", "samples.jsonl", "optimization_results.yaml")
WITH_MESSAGES = (
    "provenance.json",
    "summary.json",
    "sweep.json",
    "capacity.json",
    "choice.json",
    "trials.json",
)
TEXT_FIELDS = (
    *("prompt", "prompt_digest", "reference", "text", "calls", "positions", "vectors"),
    *("error", "invalid_reason"),
)


def files_to_upload(path: Path) -> Iterator[Path]:
    if not _withholds_text(path):
        yield from sorted(each for each in path.iterdir() if each.is_file() and not each.name.startswith("."))
        return
    with tempfile.TemporaryDirectory(prefix="llmbench-") as scratch:
        yield from _files_without_text(path, Path(scratch))


def tags_to_upload(path: Path, tags: dict[str, str]) -> dict[str, str]:
    return {name: without_quotes(text) for name, text in tags.items()} if _withholds_text(path) else tags


def _withholds_text(path: Path) -> bool:
    """Whether this run, or one of this study's runs, has private text that the user did not ask to upload."""
    runs = map(RunFolder, [path, *path.glob("[0-9]*"), *path.glob("[0-9]*/[0-9]*")])
    return any(
        run.read_provenance().has_private_text and not run.read_config()["mlflow"]["upload_text"]
        for run in runs
        if run.provenance_path.is_file()
    )


def _files_without_text(path: Path, scratch: Path) -> Iterator[Path]:
    """Any other file is left out, such as the plan, the report and the engine's log. The figures can all be rebuilt."""
    yield from filter(Path.is_file, (path / name for name in WITHOUT_TEXT))
    for file in filter(Path.is_file, (path / name for name in WITH_MESSAGES)):
        write_json(scratch / file.name, _without_server_words(read_json(file, dict[str, Any])))
        yield scratch / file.name
    if (run := RunFolder(path)).holds_run():
        blank = dict.fromkeys(TEXT_FIELDS)
        with (copy := RunFolder(scratch).requests_path).open("wb") as lines:
            lines.writelines(
                msgspec.json.encode(replace(each, **blank)) + b"\n" for each in run.read_records()
            )
        yield copy


def _without_server_words(value: Any) -> Any:
    if isinstance(value, dict):
        kept = {key: _without_server_words(each) for key, each in value.items()}
        return kept | {key: blank for key, blank in (("errors", []), ("error", None)) if key in kept}
    if isinstance(value, list):
        return [_without_server_words(each) for each in value]
    return without_quotes(value) if isinstance(value, str) else value
