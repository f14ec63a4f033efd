"""A server's profile, and its file. It holds numbers and the server's name, and no text of any request."""

import hashlib
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from llmbench.core.errors import UserError
from llmbench.core.run_folder import write_json
from llmbench.predict.model import Costs, Count, Model

PROFILE_FORMAT = 1
MAX_PROFILE_BYTES = 1 << 20

Share = Annotated[float, Meta(ge=0, le=10)]


class Profiled(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The server that a profile describes."""

    engine: str | None = None
    model: str | None = None
    version: str | None = None
    tokenizer: str | None = None
    max_request_tokens: Count | None = None
    gpus: list[str] = []
    sampling: list[str] = []
    """The names of the sampling keys that were set. Their cost is part of the model."""
    arguments: list[str] = []
    """The overrides that reach or launch it, for the commands that a prediction prints."""


class Range(Struct, frozen=True, forbid_unknown_fields=True):
    """The most that one replica was seen to handle."""

    prompt_tokens: Count
    context_tokens: Count
    """A request's prompt and answer together."""
    running: Count
    held_tokens: Count
    """The contexts of all the requests that ran at once."""


class Trial(Struct, frozen=True, forbid_unknown_fields=True):
    """A load that the model was not fitted to. The figures are under the names of their metrics."""

    name: str
    requests: int
    measured: dict[str, float]
    predicted: dict[str, float]
    slowdown: float
    """The server behaved like a model that takes this many times as long."""


class Profile(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    format: Annotated[int, Meta(ge=1)] = PROFILE_FORMAT
    server: Profiled = Profiled()
    source: Literal["probes", "recordings"]
    requests: int
    """How many requests' latencies it was made from."""
    model: Model
    given_limits: list[str] = []
    """The limits that the server or the user told. The others were found."""
    prefix_cache: bool | None = None
    """None if no load showed whether the server has one."""
    template_tokens: Annotated[int, Meta(ge=0, le=10**6)] = 0
    """What the server adds to a synthetic prompt."""
    tokens_per_step: Annotated[list[Annotated[float, Meta(ge=1, le=1000)]], Meta(min_length=1)] = (
        msgspec.field(default_factory=lambda: [1.0])
    )
    """Evenly spaced quantiles, over requests, of what speculation gave."""
    speculated_on_synthetic: bool = False
    """Those gains come from random tokens, and say nothing about real text."""
    mean_prompt_tokens: Count
    mean_output_tokens: Count
    """The requests that the profile's page describes the server by."""
    range: Range
    trials: list[Trial]
    error_pct: dict[str, float]
    """For each metric, the mean size of its errors in the trials."""
    speed_error: Share
    """The standard error of the logarithm of the model's speed. It includes how far the server's speed wanders."""
    ttft_error: Share
    """The same, for what is still wrong with TTFT when the speed is right."""
    alternatives: Annotated[list[Costs], Meta(min_length=2)]
    refusal: str | None = None
    """Why the model does not describe this server. Such a profile predicts nothing."""

    def full_batch(self, context_tokens: float) -> int:
        """How many requests of this length run at once. Where no limit was met, it is the most that were seen."""
        rules = self.model.rules
        limits = [rules.requests, rules.kv and max(int(rules.kv / context_tokens), 1)]
        return min(filter(None, limits), default=self.range.running)

    @property
    def digest(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self)).hexdigest()[:12]

    def write(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, self)


class _Format(Struct):
    format: int


def read_profile(path: Path) -> Profile:
    remedy = "Make one with `llmbench profile`"
    try:
        with path.expanduser().open("rb") as file:
            content = file.read(MAX_PROFILE_BYTES + 1).removeprefix(b"\xef\xbb\xbf")
        if len(content) > MAX_PROFILE_BYTES:
            raise UserError(f"{path} is not a profile: it is larger than 1 MB. {remedy}")
        if (found := msgspec.json.decode(content, type=_Format).format) > PROFILE_FORMAT:
            raise UserError(
                f"The profile {path} has format {found}, and this llmbench reads {PROFILE_FORMAT}: upgrade llmbench"
            )
        profile = msgspec.json.decode(content, type=Profile)
    except OSError as fault:
        raise UserError(f"The profile {path} cannot be read: {fault.strerror}. {remedy}") from None
    except (ValueError, RecursionError) as fault:
        raise UserError(f"{path} is damaged, or is not a profile: {fault}. {remedy}") from None
    if not profile.model.costs.decode_step_s(1, 1):
        raise UserError(f"{path} is damaged: its steps take no time. {remedy}")
    return profile
