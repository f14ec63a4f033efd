"""The rows that `llmbench record` writes, one for each request, and how they become conversations."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count, islice

from msgspec.structs import replace

from llmbench.core.plan import Conversation, Recorded, Synthetic, Turn
from llmbench.sources.ledger import Ledger
from llmbench.sources.requests import Request

TEXT_BLOCK_BYTES = 64
USUAL_BYTES_PER_TOKEN = 4
TOKEN_BLOCK = 16
LEAST_ADDED_TOKENS = 4
"""The fewest tokens that a further message can add, since the chat template puts marks around it."""
MAX_ESTIMATED_SHARE = 0.1


class RecordedRow(Conversation, frozen=True):
    """A conversation of one turn. Without text, its blocks are hashes of each TEXT_BLOCK_BYTES of the prompt."""

    continues: str | None = None
    """The id of the request whose messages this one extends."""
    carries_answer: bool = False
    """This request holds the earlier one's answer unchanged, so a server may have cached the answer too."""
    after_tool: bool = False
    prompt_bytes: int = 0
    unusable: str | None = None
    """Why the request can't be replayed. The text completes "3 rows that ..."."""


def read_recorded(
    rows: Iterable[tuple[int, RecordedRow]], endpoint: str
) -> tuple[list[Request], list[str], dict[str, str]]:
    """Returns the requests that can be replayed, with notes and warnings. Each row comes with its line number."""
    kept, ledger = [], Ledger()
    for number, row in rows:
        ledger.rows += 1
        if row.unusable:
            ledger.leave_out(row.unusable, [f"line {number}"])
        else:
            kept.append(row)
    kept.sort(key=lambda row: row.turns[0].at_s or 0)
    counted = [row for row in kept if _has_hashes(row) and _recorded(row).prompt_tokens]
    tokens = sum(_recorded(row).prompt_tokens or 0 for row in counted)
    prefixes = _Prefixes(
        tokens / sum(row.prompt_bytes for row in counted) if tokens else 1 / USUAL_BYTES_PER_TOKEN
    )

    requests: dict[str | None, Request] = {}
    for row in kept:
        turn = replace(row.turns[0], endpoint=row.turns[0].endpoint or endpoint)
        if _has_hashes(row):
            turn = replace(turn, prompt=prefixes.recipe(row))
        request = Request(
            (turn,), model=row.model, category=row.category or row.model, adapter=row.adapter, id=row.id
        )
        if earlier := requests.get(row.continues):
            request.after, request.after_tool = [earlier.id], row.after_tool
            request.added_tokens = _added_tokens(earlier.turns[0], turn) if row.carries_answer else None
        requests[row.id] = request

    notes, warnings = ledger.notes(), ledger.warnings()
    uncounted = [row for row in kept if not _recorded(row).prompt_tokens]
    message = (
        f"{len(uncounted):,} of {len(kept):,} recorded replies had no token counts, so these are estimates."
    )
    # A cancelled stream never gets its counts, whatever the client asks for.
    if sum(_recorded(row).status == "ok" for row in uncounted) > MAX_ESTIMATED_SHARE * len(kept):
        warnings["estimated_lengths"] = f"{message} Have the clients set stream_options.include_usage."
    elif uncounted:
        notes.append(message)
    return list(requests.values()), notes, warnings


def _recorded(row: RecordedRow) -> Recorded:
    return row.turns[0].recorded or Recorded()


def _has_hashes(row: RecordedRow) -> bool:
    turn = row.turns[0]
    return isinstance(turn.prompt, Synthetic) and turn.inputs is None and row.prompt_bytes > 0


def _added_tokens(earlier: Turn, turn: Turn) -> int | None:
    """The tokens that `turn` adds to the earlier prompt and answer.

    None if the prompt is too short to hold the whole answer, as when the client left the reasoning out.
    """
    if not isinstance(earlier.prompt, Synthetic) or not isinstance(turn.prompt, Synthetic):
        return None
    if earlier.cancel_after_s or earlier.cancel_after_tokens:
        return None
    added = turn.prompt.length - earlier.prompt.length - earlier.max_tokens
    return added if added >= LEAST_ADDED_TOKENS else None


@dataclass
class _Placed:
    """Maps a prompt's bytes to its tokens.

    The first `shared_bytes` were seen before and have a known number of tokens. The other tokens are taken to be
    spread evenly over the other bytes.
    """

    size_bytes: int
    shared_bytes: int
    shared_tokens: float
    recipe: Synthetic

    def tokens_up_to(self, size_bytes: int) -> float:
        share = (min(size_bytes, self.size_bytes) - self.shared_bytes) / max(
            self.size_bytes - self.shared_bytes, 1
        )
        return self.shared_tokens + share * (self.recipe.length - self.shared_tokens)


class _Prefixes:
    """Turns hashes of text into blocks of tokens, so that shared text becomes the same number of shared tokens."""

    def __init__(self, tokens_per_byte: float) -> None:
        self._tokens_per_byte = tokens_per_byte
        self._first_with: dict[int, _Placed] = {}
        self._new_blocks = count()

    def recipe(self, row: RecordedRow) -> Synthetic:
        hashed = row.turns[0].prompt
        assert isinstance(hashed, Synthetic)
        # Each hash covers all the text before it too, so the known ones come first.
        known = next((at for at, each in enumerate(hashed.blocks) if each not in self._first_with), None)
        known = len(hashed.blocks) if known is None else known
        shared_bytes = min(known * TEXT_BLOCK_BYTES, row.prompt_bytes)
        earlier = self._first_with[hashed.blocks[known - 1]] if known else None
        shared_tokens = earlier.tokens_up_to(shared_bytes) if earlier else 0.0
        estimate = shared_tokens + (row.prompt_bytes - shared_bytes) * self._tokens_per_byte
        length = _recorded(row).prompt_tokens or max(round(estimate), 1)
        needed = math.ceil(length / TOKEN_BLOCK)
        reused = (
            needed if shared_bytes == row.prompt_bytes else round(min(shared_tokens, length) / TOKEN_BLOCK)
        )
        blocks = earlier.recipe.blocks[:reused] if earlier else ()
        blocks += tuple(islice(self._new_blocks, needed - len(blocks)))
        recipe = Synthetic(length, hashed.stream, blocks, TOKEN_BLOCK)
        placed = _Placed(row.prompt_bytes, shared_bytes, min(shared_tokens, length), recipe)
        self._first_with.update(dict.fromkeys(hashed.blocks[known:], placed))
        return recipe
