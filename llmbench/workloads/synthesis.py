"""Turns a recipe into tokens (random ones, or passages of real text) or into images."""

import base64
import io
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from hashlib import shake_128
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llmbench.core.errors import UserError
from llmbench.core.plan import Images, Message, Synthetic
from llmbench.workloads.tokenizer import Tokenizer

DRAW_VALUES = 1 << 16
MIN_WORDS = 16
MIN_PASSAGE_TOKENS = 256
STAMP_TOKENS = 3
# Ordinary tokens in every common vocabulary: special ones sit at its start or past 32,000.
COMMON_IDS = range(1_000, 30_000)
# Each is one token in every common vocabulary, so they give nearly exact lengths with no tokenizer.
COMMON_WORDS = """
the of and to in is you that it he was for on are as with his they at be this have from or one had by word but
not what all were we when your can said there use an each which she do how their if will up other about out many
then them these so some her would make like him into time has look two more write go see number no way could
people my than first water been call who oil its now find long down day did get come made may part over new sound
take only little work know place year live me back give most very after thing our just name good man think say
great where help through much before line right too mean old any same tell boy follow came want show also around
form three small set put end does another well large must big even such because turn here why ask went men read
need land home us move try kind hand picture again change off play air away house point page letter mother answer
found study still learn should world high every near add food between own below country plant last school father
keep tree never start city earth eye light thought head under story saw left few while along might close seem next
hard open example begin life always those both paper got group often run
""".split()  # noqa: SIM905
ROUGH_TOKEN = re.compile(r"\s*(?:[^\W\d]{1,8}|\d{1,3}|\S)")

Tokens = NDArray[Any]
"""Ids or pieces of text, as objects, so that a long prompt is a list of references and allocates nothing."""
PIXELS_PER_PATCH = 16  # blurred patches of colour compress about as well as a photograph
JPEG_QUALITY = 75


class Synthesizer:
    """Draws token ids, or pieces of text that are one token each. It is pickled for other processes."""

    def __init__(self, seed: int, corpus: str | None, tokenizer: Tokenizer | None, *, ids: bool) -> None:
        self._seed = seed
        pool: Sequence[int | str]
        if ids:
            pool = tokenizer.ordinary_ids if tokenizer else COMMON_IDS
        else:
            pool = [f" {word}" for word in (tokenizer.single_token_words if tokenizer else COMMON_WORDS)]
        if tokenizer is not None and len(pool) < MIN_WORDS:
            raise UserError(f"{tokenizer.name} has too few whole words to make text of an exact length")
        self._random: Tokens = np.array(pool, object)[np.arange(DRAW_VALUES) * len(pool) // DRAW_VALUES]
        self._corpus = None if corpus is None else _split(corpus, tokenizer, ids)

    def draw(self, recipe: Synthetic, item: int = 0) -> list[Any]:
        """The recipe's tokens. `item` tells apart the texts of a batch.

        SHAKE's output is a stream, so a short block is a prefix of the whole one, in any process or version.
        """
        segments = self._segments(recipe, item)
        if self._corpus is None:
            numbers = b"".join([shake_128(name).digest(2 * size) for name, size in segments])
            tokens = self._random[np.frombuffer(numbers, "<u2", recipe.length)]
        else:
            tokens = np.concatenate(list(self._passages(segments, *self._corpus)))[: recipe.length]
        drawn: list[Any] = tokens.tolist()
        return drawn

    def _segments(self, recipe: Synthetic, item: int) -> Iterator[tuple[bytes, int]]:
        size = recipe.block_size
        blocks = recipe.blocks[: -(-recipe.length // size)] if size else ()
        for block in blocks:
            yield b"%d block %d" % (self._seed, block), size
        if (rest := recipe.length - size * len(blocks)) > 0:
            yield b"%d stream %d" % (self._seed, recipe.stream) + (b" item %d" % item if item else b""), rest

    def _passages(
        self, segments: Iterator[tuple[bytes, int]], tokens: Tokens, word_starts: NDArray[np.int64]
    ) -> Iterator[Tokens]:
        """Cuts a passage for each segment. It opens with a few random tokens, so that no two segments start alike.

        A small block continues where the last one ended, because a new passage for each would not read as text.
        """
        position, run = 0, MIN_PASSAGE_TOKENS
        for name, size in segments:
            drawn = shake_128(name).digest(8 + 2 * STAMP_TOKENS)
            if run >= MIN_PASSAGE_TOKENS or size >= MIN_PASSAGE_TOKENS:
                position, run = int(word_starts[int.from_bytes(drawn[:8]) % len(word_starts)]), 0
            stamp = self._random[np.frombuffer(drawn[8:], "<u2")][:size]
            yield stamp
            yield tokens.take(np.arange(position, position + size - len(stamp)), mode="wrap")
            position, run = position + size - len(stamp), run + size


@lru_cache(4)
def _split(corpus: str, tokenizer: Tokenizer | None, ids: bool) -> tuple[Tokens, NDArray[np.int64]]:
    """The corpus's tokens, and the places at which a passage may start."""
    numbers, pieces = tokenizer.split(corpus) if tokenizer else ([], ROUGH_TOKEN.findall(corpus))
    starts = np.flatnonzero([piece[:1] == " " and piece[1:].isalpha() for piece in pieces])
    # A script without spaces has no word starts, so any token will do.
    return np.array(numbers if ids else pieces, object), starts if len(starts) >= MIN_WORDS else np.arange(
        len(pieces)
    )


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
