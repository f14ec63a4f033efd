"""Reading the files of a model, adapter or draft head, from a folder or the hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from safetensors.torch import load_file

from llmbench.embedded.options import StartupError


@contextmanager
def loading(what: str) -> Iterator[None]:
    """Turn a failure into a refusal that names `what`. The libraries raise many types for a bad file."""
    try:
        yield
    except Exception as error:
        raise StartupError(f"can't load {what}: {error}") from error


def find_file(source: str, name: str) -> Path | None:
    if Path(source).is_dir():
        path = Path(source, name)
        return path if path.is_file() else None
    if source.startswith(("/", ".", "~")) or source.count("/") > 1:
        raise StartupError("there is no such folder")
    try:
        return Path(hf_hub_download(source, name))
    except EntryNotFoundError:
        return None


def require_file(source: str, *names: str) -> Path:
    """The first of `names` that `source` has."""
    for name in names:
        if path := find_file(source, name):
            return path
    raise StartupError(f"found no {' or '.join(names)}, in a folder of that name or on the hub")


def read_tensors(path: Path) -> dict[str, torch.Tensor]:
    if path.suffix == ".safetensors":
        return load_file(path)
    return dict(torch.load(path, map_location="cpu", weights_only=True))
