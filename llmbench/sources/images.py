"""Puts a data set's own images into its messages, as data URLs."""

import io
from base64 import b64encode
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from llmbench.core.plan import Message
from llmbench.sources.files import FieldError
from llmbench.sources.nested import parse_cell

MAX_IMAGE_BYTES = 32 << 20
MARKER = "<image>"  # where LLaVA's data sets place an image in the text


class ImageReader:
    """Reads each file once, so rows that share an image share its memory too."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._urls: dict[Path, str] = {}

    def attach(self, messages: list[Message], field: str, cell: Any) -> list[Message]:
        """Puts the images in `cell` into the messages' placeholders. Any other image goes before the first question."""
        if cell is None and not any(isinstance(message.get("content"), list) for message in messages):
            return messages
        listed = parse_cell(cell)
        images = [] if listed is None else list(listed) if isinstance(listed, list) else [listed]
        try:
            messages = [self._fill(message, images) for message in messages]
            for message in messages:
                if images and message["role"] == "user":
                    message["content"], images = [*map(self._part, images), *_parts(message["content"])], []
        except ValueError as error:
            raise FieldError(field, str(error)) from None
        return messages

    def _fill(self, message: Message, images: list[Any]) -> Message:
        content = message.get("content")
        if images and isinstance(content, str) and MARKER in content:
            first, *rest = (text.strip("\n") for text in content.split(MARKER))
            content = _parts(first) + [part for text in rest for part in ({"type": "image"}, *_parts(text))]
        if not isinstance(content, list):
            return dict(message)
        return message | {"content": [self._resolved(part, images) for part in content]}

    def _resolved(self, part: Any, images: list[Any]) -> Any:
        if not isinstance(part, dict):
            return {"type": "text", "text": str(part)}
        part = {key: value for key, value in part.items() if value is not None}  # Parquet gives every key
        if part.get("type") not in ("image", "image_url") or "source" in part:
            return part
        image = next((part[key] for key in ("image_url", "image", "url", "path") if key in part), None)
        if image is None and not images:
            raise ValueError("has more places for an image than images")
        return self._part(images.pop(0) if image is None else image)

    def _part(self, image: Any) -> Message:
        options = {}
        if isinstance(image, dict):
            options = {"detail": image["detail"]} if image.get("detail") else {}
            image = image.get("bytes") or image.get("url") or image.get("path")
        return {"type": "image_url", "image_url": {"url": self._url(image)} | options}

    def _url(self, image: Any) -> str:
        if isinstance(image, bytes):
            return _data_url(image, "an image's bytes")
        if not isinstance(image, str):
            raise ValueError("must hold a path, a URL or the bytes of an image")
        if image.startswith(("data:", "http://", "https://")):
            return image
        name = unquote(urlsplit(image).path) if image.startswith("file://") else image.strip()
        path = self._folder / Path(name).expanduser()
        if path not in self._urls:
            try:
                with path.open("rb") as file:
                    self._urls[path] = _data_url(file.read(MAX_IMAGE_BYTES + 1), str(path))
            except OSError as error:
                raise ValueError(f"cannot read the image {str(path)[:300]}: {error.strerror}") from None
        return self._urls[path]


def _parts(content: str | list[Any]) -> list[Any]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}] if content else []


def _data_url(data: bytes, name: str) -> str:
    """Only a real image is sent, so a data set can't make llmbench upload some other local file."""
    from PIL import Image

    if len(data) > MAX_IMAGE_BYTES:
        raise ValueError(f"{name} is past the limit of {MAX_IMAGE_BYTES >> 20} MiB for an image")
    try:
        with Image.open(io.BytesIO(data), formats=("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")) as image:
            return f"data:{Image.MIME[str(image.format)]};base64,{b64encode(data).decode()}"
    except (OSError, Image.DecompressionBombError):
        raise ValueError(f"{name} is not a PNG, JPEG, WebP, GIF, BMP or TIFF image of a usual size") from None
