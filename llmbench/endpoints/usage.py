"""Token counts, which every provider spells and adds up in its own way."""

from msgspec import Struct
from msgspec.structs import astuple


class _Details(Struct, gc=False):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None
    thinking_tokens: int | None = None


class Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None
    # The Responses and Messages APIs
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    # DeepSeek, Moonshot and SGLang
    prompt_cache_hit_tokens: int | None = None
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None

    @property
    def output(self) -> int | None:
        return _first_count(self.completion_tokens, self.output_tokens)

    @property
    def has_input_counts(self) -> bool:
        through_cache = self.cache_read_input_tokens or self.cache_creation_input_tokens
        return bool(self.prompt_tokens or self.input_tokens or through_cache)

    @property
    def has_counts(self) -> bool:
        """Some servers send a usage of zeros on the events that have none to report."""
        return bool(self.has_input_counts or self.output or self.total_tokens)


class Counts(Struct, frozen=True, gc=False):
    """A usage in one spelling. A count that the usage lacks is None."""

    prompt: int | None = None
    """The tokens that were read from the cache or written to it are included."""
    output: int | None = None
    """Reasoning tokens are included."""
    cached: int | None = None
    cache_write: int | None = None
    reasoning: int | None = None

    def updated(self, later: "Counts") -> "Counts":
        return Counts(*map(_first_count, astuple(later), astuple(self)))


def read_counts(usage: Usage, least_output: int = 0) -> Counts:
    """Reads the usage of a live reply or of a log's row.

    `least_output` is how many tokens are known to have been generated. A usage that has no total, and counts
    fewer, has left its reasoning out of the output.
    """
    before = usage.prompt_tokens_details or usage.input_tokens_details or _Details()
    after = usage.completion_tokens_details or usage.output_tokens_details or _Details()
    prompt, output = _first_count(usage.prompt_tokens, usage.input_tokens), usage.output
    cached = _first_count(
        before.cached_tokens,
        usage.cache_read_input_tokens,
        usage.prompt_cache_hit_tokens,
        usage.cached_tokens,
    )
    written = _first_count(before.cache_write_tokens, usage.cache_creation_input_tokens)
    reasoning = _first_count(after.reasoning_tokens, after.thinking_tokens, usage.reasoning_tokens)
    through_cache = (cached or 0) + (written or 0)

    # A total settles whether cached and reasoning tokens were left out of the prompt and the output.
    surplus = None
    if usage.total_tokens and prompt is not None and output is not None:
        surplus = usage.total_tokens - prompt - output
        lacks_cache = surplus != reasoning and surplus in (through_cache, through_cache + (reasoning or 0))
        lacks_cache |= surplus >= through_cache > prompt
    else:
        is_anthropic = usage.prompt_tokens is None and usage.input_tokens_details is None
        lacks_cache = is_anthropic or through_cache > (prompt or 0)
    if prompt is not None and lacks_cache:
        prompt += through_cache
        surplus = surplus and surplus - through_cache

    if output is not None:
        if reasoning is None and surplus and surplus > 0:  # Gemini counts its thinking in the total alone
            reasoning = surplus
        is_too_few = surplus is None and output < least_output
        if reasoning and (reasoning == surplus or reasoning > output or is_too_few):
            output += reasoning
    return Counts(prompt, output, cached, written, reasoning)


def _first_count(*counts: int | None) -> int | None:
    """Returns the first count above zero. Failing that, it returns 0 if a count is 0, and otherwise None."""
    for count in counts:
        if count and count > 0:
            return count
    return 0 if 0 in counts else None
