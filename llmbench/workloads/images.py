"""Synthetic images, made only when their request is encoded."""

import base64
import io
from functools import lru_cache
from hashlib import shake_128

from llmbench.core.plan import Images, Message

PIXELS_PER_PATCH = 16  # blurred patches of colour compress about as well as a photograph
JPEG_QUALITY = 75


def with_images(messages: list[Message], images: Images, seed: int) -> list[Message]:
    """The images follow the last message's text, so a prefix of text that prompts share stays shared."""
    content = messages[-1].get("content") or []
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else list(content)
    for index in range(images.count):
        url = _data_url(f"{seed} image {images.stream} {index}", images.width, images.height)
        parts.append({"type": "image_url", "image_url": {"url": url}})
    return [*messages[:-1], messages[-1] | {"content": parts}]


def count_images(messages: list[Message]) -> int:
    parts = (part for each in messages if isinstance(each.get("content"), list) for part in each["content"])
    return sum(isinstance(part, dict) and "image" in str(part.get("type")) for part in parts)


@lru_cache(64)  # a conversation's later turns send its images again
def _data_url(name: str, width: int, height: int) -> str:
    from PIL import Image

    patches = tuple(max(side // PIXELS_PER_PATCH, min(side, 4)) for side in (width, height))
    colours = shake_128(name.encode()).digest(3 * patches[0] * patches[1])
    image = Image.frombytes("RGB", (patches[0], patches[1]), colours)
    file = io.BytesIO()
    image.resize((width, height), Image.Resampling.BILINEAR).save(file, "JPEG", quality=JPEG_QUALITY)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
