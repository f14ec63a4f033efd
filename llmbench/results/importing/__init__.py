"""Reads the result files of other benchmarks. A file's own fields show which tool wrote it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from llmbench.core.errors import UserError
from llmbench.results.importing.aiperf import read_aiperf
from llmbench.results.importing.foreign import Foreign, UnknownVersionError
from llmbench.results.importing.guidellm import read_guidellm
from llmbench.results.importing.serving import read_sglang, read_vllm

MAX_FILE_BYTES = 1 << 30
AIPERF_SUMMARY = "_aiperf.json"  # after the stem of the file of requests
KNOWN = (
    "llmbench imports the JSON of vllm bench serve --save-result, SGLang's --output-file, GuideLLM's "
    "benchmarks.json and AIPerf's profile_export_aiperf.json"
)
# For each tool, the fields that only its files have together.
SIGNATURES = {
    "vllm bench serve": {"model_id", "num_prompts", "request_throughput"},
    "SGLang's benchmark": {"backend", "dataset_name", "request_throughput"},
    "GuideLLM": {"benchmarks"},
    "AIPerf": {"input_config"},
}


def read_results(path: Path) -> list[Foreign]:
    """A file may hold several: GuideLLM's has one for each load, and SGLang adds a line for each benchmark."""
    path = _summary_file(path)
    found = [each for document in _documents(path) for each in _read(document, path)]
    if not found:
        raise UserError(f"{path} holds no benchmark. {KNOWN}")
    for place, each in enumerate(found):
        if (
            each.started_unix_s is None
        ):  # the lines are in order, and the last was added when the file last changed
            each.started_unix_s, each.has_own_time = path.stat().st_mtime - (len(found) - place), False
    return found


def _summary_file(path: Path) -> Path:
    """AIPerf's summary may also be named by its folder, or by its file of requests."""
    if path.is_dir():
        if len(summaries := sorted(path.glob(f"*{AIPERF_SUMMARY}"))) != 1:
            raise UserError(f"{path} is a folder, and not that of one run of AIPerf. Name the result files")
        return summaries[0]
    if not path.is_file():
        raise UserError(f"There is no file {path}")
    beside = path.with_name(path.stem + AIPERF_SUMMARY)
    return beside if path.suffix == ".jsonl" and beside.is_file() else path


def _documents(path: Path) -> Iterator[Any]:
    """One JSON value, or several that follow each other. The tools write NaN and Infinity, as `json` does."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"{path} is larger than the {MAX_FILE_BYTES >> 30} GiB that llmbench imports")
    decoder, space = json.JSONDecoder(), json.decoder.WHITESPACE  # type: ignore[attr-defined]
    try:
        content = path.read_bytes()
        text, end = content.decode(json.detect_encoding(content)), 0
        while (start := space.match(text, end).end()) < len(text):
            document, end = decoder.raw_decode(text, start)
            yield document
    except (ValueError, RecursionError) as fault:
        raise UserError(f"{path} is not JSON, or is cut short ({fault}). {KNOWN}") from None


def _read(document: Any, path: Path) -> list[Foreign]:
    fields = set(document) if isinstance(document, dict) else set()
    tool = next((name for name, signature in SIGNATURES.items() if signature <= fields), None)
    try:
        match tool:
            case "vllm bench serve":
                return list(read_vllm(document))
            case "SGLang's benchmark":
                return list(read_sglang(document))
            case "GuideLLM":
                return list(read_guidellm(document))
            case "AIPerf":
                requests = path.with_name(path.name.removesuffix(AIPERF_SUMMARY) + ".jsonl")
                return list(read_aiperf(document, _documents(requests) if requests.is_file() else ()))
    except UnknownVersionError as fault:
        raise UserError(f"{path} is from a version of {tool} that llmbench does not know: {fault}") from None
    except (msgspec.ValidationError, ValueError, OverflowError) as fault:
        raise UserError(
            f"{path} looks like a result of {tool}, but has a shape that llmbench does not know: {fault}"
        ) from None
    raise UserError(f"{path} is not the result of a benchmark that llmbench knows. {KNOWN}")
